"""Makes SIGTERM and Ctrl-C stop `vllm serve` in the same way, also while it is starting."""

import atexit
import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from multiprocessing import resource_tracker
from pathlib import Path

# The time that a process gets to free the card and exit. By default vLLM kills the engine at once.
GRACE_SECONDS = 20
# How the names of the processes that vLLM spawns begin.
CHILD_PROCESSES = ("EngineCore", "VllmWorker", "ApiServer")


def is_the_server() -> bool:
    """Returns whether this process is `vllm serve`, or one that it has spawned."""
    return Path(sys.argv[0]).name == "vllm" and sys.argv[1:2] == ["serve"]


def allow_time_to_exit() -> None:
    """Gives engines and workers time to exit, and spares them Python's last collections.

    Those walk all of torch and vLLM for seconds, after vLLM has already released what it held.
    """
    os.environ.setdefault("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", str(GRACE_SECONDS))
    if multiprocessing.current_process().name.startswith(CHILD_PROCESSES):
        atexit.register(gc.freeze)


def end_children() -> None:
    """Stops the processes that this one has spawned, and waits for them."""
    children = multiprocessing.active_children()
    for child in children:
        child.terminate()
    for child in children:
        child.join(GRACE_SECONDS)


def _interrupt(*_: object) -> None:
    raise KeyboardInterrupt


def let_ctrl_c_interrupt_the_start() -> None:
    """Keeps asyncio from installing its own handler, which acts only once the engine is up."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)


@contextlib.contextmanager
def children_deaf_to_ctrl_c() -> Iterator[None]:
    """Blocks SIGINT in the processes that are spawned within, so that the server alone stops them.

    A terminal signals them all at once, and the server's SIGTERM would then cut their exit short.
    """
    resource_tracker.ensure_running()  # starting it unblocks the signal
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _give_up(*_: object) -> None:
    if not multiprocessing.active_children():
        os._exit(0)  # unwinding would wait for the threads of a download
    end_children()
    sys.exit()


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """Makes SIGTERM end an engine's process. While it starts, vLLM's handler only takes note."""
    previous = signal.signal(signal.SIGTERM, _give_up)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
