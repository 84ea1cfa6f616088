"""A device that never answers ends the process."""

import os
import subprocess
import sys

import pytest

from vllm_arc import envs
from vllm_arc.device import watchdog

SCRIPT = """
import ctypes, time
from vllm_arc.device import watchdog
watchdog._GRACE = 1
with watchdog.deadline("a step"):
    pass
time.sleep(2)  # idle time does not count
print("still here", flush=True)
with watchdog.deadline("a step"):
    {}
"""


@pytest.mark.parametrize(
    ("wait", "status", "message"),
    [
        ("time.sleep(600)", watchdog.EXIT_STATUS, "did not finish a step"),
        ("ctypes.PyDLL(None).sleep(600)", 1, "Timeout"),  # holds the interpreter's lock
    ],
    ids=["released", "holding the lock"],
)
def test_a_wait_that_never_returns(wait, status, message):
    environment = {**os.environ, "VLLM_ARC_STEP_TIMEOUT": "0.5"}
    command = [sys.executable, "-c", SCRIPT.format(wait)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (status, "still here\n")
    assert message in result.stderr


@pytest.mark.parametrize("value", ["-1", "nan", "2 min", "inf"])
def test_a_bad_timeout_is_named(value, monkeypatch):
    monkeypatch.setenv("VLLM_ARC_STEP_TIMEOUT", value)
    with pytest.raises(ValueError, match=r"VLLM_ARC_STEP_TIMEOUT.*number of seconds"):
        envs.step_timeout()
