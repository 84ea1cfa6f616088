"""Estimates for the cases of `make bench`."""

from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks import attention, gated_delta, linear, mamba, mla, moe, packed_attention, sampler
from benchmarks.cases import Case
from tools.estimate.device import EstimatingDevice, RandomAllocations, TorchKernels
from tools.estimate.launches import Estimate, seconds
from tools.estimate.rates import OUTLOOKS, Range, peak_operations, rated_bandwidth

WIDE_HEADS = 24, 4, 256  # Qwen3.5-27B's heads, KV heads and head size


@dataclass(frozen=True)
class CaseEstimate:
    """The estimated time of one benchmark case on one card."""

    case: str
    card: str
    seconds: Range
    share: Range
    share_of: str  # the rated bandwidth, or XMX's peak
    binds: dict[str, str]  # for each outlook, the bottleneck for most of the time
    launches: list[Estimate]


def cases() -> Iterator[Case]:
    """Yields the cases of `make bench`, and some more at sizes that matter on Arc."""
    for family in (linear, attention, mla, moe, gated_delta, mamba, packed_attention, sampler):
        yield from family.cases()
    # These matter on Arc, whose kernels and plans change at other sizes than an NVIDIA GPU's.
    for rows in (8, 32, 128, 129, 512):
        yield linear.quantized_case("sym_int4", rows, *linear.SHAPES[0])
    yield attention.attention_case("decode 1x32768, heads of 256", [(1, 32768)], WIDE_HEADS)
    yield attention.attention_case("decode 32x2048, heads of 256", [(1, 2048)] * 32, WIDE_HEADS)
    yield attention.attention_case("decode 1x512", [(1, 512)])
    for name in packed_attention.ERRORS:
        yield packed_attention.packed_case(name, 1, 32768, WIDE_HEADS)
    yield attention.attention_case("prefill 4096, heads of 256", [(4096, 4096)], WIDE_HEADS)


def what_binds(launches: list[Estimate], outlook: str) -> str:
    """Returns the bottleneck that accounts for most of the launches' time under `outlook`."""
    times: dict[str, float] = {}
    for launch in launches:
        outcome = getattr(launch, outlook)
        times[outcome.binds] = times.get(outcome.binds, 0) + outcome.seconds
    return max(times, key=times.__getitem__)


def _estimate(device: EstimatingDevice, case: Case) -> CaseEstimate:
    with RandomAllocations():
        call = case.ours()[0]
    with device.estimating() as launches, TorchKernels(device):
        call()
    card, memory, time = device.simulated, case.unit == "GB/s", seconds(launches)
    ceiling = rated_bandwidth(card) if memory else peak_operations(card)
    return CaseEstimate(
        case.name,
        card.name,
        time,
        Range(*(case.work / one / ceiling for one in time)),
        "bandwidth" if memory else "XMX",
        {outlook: what_binds(launches, outlook) for outlook in OUTLOOKS},
        launches,
    )


def estimate_cases(device: EstimatingDevice, names: list[str]) -> list[CaseEstimate]:
    return [_estimate(device, case) for case in cases() if case.name in names]
