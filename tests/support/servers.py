"""`vllm serve` in processes of its own."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support import devices

ROOT = Path(__file__).resolve().parents[2]


def python_path():
    """Returns the PYTHONPATH of a child process. In the rehearsal it also gives it the GPU."""
    site = devices.REHEARSING and ROOT / "tests/rehearsal/site"
    return os.pathsep.join(map(str, filter(None, [site, ROOT, os.environ.get("PYTHONPATH")])))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def complaints(log):
    """Returns the lines that a healthy start or stop must not print. Paths may hold any word."""
    pattern = r"warn|error|traceback|cuda|inductor|^W\d{4} "
    lines = (re.sub(r"/\S+", "", line) for line in log.splitlines() if "Route: " not in line)
    return [line for line in lines if re.search(pattern, line, re.IGNORECASE)]


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    log: Path

    def await_health(self):
        deadline = time.monotonic() + 600
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.url}/health"):
                return self
            time.sleep(0.5)
        raise AssertionError(f"The server did not start:\n{self.log.read_text()[-8000:]}")

    def await_line(self, words):
        deadline = time.monotonic() + 600
        while words not in self.log.read_text():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.1)

    def survivors(self):
        """Returns the processes of its session, after a moment for the last ones to end."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                found += [process] * (os.getsid(process.pid) == self.process.pid)
        return [p for p in psutil.wait_procs(found, 15)[1] if p.status() != psutil.STATUS_ZOMBIE]


@contextlib.contextmanager
def serving(model, log, *arguments, **variables):
    port = free_port()
    command = [
        Path(sys.executable).with_name("vllm"),
        "serve",
        model,
        "--host=127.0.0.1",
        f"--port={port}",
        *arguments,
    ]
    with log.open("w") as output:
        environment = {**os.environ, "PYTHONPATH": python_path(), **variables}
        process = subprocess.Popen(
            command, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield Server(process, f"http://127.0.0.1:{port}", log)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
