"""Measures the card's latencies and throughputs, which the cycle model of `make estimate` assumes.

The figures are in seconds and not in cycles, so that they stand without that model.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from vllm_arc.device import current_device
from vllm_arc.device.timing import replay_timer, wall_seconds
from vllm_arc.ops import probes
from vllm_arc.ops.probes import Probe

# The format of the figures, which tools/estimate/measured_rates.py reads back from a report.
VERSION = 1
# The first fits any L1 cache. The second is several times any L1, and within any L2. The third is
# ten times the largest L2.
_L1_BYTES, _L2_BYTES, _DRAM_BYTES = 8 << 10, 2 << 20, 512 << 20
_RUN_SECONDS, _MAX_STEPS, _REPEATS = 0.02, 1 << 24, 5
_GOLDEN_SECTION = 0.618


class Microbenchmark(NamedTuple):
    meaning: str
    unit: str  # ns for each unit of a probe's work, or a rate of that work
    prepare: Callable[[], Probe]

    def figure(self, probe: Probe, step_seconds: float) -> float:
        seconds = step_seconds / probe.work
        return (
            1e9 * seconds
            if self.unit == "ns"
            else {"GB/s": 1e-9, "TFLOP/s": 1e-12}[self.unit] / seconds
        )


def _chase(size: int) -> Probe:
    return probes.chase(probes.random_chain(size))


def _local_chase() -> Probe:
    return probes.chase(probes.random_chain(probes.local_chain_bytes()), local=True)


def _stream(size: int) -> Probe:
    """The data is random, as some cards compress memory."""
    device = current_device()
    data = torch.randint(1 << 31, (size // 4,), dtype=torch.int32, device=device.torch_device)
    if size == _DRAM_BYTES:
        # No two sub-groups then read the same run, which one might find in L2 after the other.
        return probes.stream(data, 1 << (device.card.threads - 1).bit_length())
    # After this stride a core takes longest to come back to a line, so L1 does not serve for L2.
    return probes.stream(data, int(len(data) // probes.run_words() * _GOLDEN_SECTION) | 1)


def _l2_stream() -> Probe:
    """Every core's L1 keeps a part of the data, so a larger card reads more: up to 8 MiB."""
    return _stream(min(256 << 10 << (current_device().card.cores - 1).bit_length(), 8 << 20))


def _tiles(rows: int) -> Probe:
    return probes.tile_multiply_adds(torch.randn(rows, 32).half().to(current_device().torch_device))


MICROBENCHMARKS = {
    "local_latency": Microbenchmark("A dependent load from local memory", "ns", _local_chase),
    "l1_latency": Microbenchmark("The same within 8 KiB (L1)", "ns", partial(_chase, _L1_BYTES)),
    "l2_latency": Microbenchmark("The same within 2 MiB (L2)", "ns", partial(_chase, _L2_BYTES)),
    "dram_latency": Microbenchmark("The same within 512 MiB", "ns", partial(_chase, _DRAM_BYTES)),
    "l1_bandwidth": Microbenchmark("All cores read 8 KiB", "GB/s", partial(_stream, _L1_BYTES)),
    "l2_bandwidth": Microbenchmark("All cores read within L2", "GB/s", _l2_stream),
    "dram_bandwidth": Microbenchmark(
        "All cores read 512 MiB", "GB/s", partial(_stream, _DRAM_BYTES)
    ),
    "vector_rate": Microbenchmark(
        "fp32 multiply-adds", "TFLOP/s", partial(probes.vector_multiply_adds, 0.5)
    ),
    "tile_rate": Microbenchmark("fp16 matrix tiles of 8 rows", "TFLOP/s", partial(_tiles, 8)),
    "row_tile_rate": Microbenchmark("The same of one row", "TFLOP/s", partial(_tiles, 1)),
}


def _step_seconds(probe: Probe) -> float:
    """Returns the time of a step, from runs so long that their launch does not count.

    Lengthening the runs also warms the card up, which matters: an idle Arc has a quarter of its
    clock.
    """
    probe.run(8)
    steps = 8
    while wall_seconds(partial(probe.run, steps)) < _RUN_SECONDS and steps < _MAX_STEPS:
        steps *= 2
    return min(wall_seconds(partial(probe.run, steps)) for _ in range(_REPEATS)) / steps


def tiny_kernel() -> Callable[[], None]:
    """Returns the launch of a kernel that loads one word and stores it."""
    return partial(_chase(_L1_BYTES).run, 0)


def _launch_seconds() -> float:
    timer = replay_timer([tiny_kernel()] * 500)
    return min(timer() for _ in range(_REPEATS))


def _library_rate() -> float:
    device = current_device()
    side = 4096 if device.is_gpu else 256
    x, weight = torch.randn(2, side, side, device=device.torch_device).half()
    timer = replay_timer([partial(device.matmul, x, weight, None)] * 4)
    return 2 * side**3 / min(timer() for _ in range(_REPEATS))


def _figures() -> Iterator[tuple[str, str, float, str]]:
    for name, one in MICROBENCHMARKS.items():
        probe = one.prepare()
        yield name, one.meaning, one.figure(probe, _step_seconds(probe)), one.unit
    yield "launch_time", "A tiny kernel in a graph", 1e9 * _launch_seconds(), "ns"
    yield "library_rate", "torch's large fp16 GEMM", _library_rate() / 1e12, "TFLOP/s"


def measure() -> dict[str, Any]:
    device = current_device()
    return {
        "version": VERSION,
        "card": device.card.name,
        "kernels": device.manifest.target,
        "cores": device.card.cores,
        "rated_bandwidth": device.card.bandwidth,
        "rates": {
            name: {"meaning": meaning, "value": float(f"{value:.4g}"), "unit": unit}
            for name, meaning, value, unit in _figures()
        },
    }
