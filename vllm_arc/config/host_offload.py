"""Checks the settings that use host memory in place of the card's, and completes them."""

import functools
from collections.abc import Iterator

from vllm import envs as vllm_envs
from vllm.config import KVTransferConfig, VllmConfig
from vllm.v1.kv_offload.factory import OffloadingSpecFactory

from vllm_arc.config import additional_config

_SPEC = "ArcOffloadingSpec"


def problems(config: VllmConfig) -> Iterator[tuple[object, str, str]]:
    """Yields what unsupported.py calls a Problem."""
    offload, cache, model = config.offload_config, config.cache_config, config.model_config
    yield (
        offload.prefetch.offload_group_size or offload.offload_backend == "prefetch",
        "weight offloading by prefetching",
        "Use --cpu-offload-gb.",
    )
    yield (
        offload.uva.cpu_offload_params and not offload.uva.cpu_offload_gb,
        "--cpu-offload-params without a size",
        "Add --cpu-offload-gb, with the most GiB that it may move.",
    )
    yield (
        additional_config.idle_sleep(config)
        and config.parallel_config.data_parallel_size > 1
        and model.is_moe,
        "sleep_after_minutes for a mixture of experts with data parallelism",
        "Use --tensor-parallel-size, or vLLM's own /sleep and /wake_up.",
    )
    if cache.kv_offloading_size is None:
        return
    size = cache.kv_offloading_size
    yield not 0 < size < float("inf"), f"--kv-offloading-size {size}", "Give the GiB of RAM to use."
    yield vllm_envs.VLLM_USE_SIMPLE_KV_OFFLOAD, "VLLM_USE_SIMPLE_KV_OFFLOAD", "Unset it."
    yield (
        model.is_encoder_decoder or not cache.enable_prefix_caching,
        "--kv-offloading-size without prefix caching",
        "Leave it out, or add --enable-prefix-caching if the model is a decoder.",
    )


@functools.cache
def register_kv_offloading_spec() -> None:
    OffloadingSpecFactory.register_spec(_SPEC, "vllm_arc.worker.kv_offload", _SPEC)


def choose_kv_offloading_spec(config: VllmConfig) -> None:
    """Names our host tier. vLLM then fills in its connector and the size."""
    if config.cache_config.kv_offloading_size and config.kv_transfer_config is None:
        settings = {"spec_name": _SPEC}
        config.kv_transfer_config = KVTransferConfig(kv_connector_extra_config=settings)
