"""The Dockerfile and the scripts of its steps. images.py builds it in earnest."""

import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tools import toolchain

ROOT = Path(__file__).resolve().parents[2]
DOCKERFILE = (ROOT / "docker/Dockerfile").read_text().replace("\\\n", "")
STAGES = {
    name: (parent, body)
    for parent, name, body in re.findall(
        r"^FROM (\S+) AS (\S+)\n(.*?)(?=^FROM|\Z)", DOCKERFILE, re.M | re.S
    )
}


def run(*command, **variables):
    return subprocess.run(
        command,
        cwd=ROOT,
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )


@pytest.fixture
def programs(tmp_path):
    """Puts programs on PATH that print their command line and exit with the status given."""

    def make(**statuses):
        for name, status in statuses.items():
            (tmp_path / name).write_text(f'#!/bin/sh\necho "{name} $*"\nexit {status}\n')
            (tmp_path / name).chmod(0o755)
        return f"{tmp_path}:{os.environ['PATH']}"

    return make


def test_the_linter_accepts_the_dockerfile():
    linter = Path(sys.executable).with_name("tally")
    # The slow checks ask a registry. The cpu stages are reached by --target.
    options = ["--slow-checks=off", "--fail-level=info", "--ignore=tally/no-unreachable-stages"]
    result = run(linter, "lint", "--no-config", "--context=.", *options, "docker/Dockerfile")
    assert result.returncode == 0, result.stdout


def test_shellcheck_accepts_the_scripts():
    files = [path for name in ("docker", "tools") for path in (ROOT / name).iterdir()]
    scripts = [f for f in files if f.is_file() and f.read_text().startswith("#!/usr/bin/env bash")]
    result = run(toolchain.checker("shellcheck"), *scripts)
    assert result.returncode == 0, result.stdout
    assert scripts and all(os.access(script, os.X_OK) for script in scripts)


def test_actionlint_accepts_the_workflows():
    shellcheck = f"-shellcheck={toolchain.checker('shellcheck')}"
    result = run(toolchain.checker("actionlint"), shellcheck, *ROOT.glob(".github/workflows/*"))
    assert result.returncode == 0, result.stdout


def test_what_is_copied_is_in_the_build_context():
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    copies = re.findall(r"^COPY (?:--chmod=\d+ )?([^-].*) \S+$", DOCKERFILE, re.M)
    sources = " ".join(copies).split() + re.findall(r"--mount=type=bind,source=([^,]+)", DOCKERFILE)
    assert "csrc" in sources and "docker/.env" in rules
    for source in sources:
        assert (ROOT / source).exists() and f"!{source.split('/')[0]}" in rules


@pytest.mark.parametrize("target", ["xpu", "cpu"])
def test_the_final_images_have_no_compiler_and_no_root(target):
    steps, stage = "", target
    while stage in STAGES:
        stage, body = STAGES[stage]
        steps = body + steps
    installed = re.findall(r" /install-system (.*)", steps)
    allowed = {"python3", "ca-certificates", "/driver/*.deb", "libatomic1"}
    assert set(" ".join(installed).split()) <= allowed
    assert re.findall(r"^USER (.*)", steps, re.M) == ["10001"]
    assert f"VLLM_ARC_DEVICE={target}" in steps


def test_system_packages_come_without_recommendations(programs):
    result = run("docker/install-system", "python3", "/a.deb", PATH=programs(**{"apt-get": 0}))
    update, install, _ = result.stdout.splitlines()
    assert update.endswith(" update")
    assert install.endswith(" install --yes --no-install-recommends python3 /a.deb")
    assert not Path(re.search(r"Lists=(\S+)", update)[1]).exists()
    assert run("docker/install-system", "python3", PATH=programs(**{"apt-get": 100})).returncode


@pytest.fixture
def fetch(tmp_path):
    (tmp_path / "igc_2+1.deb").write_bytes(b"a package")
    good = {"sum": hashlib.sha256(b"a package").hexdigest(), "at": tmp_path.as_uri()}

    def from_list(text):
        (tmp_path / "list").write_bytes(text.format(**good).encode())
        result = run("docker/fetch-driver", tmp_path / "list", tmp_path / "out")
        return result, [path.name for path in (tmp_path / "out").iterdir()]

    return from_list


@pytest.mark.parametrize(
    "text", ["# Pins\n\n{sum}  {at}/igc_2%2B1.deb\n", "\ufeff{sum}\t{at}/igc_2+1.deb\r\n\r\n# End"]
)
def test_the_driver_is_fetched(fetch, text):
    result, files = fetch(text)
    assert (result.returncode, files) == (0, ["igc_2+1.deb"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("0" * 64 + " {at}/igc_2+1.deb", "does not have the SHA-256 sum on line 1"),
        ("{sum} {at}/gone.deb", "could not be downloaded"),
        ("\n{at}/igc_2+1.deb", "line 2: expected a SHA-256 sum"),
        ("# Nothing\n", "names no package"),
    ],
)
def test_a_wrong_driver_stops_the_build(fetch, text, words):
    result, files = fetch(text)
    assert (result.returncode, files) == (1, []) and words in result.stdout


def test_the_pinned_driver_is_whole_and_of_one_release():
    pins = (ROOT / "docker/driver.sha256").read_text()
    names = re.findall(r"^[0-9a-f]{64} https://\S+/([^/_]+)_\S+\.deb$", pins, re.M)
    assert len(names) == len(re.findall(r"^[^#\n]", pins, re.M))
    assert {"libze1", "libze-intel-gpu1", "intel-opencl-icd", "intel-igc-core-2"} <= set(names)
    assert len(set(re.findall(r"compute-runtime/releases/download/([^/]+)", pins))) == 1


@pytest.mark.parametrize("doctor", [0, 1])
def test_the_entrypoint_explains_and_then_serves(programs, doctor):
    path = programs(**{"vllm-arc": doctor, "vllm": 7})
    result = run("docker/entrypoint", "model", "--seed=1", PATH=path)
    lines = result.stdout.splitlines()
    assert (lines[0], result.returncode) == ("vllm-arc doctor", 7)
    assert lines[-1] == "vllm serve model --seed=1 --host 0.0.0.0 --port 8000"
    assert "Name a model" in run("docker/entrypoint", PATH=path).stdout


@pytest.mark.parametrize(
    ("word", "is_broken"),
    [("{a:", True), ("--x={a:1}", True), ("{", True), ('{"a": 1}', False), ("{{ m }}", False)],
)
def test_the_entrypoint_refuses_json_without_its_quotes(programs, word, is_broken):
    result = run("docker/entrypoint", "model", word, PATH=programs(**{"vllm-arc": 0, "vllm": 0}))
    assert (result.returncode, "lost its quotes" in result.stdout) == (2 * is_broken, is_broken)


def test_the_entrypoint_names_a_pasted_no_break_space(programs):
    result = run(
        "docker/entrypoint", "model", "--seed\xa01", PATH=programs(**{"vllm-arc": 0, "vllm": 0})
    )
    assert result.returncode == 2 and "no-break space" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["cpu"], "usage"),
        (["cuda", "x"], "must be xpu or cpu"),
        (["cpu", "nowhere/*.whl[cpu]"], "There is no wheel nowhere/*.whl"),
        (["cpu", "x"], "needs Python 3.11 to 3.14"),
    ],
)
def test_installing_refuses_bad_input_before_it_changes_anything(tmp_path, arguments, words):
    result = run("tools/install-package", tmp_path / "venv", *arguments, PYTHON="false")
    assert result.returncode == 1 and words in result.stdout
    assert not (tmp_path / "venv").exists()
