"""`make test-image`: the images, built on Debian with buildah and run as their own user.

It needs root, buildah, debootstrap and about 40 GB in the temporary directory, so `make test`
leaves this file out. It fetches only from Debian, PyPI and Hugging Face, so torch is PyPI's build
and the GPU driver is Debian's.
"""

import json
import os
import re
import resource
import shutil
import time
from dataclasses import astuple

import openai
import psutil
import pytest

from tests.deploy.buildah import Buildah
from tests.deploy.test_compose import DOCKER, FILLED_IN, SMOL, compose  # noqa: F401
from tests.driver.stand_in import CARDS, Stack
from tests.support.servers import ROOT, complaints, free_port
from vllm_arc.device.manifest import SHIPPED_KERNELS


@pytest.fixture
def buildah(tmp_path):
    if os.geteuid() or not all(map(shutil.which, ("buildah", "debootstrap"))):
        pytest.fail("This needs root, and: apt-get install buildah debootstrap", pytrace=False)
    (directory := tmp_path / "buildah").mkdir()
    yield Buildah(directory)
    shutil.rmtree(directory)


def options(flag, values):
    return [f"{flag}={name}={value}" for name, value in values.items() if value is not None]


def test_the_cpu_image_serves_as_compose_runs_it(buildah, compose, tmp_path):  # noqa: F811
    port = free_port()
    settings = {name: value for name, value in os.environ.items() if name.startswith("HF_HUB_")}
    settings |= {"BASE_IMAGE": buildah.debian("trixie"), "TORCH_BACKEND": ""}
    # Compose would map a port of the container's own network.
    settings |= {"SERVE_HOST": "127.0.0.1", "SERVE_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    lines = "".join(f"{name}={value}\n" for name, value in settings.items())
    service = compose("compose.cpu.yaml", settings=FILLED_IN + lines)["vllm"]
    build = service["build"]
    assert build["args"]["TORCH_BACKEND"] == ""
    kernels = f"--build-context=kernels={SHIPPED_KERNELS}"
    image = buildah.build(ROOT, build["target"], kernels, *options("--build-arg", build["args"]))
    assert_serves(buildah, image, service, tmp_path / "log")


def assert_serves(buildah, image, service, log):
    files = min(service["ulimits"]["nofile"], resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    container = buildah("from", f"--ulimit=nofile={files}:{files}", image)
    entrypoint = buildah.settings(image)["Entrypoint"]
    run = ["run", *options("--env", service["environment"])]
    run += [*(f"--cap-drop={name}" for name in service["cap_drop"]), container, "--"]
    assert buildah(*run, "id", "-un") == "vllm"
    assert not buildah(*run, "sh", "-c", "command -v cc || command -v c++ || true")
    buildah(*run, "python", "-c", "import av, soundfile")
    with log.open("w") as output:
        server = buildah.start(*run, *entrypoint, *service["command"], stdout=output, stderr=output)
    try:
        deadline, (_, *check) = time.monotonic() + 1800, service["healthcheck"]["test"]
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(1)
        buildah(*run, *check)
        url = f"http://127.0.0.1:{service['environment']['SERVE_PORT']}/v1"
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = openai.OpenAI(base_url=url, api_key="secret").chat.completions.create(
            model=SMOL, messages=question, temperature=0, max_tokens=16
        )
        assert "Paris" in reply.choices[0].message.content
        (ours,) = (p for p in psutil.Process(server.pid).children(True) if p.name() == "vllm")
        assert ours.uids().effective == 10001
        ours.terminate()
        assert server.wait(30) == 0  # Compose's stop_grace_period
    finally:
        if server.poll() is None:
            for process in psutil.Process(server.pid).children(True):
                process.kill()
            server.wait()
    doctor, _, rest = log.read_text().partition("0 errors, ")
    assert "CPU device" in doctor and "Downloading: 100%" in rest, log.read_text()
    assert not complaints(rest.partition("\n")[2])


LIST_THE_GPUS = """
import json
from vllm_arc.device import level_zero
print(json.dumps([gpu.device_id for gpu in level_zero.gpus()]))
"""


def test_the_xpu_image_up_to_torch_finds_a_stand_in_card(buildah, tmp_path):
    base = buildah.debian("forky")
    packages = "libze1 libze-intel-gpu1 intel-opencl-icd intel-ocloc"
    ask = f"apt-get -qq update && apt-get download --print-uris {packages}"
    listed = buildah("run", buildah("from", base), "--", "sh", "-c", ask)
    pins = [f"{digest} {url}\n" for url, digest in re.findall(r"'(\S+)' .* SHA256:(\w+)", listed)]
    assert len(pins) == len(packages.split()), listed
    shutil.copytree(DOCKER, (context := tmp_path / "context") / "docker")
    (context / "docker/driver.sha256").write_text("".join(pins))
    image = buildah.build(context, "server-with-driver", f"--build-arg=BASE_IMAGE={base}")

    card, stand_in = CARDS["b580"], Stack().python.parent
    variables = {
        "LD_PRELOAD": "/stand-in/xe.so",
        "STAND_IN_DIRECTORY": "/stand-in",
        "STAND_IN_CARDS": " ".join(map(str, astuple(card))),
        "NEOReadDebugKeys": 1,
        "EnableDirectSubmission": 0,
        "PYTHONPATH": "/package",
    }
    mounts = f"--volume={stand_in}:/stand-in:ro", f"--volume={ROOT}/vllm_arc:/package/vllm_arc:ro"
    run = "run", "--user=10001", *mounts, *options("--env", variables), buildah("from", image)
    assert json.loads(buildah(*run, "--", "python3", "-c", LIST_THE_GPUS)) == [card.device_id]
