"""Wraps how vLLM spawns an engine's process and what that runs, for failed_start and stopping."""

import contextlib
import functools
import sys
import threading
from typing import Any

from tqdm import tqdm
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.engine.utils import CoreEngineProcManager

from vllm_arc.patches import failed_start, stopping

_run_engine_core = EngineCoreProc.run_engine_core


def run_engine_core(*args: Any, **kwargs: Any) -> None:
    """The target of the engine's process. vLLM loads its plugins only within its own target."""
    # tqdm's own lock is a semaphore, which a process that ends at once is reported to have leaked.
    tqdm.set_lock(threading.RLock())
    EngineCoreProc.__init__ = stopping.stoppable()(EngineCoreProc.__init__)
    try:
        _run_engine_core(*args, **kwargs)
    except Exception as error:
        if failed_start.is_explained(error):
            sys.exit(1)  # multiprocessing would print the traceback
        raise


@functools.cache
def apply() -> None:
    EngineCoreProc.run_engine_core = staticmethod(run_engine_core)
    original = CoreEngineProcManager.__init__

    @functools.wraps(original)
    def spawn(*args: Any, **kwargs: Any) -> None:
        failed_start.logger.info("Starting the engine's process")
        serving = stopping.is_the_server()
        with stopping.children_deaf_to_ctrl_c() if serving else contextlib.nullcontext():
            original(*args, **kwargs)

    CoreEngineProcManager.__init__ = spawn
