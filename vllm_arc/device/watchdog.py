"""Ends the process when the device stops answering.

A wait inside a driver cannot be interrupted, and a process that is stuck in one looks healthy. Only
an exit lets a supervisor restart it.
"""

import contextlib
import faulthandler
import functools
import os
import sys
import threading
import time
from collections.abc import Iterator

from vllm_arc import envs
from vllm_arc.device import current_device

EXIT_STATUS = 70
# A start-up phase gets the time of this many steps, because the driver also compiles kernels in it.
START_UP_STEPS = 10
_TICK = 0.25
_GRACE = 5.0
_GPU_SECONDS, _CPU_SECONDS = 120.0, 3600.0


class _Watchdog:
    """Counts down the open deadlines in a thread, which explains a missed one and exits.

    The stuck call may hold the GIL, so faulthandler's native timer is a backstop that ends the
    process a little later. Restarting that timer at every step would cost too much, so the watching
    thread moves it instead.
    """

    def __init__(self) -> None:
        # What is being waited for, and the seconds that it has left.
        self._waits: dict[object, tuple[str, float]] = {}
        self._lock = threading.Lock()
        self._busy = threading.Event()
        threading.Thread(target=self._watch, name="vllm-arc watchdog", daemon=True).start()

    def _arm_backstop(self, seconds: float) -> None:
        faulthandler.dump_traceback_later(seconds + _GRACE, exit=True, file=2)

    def _watch(self) -> None:
        while self._busy.wait():
            time.sleep(_TICK)
            with self._lock:
                self._waits = {
                    key: (what, left - _TICK) for key, (what, left) in self._waits.items()
                }
                if not self._waits:
                    faulthandler.cancel_dump_traceback_later()
                    self._busy.clear()
                    continue
                what, left = min(self._waits.values(), key=lambda wait: wait[1])
                if left < -_TICK:
                    self._give_up(what)
                self._arm_backstop(left)

    def _give_up(self, what: str) -> None:
        print(
            f"vllm-arc: the device did not finish {what} in time, so it has hung or been lost. "
            "Exiting. Look for GPU resets in `dmesg`, and try VLLM_ARC_KERNELS=generic or a newer "
            "kernel and firmware. If it is merely slow, raise VLLM_ARC_STEP_TIMEOUT.",
            file=sys.stderr,
            flush=True,
        )
        faulthandler.dump_traceback(file=2)
        os._exit(EXIT_STATUS)

    @contextlib.contextmanager
    def watching(self, what: str, seconds: float) -> Iterator[None]:
        key = object()
        with self._lock:
            self._waits[key] = what, seconds
            if not self._busy.is_set():
                self._arm_backstop(seconds)
                self._busy.set()
        try:
            yield
        finally:
            with self._lock:
                del self._waits[key]


@functools.cache
def _of_process(pid: int) -> _Watchdog:
    """Returns this process's watchdog. The pid is the key because threads do not survive a fork."""
    return _Watchdog()


def deadline(what: str, steps: int = 1) -> contextlib.AbstractContextManager[None]:
    """Returns a context that ends the process if it lasts longer than `steps` step timeouts.

    `what` names the work in the message, as in "the device did not finish a step".
    """
    seconds = envs.step_timeout()
    if seconds is None:
        seconds = _GPU_SECONDS if current_device().is_gpu else _CPU_SECONDS
    if not seconds:
        return contextlib.nullcontext()
    return _of_process(os.getpid()).watching(what, seconds * steps)
