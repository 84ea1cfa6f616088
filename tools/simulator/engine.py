"""vLLM in this process, on the current device, with nothing on the network."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def engine(model: str, **options: Any) -> Iterator[Any]:
    """Starts an `LLM`, and shuts it down on exit.

    The first call must come before vLLM is imported, since that import fixes the platform.
    """
    os.environ.update(
        VLLM_ARC_DEVICE="cpu",  # for the process in which vLLM inspects a model
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
        GLOO_SOCKET_IFNAME="lo",
    )
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    llm = LLM(model, use_tqdm_on_load=False, **options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()
