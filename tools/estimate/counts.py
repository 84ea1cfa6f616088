"""Counts the instructions of whole launches. CI fails if a count is worse than in counts.json."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import attention, gated_delta, linear, mamba, mla, moe, packed_attention
from benchmarks.cases import Contender
from tools.estimate.benchmark_cases import WIDE_HEADS
from tools.estimate.device import EstimatingDevice, RandomAllocations
from tools.estimate.trace_counts import resident_groups, tallies
from tools.simulator import native
from tools.simulator.binary import Binary
from vllm_arc.ops.launch_geometry import ceil_div

RECORD = Path(__file__).with_name("counts.json")
RECORDED_CARDS = ("a770", "b580")  # one for each target
_HIGHER_IS_BETTER = ("resident_threads", "eu_fusion")

Counts = dict[str, float]


@dataclass(frozen=True)
class Problem:
    """The `repeats` GEMMs of m x n x k that one kernel does.

    Each takes ceil(m / 8) * ceil(n / lanes) * k / 16 dpas, which count as the useful ones. The dpas
    that sum x, the compiler's dummies and those of masked tiles do not.
    """

    calls: Contender
    m: int
    n: float
    k: int
    repeats: float = 1
    kernel: str = ""  # how its name starts, where another kernel executes more dpas

    def useful_dpas(self, lanes: int) -> float:
        return self.repeats * ceil_div(self.m, 8) * -(-self.n // lanes) * self.k / 16


def _decode(calls: Contender, keys: int, heads: tuple[int, int, int]) -> Problem:
    """Returns decode attention as two GEMMs for each KV head, whose N is its query heads."""
    return Problem(calls, keys, heads[0] // heads[1], heads[2], repeats=2 * heads[1])


def problems() -> dict[str, Problem]:
    found, (n, k) = {}, (2048, 4096)
    for scheme, rows in [
        *(("sym_int4", rows) for rows in (1, 8, 16, 32, 128)),
        ("sym_int8", 1),
        ("fp8", 1),
    ]:
        case = linear.quantized_case(scheme, rows, n, k)
        found[case.name] = Problem(case.ours, rows, n, k)
    for type_name, rows in (("Q4_K", 1), ("Q6_K", 1), ("IQ4_XS", 1), ("Q4_K", 128)):
        case = linear.gguf_case(type_name, rows, n, k)
        found[case.name] = Problem(case.ours, rows, n, k)
    case = linear.w8a8_case(8, n, k)  # an int8 dpas takes twice as much of K
    found[case.name] = Problem(case.ours, 8, n, k // 2)
    for heads in ((attention.HEADS, attention.KV_HEADS, attention.HEAD_SIZE), WIDE_HEADS):
        calls = attention.attention_case("", [(1, 2048)] * 4, heads).ours
        found[f"decode 4x2048, heads of {heads[2]}"] = _decode(calls, 4 * 2048, heads)
        # Each of 64 queries sees 961 to 1,024 keys.
        calls = attention.attention_case("", [(64, 1024)], heads).ours
        found[f"prefill 64 at 1024, heads of {heads[2]}"] = Problem(
            calls, 1024, 64 * heads[0] // heads[1], heads[2], 2 * heads[1] * 992.5 / 1024
        )
    # Each of 128 queries sees 129 to 256 keys, and QK and PV together are one GEMM's K.
    calls, sizes = partial(mla.mla_calls, 128, 256, True), mla.SIZES
    found["MLA prefill 128 at 256"] = Problem(
        calls, 256, 128, sizes.key + sizes.value, sizes.heads * 192.5 / 256
    )
    for name in packed_attention.ERRORS:
        heads = attention.HEADS, attention.KV_HEADS, attention.HEAD_SIZE
        calls = partial(packed_attention.decode_calls, name, 4, 1024)
        found[f"{name} cache 4x1024"] = _decode(calls, 4 * 1024, heads)
    # The gate and up projections of 8 experts, which every token chooses.
    for tokens in (1, 64):
        calls = partial(moe.expert_calls, tokens, True, count=moe.TOP_K)
        found[f"int4 experts, {tokens} rows"] = Problem(
            calls, tokens, 2 * moe.WIDTH, moe.HIDDEN, moe.TOP_K
        )
    # The scan does three GEMMs with the state.
    calls, size = partial(gated_delta.rule_calls, sequences=1, tokens=256), gated_delta.SIZE
    found["delta prefill 256"] = Problem(calls, 256, size, size, 3 * gated_delta.VALUE_HEADS)
    # Each token's query and key meet the 16 keys of its chunk.
    found["delta chunks 256"] = Problem(calls, 256, 16, size, 2 * gated_delta.KEY_HEADS, "prepare")
    # Mamba-2's scan does two GEMMs with the state, and one with the chunk's 16 inputs.
    calls, depth = partial(mamba.layer_calls, sequences=1, tokens=64), 2 * mamba.STATE_SIZE + 16
    found["mamba prefill 64"] = Problem(calls, 64, mamba.HEAD_SIZE, depth, mamba.NEMOTRON.heads)
    return found


class CountingDevice(EstimatingDevice):
    """A simulated card that traces every work-group of a launch, where estimates take a sample."""

    def __init__(self, card: str) -> None:
        super().__init__(card)
        self.traced: list[tuple[Binary, int, Any]] = []

    def estimate_launch(self, binary: Binary, launch: Any, arguments: Any) -> None:
        trace = native.trace(binary.program, launch, range(launch.grid[0]))
        self.traced.append((binary, launch.threads, native.count(binary.program, trace)))


def count(device: CountingDevice, problem: Problem) -> tuple[str, Counts]:
    """Returns the name and the counts of the problem's kernel that executes the most dpas."""
    with RandomAllocations():
        call = problem.calls()[0]
    device.traced.clear()
    with device.estimating():
        call()
    traced = (one for one in device.traced if one[0].name.startswith(problem.kernel))
    binary, threads, counts = max(traced, key=lambda one: tallies(one[0], one[2])[0].dpas)
    (whole, loop_pass), useful = tallies(binary, counts), problem.useful_dpas(binary.simd)
    assert loop_pass, f"{binary.name} has no loop with most of its dpas"
    return binary.name, {
        "instructions_per_useful_dpas": round(whole.instructions / useful, 2),
        "movs_per_useful_dpas": round(whole.movs / useful, 2),
        "dpas_per_useful_dpas": round(whole.dpas / useful, 2),
        "serial_waits_per_pass": round(loop_pass.serial_waits, 2),
        "resident_threads": resident_groups(binary, threads) * threads,
        "eu_fusion": binary.fused,
    }


def count_all(card: str) -> dict[str, dict[str, Any]]:
    device = CountingDevice(card)
    with device.in_use():
        counted = {name: count(device, problem) for name, problem in problems().items()}
    return {name: {"kernel": kernel, **counts} for name, (kernel, counts) in counted.items()}


def recorded() -> dict[str, Any]:
    return json.loads(RECORD.read_text())


def record(by_card: dict[str, Any], compiler: str) -> None:
    RECORD.write_text(
        json.dumps({"version": 1, "compiler": compiler, "cards": by_card}, indent=1) + "\n"
    )


def worse(now: dict[str, dict[str, Any]], before: dict[str, dict[str, Any]]) -> Iterator[str]:
    """Yields a message for each regressed count, and each problem that only one side has."""
    for name in now.keys() ^ before.keys():
        yield f"{name}: it is {'not recorded' if name in now else 'no longer counted'}"
    for name in now.keys() & before.keys():
        for what in before[name].keys() - {"kernel"}:
            change = now[name][what] - before[name][what]
            if change < 0 if what in _HIGHER_IS_BETTER else change > 0:
                yield f"{name}: {what} went from {before[name][what]} to {now[name][what]}"
