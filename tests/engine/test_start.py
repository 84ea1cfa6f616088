"""What a user's terminal shows of a start that is refused, fails or is stopped.

test_server.py checks the healthy start of a chat model, and its stop by SIGTERM.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from tests.support.engines import tiny_model
from tests.support.servers import ROOT, complaints, serving

slow = pytest.mark.slow
PLAIN = "--skip-tokenizer-init", "--enforce-eager"
TWO_RANKS = "--tensor-parallel-size=2"
WORKERS = "--worker-cls=tests.support.failing_workers"
SMALL_CACHE = "--kv-cache-memory-bytes=100000"


@pytest.fixture(autouse=True)
def no_stored_plans(monkeypatch):
    """Those that another build has left in the tests' cache would rightly cause a warning."""
    monkeypatch.setenv("VLLM_ARC_TUNE", "off")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    tiny_model("qwen3", directory := tmp_path_factory.mktemp("checkpoint"))
    return directory


def failed_start(model, log, *options, **variables):
    with serving(
        model, log, *PLAIN, *options, **{"VLLM_ARC_SELFTEST": "off"} | variables
    ) as server:
        assert server.process.wait(600) == 1 and not server.survivors()
    return log.read_text()


def assert_ends_with_refusal(log, words):
    before, _, refusal = log.rpartition("\nError: ")
    assert words in refusal and len(refusal.splitlines()) <= 8, log
    assert "Traceback" not in log and " INFO " not in refusal, log
    assert "WARNING" not in before and before.count(" ERROR ") <= len(refusal.splitlines()), log


@pytest.mark.parametrize(
    ("options", "variables", "words"),
    [
        pytest.param([SMALL_CACHE], {}, "a larger --kv-cache-memory-bytes", id="engine"),
        pytest.param(
            [TWO_RANKS, "--kv-cache-memory-bytes=9000000000000"],
            {},
            "does not fit on",
            marks=slow,
            id="every-worker",
        ),
        pytest.param(
            [TWO_RANKS, f"{WORKERS}.LastRankRefuses"],
            {},
            "This card is too small.",
            marks=slow,
            id="one-worker-later",
        ),
        pytest.param(
            ["--enable-auto-tool-choice"], {}, "--tool-call-parser", marks=slow, id="flag"
        ),
        pytest.param([], {"VLLM_ARC_DEVICE": "gpu"}, "is not valid", marks=slow, id="variable"),
        pytest.param(
            [],
            {"VLLM_ARC_DEVICE": "auto"},
            "VLLM_ARC_DEVICE=cpu",
            marks=[slow, pytest.mark.skipif(torch.accelerator.is_available(), reason="a GPU")],
            id="no-card",
        ),
    ],
)
def test_a_refusal_is_the_last_thing_printed(checkpoint, tmp_path, options, variables, words):
    # vLLM puts its sockets in TMPDIR, and tmp_path can be too long for a socket's name.
    with tempfile.TemporaryDirectory() as scratch:
        log = failed_start(checkpoint, tmp_path / "log", *options, **variables, TMPDIR=scratch)
        assert_ends_with_refusal(log, words)
        assert not list(Path(scratch).glob("vllm-arc-*"))


@slow
def test_a_bug_keeps_its_traceback(checkpoint, tmp_path):
    log = failed_start(checkpoint, tmp_path / "log", f"{WORKERS}.Buggy")
    assert 'int("a bug")' in log and "Traceback" in log and "\nError: " not in log


SCRIPT = """
import sys
from vllm import LLM

try:
    LLM(sys.argv[1], skip_tokenizer_init=True, enforce_eager=True, kv_cache_memory_bytes=100000)
except ValueError as error:
    assert type(error) is ValueError
    raise
"""


@slow
def test_a_script_gets_the_exception_and_ends_with_its_message(checkpoint):
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT, checkpoint],
        cwd=ROOT,
        env=os.environ | {"VLLM_ARC_SELFTEST": "off", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert result.returncode == 1
    assert_ends_with_refusal(result.stdout, "a larger --kv-cache-memory-bytes")


@pytest.fixture
def ctrl_c():
    """Signals a server's whole group, as a terminal does. A background job would ignore that."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda server: os.killpg(server.process.pid, signal.SIGINT)
    signal.signal(signal.SIGINT, previous)


@slow
def test_an_embedder_starts_and_stops_quietly(tmp_path, ctrl_c):
    with serving("sentence-transformers/all-MiniLM-L6-v2", tmp_path / "log") as server:
        server.await_health()
        check = subprocess.run(
            [sys.executable, ROOT / "docker/healthcheck.py"],
            env={"SERVE_PORT": server.url.rpartition(":")[2]},
            check=False,
        )
        ctrl_c(server)
        assert server.process.wait(120) == 0 and not server.survivors()
    assert check.returncode == 0 and not complaints(server.log.read_text())


@slow
def test_ctrl_c_stops_a_start(checkpoint, tmp_path, ctrl_c):
    with serving(checkpoint, tmp_path / "log", *PLAIN, f"{WORKERS}.Slow") as server:
        server.await_line("Taking a long time")
        ctrl_c(server)
        assert server.process.wait(120) == 130 and not server.survivors()
    log = server.log.read_text()
    assert log.endswith("The server was stopped before it was ready.\n") and not complaints(log)


@slow
def test_two_ranks_start_and_stop_quietly(checkpoint, tmp_path, ctrl_c):
    with serving(checkpoint, tmp_path / "log", *PLAIN, TWO_RANKS) as server:
        ctrl_c(server.await_health())
        assert server.process.wait(120) == 0 and not server.survivors()
    # This checkpoint has neither, and vLLM rightly says what follows from that.
    lacking = re.compile("tokenizer|chat template", re.IGNORECASE)
    assert not [line for line in complaints(server.log.read_text()) if not lacking.search(line)]
