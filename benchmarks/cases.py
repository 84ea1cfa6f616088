"""Defines a kernel benchmark case, and measures it against its peers and the device's ceilings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from benchmarks.timing import Call, median_seconds
from vllm_arc.device import current_device

DTYPE = torch.bfloat16
Contender = Callable[[], Sequence[Call]]  # prepares buffers, and returns a call for each copy


def randn(*shape: int, scale: float = 1.0) -> torch.Tensor:
    """Returns random data, since Battlemage compresses memory and reads constants twice as fast."""
    return torch.randn(shape, dtype=DTYPE, device=current_device().torch_device).mul_(scale)


@dataclass(frozen=True)
class Case:
    """A problem, with our implementation of it and those of the peers that it is compared with."""

    name: str
    unit: str  # GB/s or TFLOP/s
    work: float  # in bytes or in operations
    ours: Contender
    peers: Mapping[str, Contender] = field(default_factory=dict)
    error: float = 0.02  # the relative error by which a peer's result may differ from ours


@dataclass(frozen=True)
class Row:
    """The measured result of one case."""

    name: str
    microseconds: float
    rate: float
    unit: str
    share_of_ceiling: float
    scratch_bytes: int | None  # device memory that one call allocates, its output included
    speedups: dict[str, float]  # a peer's time over ours


def _scratch_bytes(call: Call) -> int | None:
    if not (device := current_device()).is_gpu:
        return None
    api = getattr(torch, device.torch_type)
    api.reset_peak_memory_stats()
    before = api.memory_allocated()
    call()
    return api.max_memory_allocated() - before


def measure(case: Case, ceilings: Mapping[str, float]) -> Row:
    """Times a case and its peers. It exits if a peer's result differs from ours."""
    calls = case.ours()
    expected = calls[0]().float()
    scratch, seconds = _scratch_bytes(calls[0]), median_seconds(calls)
    speedups = {}
    for name, peer in case.peers.items():
        try:
            calls = peer()
            error = float((calls[0]().float() - expected).norm() / expected.norm())
        except (ImportError, AttributeError, RuntimeError, TypeError) as reason:
            print(f"{case.name}: {name} is left out: {reason}")
            continue
        if not error < case.error:
            raise SystemExit(f"{case.name}: our result and that of {name} differ by {error:.3f}.")
        speedups[name] = median_seconds(calls) / seconds
    rate = case.work / seconds / (1e9 if case.unit == "GB/s" else 1e12)
    share = rate / ceilings[case.unit]
    return Row(case.name, seconds * 1e6, rate, case.unit, share, scratch, speedups)


def measure_ceilings() -> dict[str, float]:
    """Returns the device's best bandwidth and compute rate, by unit.

    The bandwidth is the better of a copy (reads plus writes) and a sum. The compute rate is that of
    a large GEMM.
    """
    device = current_device()
    source = randn(1 << (29 if device.is_gpu else 27))
    target = torch.empty_like(source)
    copied = 2 * source.nbytes / median_seconds([lambda: target.copy_(source)])
    summed = source.nbytes / median_seconds([source.view(torch.float32).sum])
    side = 8192 if device.is_gpu else 1024
    a, b = randn(side, side), randn(side, side)
    flops = 2 * side**3 / median_seconds([lambda: device.matmul(a, b, None)])
    return {"GB/s": max(copied, summed) / 1e9, "TFLOP/s": flops / 1e12}
