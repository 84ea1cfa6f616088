"""Times the kernels that take most of a model's time, at the sizes of `make estimate`'s cases."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from vllm_arc.device import current_device
from vllm_arc.device.timing import replay_timer
from vllm_arc.ops import attention, linear, quantize, quantized_linear
from vllm_arc.ops.kv_cache_formats import KVCacheFormat, slot_bytes
from vllm_arc.ops.launch_geometry import ceil_div
from vllm_arc.ops.qk_norm_rope import write_packed

_DTYPE, _PAGE, _SAMPLES = torch.bfloat16, 16, 5
# The heads and KV heads of Llama-3.1-8B and of Qwen3.5-27B, by their size.
_HEADS = {128: (32, 8), 256: (24, 4)}


def _randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=_DTYPE, device=current_device().torch_device)


def _copies(size: int) -> range:
    """Returns a range of enough copies of `size` bytes that none is read from a cache."""
    return range(ceil_div(256 << 20, size) if current_device().is_gpu else 1)


def _row(
    name: str, calls: Sequence[Callable[[], object]], size: int, operations: int
) -> dict[str, Any]:
    """Times calls that each read `size` bytes. The first samples warm the card up."""
    timer = replay_timer(calls)
    seconds = statistics.median([timer() for _ in range(2 * _SAMPLES)][_SAMPLES:])
    figures = {"us": 1e6 * seconds, "GB/s": size / seconds / 1e9}
    figures["TFLOP/s"] = operations / seconds / 1e12
    return {"case": name, **{unit: float(f"{value:.3g}") for unit, value in figures.items()}}


def _gemms(n: int, k: int) -> Iterator[dict[str, Any]]:
    weight = _randn(n, k)
    calls = [partial(linear.linear, _randn(1, k), weight.clone()) for _ in _copies(weight.nbytes)]
    yield _row(f"bf16 1x{n}x{k}", calls, weight.nbytes, 2 * n * k)
    for quantizer, row_counts in (
        (quantize.sym_int8, (1,)),
        (quantize.sym_int4, (1, 8, 32, 128, 512, 2048)),
    ):
        quantized = quantizer(weight)
        packed = quantized_linear.pack(quantized, _DTYPE)
        size = packed.words.nbytes + packed.scales.nbytes
        copies = [replace(packed, words=packed.words.clone()) for _ in _copies(size)]
        for rows in row_counts:
            x = _randn(rows, k)
            calls = [partial(quantized_linear.quantized_linear, x, one) for one in copies]
            yield _row(f"{quantized.format.name} {rows}x{n}x{k}", calls, size, 2 * rows * n * k)


def _attention(
    sequences: int, q_len: int, kv_len: int, head_size: int, stored_as: str | None = None
) -> dict[str, Any]:
    (heads, kv_heads), tokens = _HEADS[head_size], sequences * kv_len
    where, decode = current_device().torch_device, q_len == 1
    starts = torch.arange(sequences + 1, dtype=torch.int32, device=where) * q_len
    table = torch.randperm(tokens // _PAGE).int().view(sequences, -1).to(where)
    batch = attention.RaggedBatch(
        starts.new_full((sequences,), kv_len), starts, table, sequences * decode
    )
    cache, kv_format = _randn(tokens // _PAGE, kv_heads, _PAGE, 2 * head_size), None
    if stored_as:
        keys, values = cache.view(2, tokens, kv_heads, head_size)
        shape = (*cache.shape[:3], slot_bytes(stored_as, head_size))
        cache, kv_format = (
            cache.new_empty(shape, dtype=torch.uint8),
            KVCacheFormat(stored_as, head_size),
        )
        write_packed(cache, keys, values, torch.arange(tokens, device=where), kv_format)
    queries, out = _randn(2, sequences * q_len, heads, head_size)
    attend = partial(attention.ragged_paged_attention, out, queries)
    rest = batch, attention.Scoring(head_size**-0.5), None, kv_format
    calls = [
        partial(attend, cache.clone(), *rest) for _ in (_copies(cache.nbytes) if decode else [0])
    ]
    visible = sequences * q_len * (2 * kv_len - q_len + 1) // 2
    name = f"decode {sequences}x{kv_len}" if decode else f"prefill {q_len}"
    name += f", heads of {head_size}" + (f", {stored_as} cache" if stored_as else "")
    return _row(name, calls, cache.nbytes, 4 * visible * heads * head_size)


def measure() -> list[dict[str, Any]]:
    """Returns a row for each case. The CPU device gets far smaller sizes."""
    unit = 1024 if current_device().is_gpu else 16
    rows = [*_gemms(28 * unit, 4 * unit), _attention(32, 1, 2 * unit, 128)]
    for stored_as in ("fp8", "turboquant_4bit_nc"):
        rows.append(_attention(1, 1, 32 * unit, 128, stored_as))
    for head_size in _HEADS:
        rows.append(_attention(1, 1, 32 * unit, head_size))
        rows.append(_attention(1, 4 * unit, 4 * unit, head_size))
    return rows
