"""Runs the probes of probe_process.py, each in a process of its own, and tells how far each got."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import IO, Any, Literal

from vllm_arc.cli.doctor.findings import Finding, error
from vllm_arc.cli.doctor.host import Host

# Loading files takes as long as the disk makes it, so running out of time there is not a hang.
_LOADING = (
    "starting Python",
    "importing torch",
    "loading the launcher",
    "building a kernel",
    "starting the SYCL CPU device",
)
# Nor is a step a hang if it ran for less than this share of the allowed time.
_HANG_SHARE = 0.25
_REAPING_SECONDS = 0.3
_POLL_SECONDS = 0.1


@dataclass
class Outcome:
    """How a probe ended, and what it had reported by then."""

    ending: Literal["done", "raised", "crashed", "hung", "slow"] = "crashed"
    step: str = _LOADING[0]  # the last that was begun
    detail: str = ""  # the exception, the signal, or the time allowed
    last_words: str = ""  # the last line that it printed
    facts: dict[str, Any] = field(default_factory=dict)
    gpus: list[dict[str, Any]] = field(default_factory=list)

    def failure(self, check: str, fix: str, fix_for_hang: str, context: str = "") -> Finding:
        """Returns the error finding for a probe that did not end with "done"."""
        what = {
            "raised": f"Failed while {self.step}: {self.detail.rstrip('.')}.",
            "crashed": f"Crashed ({self.detail}) while {self.step}.",
            "hung": f"Hung while {self.step}, and was stopped after {self.detail}.",
            "slow": f"Still {self.step} after {self.detail}, so the check is unfinished.",
        }[self.ending]
        if self.ending == "crashed" and self.last_words:
            what += f" It last printed: {self.last_words}"
        fixes = {"hung": fix_for_hang, "slow": "Run `vllm-arc doctor --timeout 900`."}
        return error(check, f"{what} {context}".strip(), fixes.get(self.ending, fix))


class _Probe:
    """A running probe process.

    It writes to files, because a pipe could fill up, or be held open by what a driver started.
    """

    def __init__(
        self,
        name: str,
        host: Host,
        timeout: float,
        loading: float | None,
        records: IO[bytes],
        output: IO[bytes],
    ) -> None:
        self._timeout, self._loading = timeout, loading
        self._records, self._output, self._started = records, output, time.monotonic()
        arguments = [name, str(records.fileno()), str(max(timeout, loading or 0))]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.probe_process", *arguments],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(host.python_path)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[records.fileno()],
            start_new_session=True,
        )

    def stop(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            # A process that is stuck inside a kernel driver outlives even that.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_REAPING_SECONDS)

    def _read(self) -> tuple[Outcome, float]:
        """Returns what the probe has reported so far, and when its last step began."""
        outcome, began = Outcome(), self._started
        # The probe shares the file's position, so that must not move.
        size = os.fstat(self._records.fileno()).st_size
        for line in os.pread(self._records.fileno(), size, 0).split(b"\n")[:-1]:
            match json.loads(line):
                case {"step": step, "at": at}:
                    outcome.step, began = step, at
                case {"facts": facts}:
                    outcome.facts.update(facts)
                case {"gpu": gpu}:
                    outcome.gpus.append(gpu)
                case {"ending": ending, "detail": detail}:
                    outcome.ending, outcome.detail = ending, detail
        return outcome, began

    def _wait(self) -> tuple[int | None, float]:
        """Returns the exit status, or None if the time ran out, and the seconds allowed."""
        told = False
        while True:
            (outcome, began), now = self._read(), time.monotonic()
            allowed = self._timeout
            if self._loading is None:
                began = self._started
            elif outcome.step.startswith(_LOADING):
                allowed = self._loading
                if now > began + self._timeout and not told:
                    told = True
                    print(f"Still {outcome.step}, which is slow the first time.", file=sys.stderr)
            with contextlib.suppress(subprocess.TimeoutExpired):
                return self._process.wait(_POLL_SECONDS), allowed
            if now > began + allowed:
                return None, allowed

    def outcome(self) -> Outcome:
        status, allowed = self._wait()
        waited_until = time.monotonic()
        self.stop()
        outcome, began = self._read()
        self._output.seek(0)
        printed = self._output.read().decode(errors="replace").strip()
        outcome.last_words = printed.rpartition("\n")[2][-300:]
        if outcome.ending != "crashed":
            return outcome
        if status is None:
            long = waited_until - began > allowed * _HANG_SHARE
            stuck = long and not outcome.step.startswith(_LOADING)
            outcome.ending, outcome.detail = "hung" if stuck else "slow", f"{allowed:g} s"
        elif -status in list(signal.Signals):
            outcome.detail = signal.Signals(-status).name
        else:
            outcome.detail = f"exit status {status}"
        return outcome


def run(
    names: Sequence[str], host: Host, timeout: float, loading: float | None = None
) -> list[Outcome]:
    """Runs the probes side by side, and returns their outcomes.

    They have `timeout` seconds in all. With `loading`, they have that long for each step that loads
    files, and `timeout` for each other step.
    """
    with contextlib.ExitStack() as stack:
        probes = []
        for name in names:
            records, output = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            probes.append(_Probe(name, host, timeout, loading, records, output))
            stack.callback(probes[-1].stop)
        return [probe.outcome() for probe in probes]
