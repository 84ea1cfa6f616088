"""`make test-install`: the package, installed outside the checkout, serves SmolLM2.

Each case makes an environment from nothing, and the second compiles every kernel, so `make test`
leaves this file out.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import openai
import pytest

from tests.support.engines import SMOL
from tests.support.servers import free_port
from vllm_arc.device.manifest import SHIPPED_KERNELS

ROOT = Path(__file__).resolve().parents[2]
PYTHON = Path(sys.executable).resolve()


@pytest.fixture
def venv(tmp_path):
    yield tmp_path / "venv"
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)


@pytest.fixture
def without_compilers(tmp_path, venv):
    programs = tmp_path / "programs"
    programs.mkdir()
    for program in ("bash", "sh", "uname"):
        (programs / program).symlink_to(shutil.which(program))
    dropped = ("CC", "CXX", "PYTHONPATH", "VIRTUAL_ENV")
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    return {**environment, "PATH": f"{venv}/bin:{programs}", "PYTHON": str(PYTHON)}


def assert_serves(directory, environment):
    """Through the image's own entrypoint and health check."""
    port = free_port()
    settings = {"SERVE_HOST": "127.0.0.1", "SERVE_PORT": str(port), "VLLM_API_KEY": "secret"}
    there = {"cwd": directory, "env": {**environment, **settings}}
    origin = subprocess.check_output(["python", "-c", "import vllm_arc; print(vllm_arc)"], **there)
    assert str(directory) in origin.decode()
    subprocess.run(["vllm-arc", "doctor"], **there, check=True)
    server = subprocess.Popen([ROOT / "docker/entrypoint", SMOL], **there, start_new_session=True)
    try:
        deadline = time.monotonic() + 900
        while subprocess.run([ROOT / "docker/healthcheck.py"], **there, check=False).returncode:
            assert server.poll() is None and time.monotonic() < deadline
            time.sleep(3)
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="secret")
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = client.chat.completions.create(
            model=SMOL, messages=question, temperature=0, max_tokens=16
        )
        assert "Paris" in reply.choices[0].message.content
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_from_a_wheel_by_the_images_scripts(tmp_path, venv, without_compilers):
    kernels = f"--config-settings=cmake.define.PREBUILT_KERNELS={SHIPPED_KERNELS}"
    build = [ROOT / "docker/build-wheel", tmp_path, kernels]
    subprocess.run(build, env={**os.environ, "PYTHON": str(PYTHON)}, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    # torch's xpu build brings this runtime, which is older than the one that CI gets.
    packages = [f"{wheel}[cpu]", "intel-sycl-rt==2026.1.0"]
    install = [ROOT / "tools/install-package", venv, "cpu", *packages]
    subprocess.run(install, cwd=tmp_path, env=without_compilers, check=True)
    assert_serves(tmp_path, without_compilers)


def test_from_a_git_url_with_vllms_published_wheel(tmp_path, venv, without_compilers):
    """This installs the last commit, without uncommitted changes."""
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    uv = Path(sys.executable).with_name("uv")
    subprocess.run([uv, "venv", "--python", PYTHON, venv], check=True)
    package = f"vllm-arc[cpu] @ git+{ROOT.as_uri()}@{commit}"
    subprocess.run([uv, "pip", "install", "--python", venv, package], cwd=tmp_path, check=True)
    assert_serves(tmp_path, without_compilers)
