"""Patches how vLLM starts and watches the processes of an engine on several cards."""

import contextlib
from collections.abc import Iterator
from typing import Any

from vllm.config import ParallelConfig
from vllm.logger import init_logger
from vllm.utils import numa_utils

from vllm_arc.parallel import affinity

logger = init_logger(f"vllm.{__name__}")


def _mask_new_processes() -> None:
    """Starts each worker and engine process with a ZE_AFFINITY_MASK for its own cards.

    vLLM starts them all within this NUMA context, and has no other hook at that point.
    """
    original = numa_utils.configure_subprocess

    @contextlib.contextmanager
    def configure(
        vllm_config: Any,
        local_rank: int,
        dp_local_rank: int | None = None,
        process_kind: str = "worker",
    ) -> Iterator[None]:
        with (
            affinity.masking(vllm_config.parallel_config, local_rank, process_kind == "worker"),
            original(vllm_config, local_rank, dp_local_rank, process_kind),
        ):
            yield

    numa_utils.configure_subprocess = configure


def _has_ended(process: Any) -> bool:
    process.join(10)
    return not process.is_alive()


def _name_workers_that_die_while_starting() -> None:
    """Adds the ranks that have ended to vLLM's error about a failed start."""
    from vllm.v1.executor.multiproc_executor import WorkerProc

    original = WorkerProc.wait_for_ready

    def wait_for_ready(workers: list[Any]) -> Any:
        try:
            return original(workers)
        except Exception as error:
            if ended := [
                str(w.rank) for w in workers if w.ready_pipe.closed and _has_ended(w.proc)
            ]:
                raise RuntimeError(
                    f"Rank {', '.join(ended)} ended while starting. Its own error, if it had "
                    "time for one, is further up in the log."
                ) from error
            raise

    WorkerProc.wait_for_ready = staticmethod(wait_for_ready)


def _name_engines_that_die() -> None:
    """Logs which engine process has died. vLLM does so only when there are several API servers."""
    from vllm.v1.engine.utils import CoreEngineProcManager

    original = CoreEngineProcManager.shutdown

    def shutdown(manager: Any, *args: Any, **kwargs: Any) -> None:
        if manager.failed_proc_name and not manager.manager_stopped.is_set():
            logger.error("%s died, so the server stops.", manager.failed_proc_name)
        original(manager, *args, **kwargs)

    CoreEngineProcManager.shutdown = shutdown


def _fail_when_a_follower_loses_a_worker() -> None:
    """Makes a headless node fail when one of its workers dies.

    Such a node watches its workers in its main thread, and would exit with status 0.
    """
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    original = MultiprocExecutor.start_worker_monitor

    def start_worker_monitor(executor: Any, inline: bool = False) -> None:
        original(executor, inline)
        if inline and executor.is_failed:
            raise RuntimeError("A worker has died; its rank is further up in the log.")

    MultiprocExecutor.start_worker_monitor = start_worker_monitor


def apply() -> None:
    """Applies every patch of this module."""
    _mask_new_processes()
    _name_workers_that_die_while_starting()
    _name_engines_that_die()
    _fail_when_a_follower_loses_a_worker()
    # Otherwise a model splits a step's tokens among the tensor parallel ranks before each MoE
    # layer, whereas our MoE layer expects every rank to have all of them.
    ParallelConfig.use_sequence_parallel_moe = False
