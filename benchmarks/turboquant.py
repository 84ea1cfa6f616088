"""vLLM's own TurboQuant store and decode, a peer for the benchmarks and the tests."""

from collections.abc import Callable

import torch
from torch import Tensor


def vllm_decode(
    name: str,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
) -> Callable[[], Tensor]:
    """Stores the keys and values in pages of 16, and returns a function that decodes."""
    from vllm.model_executor.layers.quantization.turboquant.centroids import get_centroids
    from vllm.model_executor.layers.quantization.turboquant.config import TurboQuantConfig
    from vllm.v1.attention.backends.turboquant_attn import _build_hadamard
    from vllm.v1.attention.ops import triton_turboquant_decode, triton_turboquant_store

    size = keys.shape[-1]
    preset = TurboQuantConfig.from_cache_dtype(name, size)
    cache = keys.new_zeros(
        (len(keys) // 16, 16, keys.shape[1], preset.slot_size_aligned), dtype=torch.uint8
    )
    hadamard = _build_hadamard(size, str(keys.device))
    centroids = get_centroids(size, preset.centroid_bits).to(keys.device)
    sizes = preset.key_mse_bits, preset.key_packed_size, preset.value_quant_bits, preset.key_fp8
    triton_turboquant_store.triton_turboquant_store(
        keys, values, cache, slots, hadamard, (centroids[1:] + centroids[:-1]) / 2, *sizes
    )
    return lambda: triton_turboquant_decode.triton_turboquant_decode_attention(
        queries,
        cache,
        page_table,
        kv_lens,
        hadamard,
        centroids,
        size**-0.5,
        *sizes,
        preset.norm_correction,
        hadamard,
    )
