"""Estimates int4 GEMMs over a sweep of row counts, as multiples of their roofline."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks import moe
from benchmarks.cases import DTYPE
from tools.estimate.device import EstimatingDevice, RandomAllocations
from tools.estimate.launches import Estimate, seconds
from tools.estimate.rates import Range, peak_operations, rated_bandwidth
from vllm_arc.ops.quantized_linear import PackedWeight, pack, quantized_linear
from vllm_arc.ops.weight_formats import INT4, QuantizedWeight

_GROUP = 128
_WEIGHT_BYTES = 0.5 + DTYPE.itemsize / _GROUP
# The weights [n, k] of Llama-3.1-8B and of Qwen3.5-27B.
_LAYERS = {
    "8B qkv": (6144, 4096),
    "8B out": (4096, 4096),
    "8B gate/up": (28672, 4096),
    "8B down": (4096, 14336),
    "27B qkv": (14336, 5120),
    "27B out": (5120, 6144),
    "27B gate/up": (34816, 5120),
    "27B down": (5120, 17408),
}
# One row more than a whole tile is the worst case, as XMX multiplies eight rows at a time.
_ROWS = (1, 8, 16, 17, 32, 48, 64, 65, 96, 128, 129, 256, 512)
_EXPERT_TOKENS = (16, 64, 256, 512, 1024, 2048)
NAMES = [
    *(f"{layer}, {rows} rows" for layer in _LAYERS for rows in _ROWS),
    *(f"30B-A3B experts, {tokens} rows" for tokens in _EXPERT_TOKENS),
]


@dataclass(frozen=True)
class SweepPoint:
    """The estimated time of one GEMM, or of an MoE layer's two grouped GEMMs, on one card."""

    layer: str
    rows: int
    card: str
    seconds: Range
    # The longer of moving the operands and the result once at the rated bandwidth, and of the
    # multiply-adds at XMX's peak.
    bound: float
    launches: list[Estimate]


def _weight(n: int, k: int) -> PackedWeight:
    """Returns a weight of any values, which do not change the time."""
    codes = torch.empty((n, k), dtype=torch.uint8)
    scales = torch.ones((n, k // _GROUP), dtype=DTYPE)
    return pack(QuantizedWeight(INT4, codes, scales, _GROUP), DTYPE)


def _bound(device: EstimatingDevice, rows: int, n: int, k: int, outputs: int, read: float) -> float:
    """Returns the roofline of a GEMM that reads `read` matrices [n, k]."""
    size = read * n * k * _WEIGHT_BYTES + rows * (k + outputs) * DTYPE.itemsize
    card = device.simulated
    return max(size / rated_bandwidth(card), 2 * rows * n * k / peak_operations(card))


def _launches(device: EstimatingDevice, call: Callable[[], object]) -> list[Estimate]:
    with device.estimating() as launches:
        call()
    return launches


def _linear(device: EstimatingDevice, layer: str, heights: list[int]) -> Iterator[SweepPoint]:
    (n, k), activation = _LAYERS[layer], "silu" if "gate" in layer else None
    weight = _weight(n, k)
    for rows in heights:
        x = torch.zeros((rows, k), dtype=DTYPE)
        launches = _launches(device, partial(quantized_linear, x, weight, None, activation))
        bound = _bound(device, rows, n, k, n // 2 if activation else n, read=1)
        yield SweepPoint(layer, rows, device.simulated.name, seconds(launches), bound, launches)


def _experts(device: EstimatingDevice, layer: str, heights: list[int]) -> Iterator[SweepPoint]:
    """Leaves out the routing, the sort and the weighted sum."""
    with RandomAllocations():
        weights = moe.expert_layer(int4=True)
    for tokens in heights:
        launches = _launches(device, moe.layer_calls(weights, tokens)[0])
        launches = [one for one in launches if one.kernel.startswith(("tiled", "experts"))]
        pairs, used = tokens * moe.TOP_K, moe.experts_used(tokens)
        bound = _bound(device, pairs, 2 * moe.WIDTH, moe.HIDDEN, moe.WIDTH, used)
        bound += _bound(device, pairs, moe.HIDDEN, moe.WIDTH, moe.HIDDEN, used)
        yield SweepPoint(layer, tokens, device.simulated.name, seconds(launches), bound, launches)


def estimate_sweep(device: EstimatingDevice, names: list[str]) -> list[SweepPoint]:
    heights: dict[str, list[int]] = {}
    for name in names:
        layer, rows = name.removesuffix(" rows").split(", ")
        heights.setdefault(layer, []).append(int(rows))
    return [
        point
        for layer, rows in heights.items()
        for point in (_linear if layer in _LAYERS else _experts)(device, layer, rows)
    ]
