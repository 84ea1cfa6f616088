"""Every plan that the tuner may choose is launched as chosen, and passes the tuner's checks."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.support.launches import launches
from tests.support.marks import cases
from vllm_arc.ops import attention, int8_linear, linear, quantized_linear
from vllm_arc.ops.choices import LIBRARY, Choice
from vllm_arc.ops.deferred_norm import NormWeights
from vllm_arc.ops.fused_gemv import fused_gemv
from vllm_arc.ops.kv_cache_formats import KVCacheFormat, slot_bytes
from vllm_arc.ops.moe import experts
from vllm_arc.ops.moe.mlp import expert_mlp
from vllm_arc.ops.weight_formats import INT4, WEIGHT_FORMATS
from vllm_arc.selftest.problems.operands import ints, randn, random_weight, to_device
from vllm_arc.tuning import verification
from vllm_arc.tuning.candidates import candidates
from vllm_arc.tuning.recording import choosing, record
from vllm_arc.tuning.workloads import workloads

F16, K = torch.float16, 768


def x_of(*shape):
    return to_device(randn(F16, *shape))


def int4(n, k):
    return to_device(random_weight(F16, INT4, 128, n, k))


def quantized(rows):
    weight = quantized_linear.pack(int4(128, K), F16)
    quantized_linear.quantized_linear(x_of(rows, K), weight, x_of(128), "silu")


def block_format(rows):
    """Its kernels are named after another format, and it fills some columns of a wider result."""
    weight = to_device(random_weight(F16, WEIGHT_FORMATS["q4_0"], 32, 128, K))
    out = x_of(rows, 192)[:, 64:]
    quantized_linear.quantized_linear(x_of(rows, K), quantized_linear.pack(weight, F16), out=out)


def dense(rows):
    linear.linear(x_of(2, rows // 2, K), x_of(64, K) / 16)


def w8a8(rows):
    values, scales = torch.randint(-128, 128, (128, K), dtype=torch.int8), torch.rand(128) / 1e3
    weight = int8_linear.pack(to_device(values), to_device(scales), None, F16)
    int8_linear.int8_linear(x_of(rows, K), weight, None, "silu")


def deferred(rows):
    """Runs both sides of a deferred norm, the second with a side projection."""
    down, up = (quantized_linear.pack(int4(*shape), F16) for shape in ((128, K), (256, 128)))
    norm = NormWeights(x_of(128), 1e-5)
    normed = fused_gemv(x_of(rows, K), down, residual=x_of(rows, 128), norm=norm).norm
    fused_gemv(normed, up, activation="silu", side_weight=x_of(8, 128))


def routed(rows):
    shapes = (128, 256), (128, 256), (256, 128)
    packed = [[experts.pack(int4(*shape), F16) for shape in shapes] for _ in range(4)]
    chosen = to_device(ints(0, 3).repeat(rows, 1)), to_device(torch.rand(rows, 2))
    expert_mlp(x_of(rows, 256), experts.assemble(packed, "silu"), *chosen)


def attend(stored_as, size=128):
    kv_format = stored_as and KVCacheFormat(stored_as, size)
    content, dtype = (slot_bytes(stored_as, size), torch.uint8) if stored_as else (2 * size, F16)
    cache = to_device(torch.zeros(48, 1, 16, content, dtype=dtype))
    batch = attention.RaggedBatch(ints(2, 2), ints(0, 2, 4), torch.zeros(2, 20).int(), 2, 2)
    operands = cache, to_device(batch), attention.Scoring(0.1), x_of(4, 2, size), kv_format
    attention.ragged_paged_attention(x_of(4, 2, size), x_of(4, 2, size), *operands)


STEPS = {
    "int4 GEMV": (quantized, 1, {"linear"}),
    "int4 GEMM": (quantized, 40, {"linear"}),
    "block format": (block_format, 24, {"linear"}),
    "16-bit": (dense, 6, {"linear"}),
    "W8A8": (w8a8, 40, {"linear"}),
    "deferred norm": (deferred, 1, {"fused linear"}),
    "deferred norm of rows": (deferred, 4, {"fused linear"}),
    "expert GEMV": (routed, 1, {"expert gate_up", "expert down"}),
    "grouped experts": (routed, 12, {"grouped experts"}),
    "attention": (attend, None, {"prefill", "decode"}),
    "wide heads": (partial(attend, size=256), None, {"prefill", "decode"}),
    "packed attention": (attend, "fp8", {"prefill", "decode"}),
}


def some_of(choices, device):
    """All of them on a GPU. Elsewhere, each kernel's last, which has the most splits."""
    return choices if device.is_gpu else {choice.kernel: choice for choice in choices}.values()


@pytest.mark.slow_if_simulated
@pytest.mark.usefixtures("gpu_sized_groups")
@pytest.mark.parametrize("name", cases(STEPS, slow_ones={"wide heads", "block format"}))
def test_candidates_run_and_are_right(name, each_device):
    step, argument, ops = STEPS[name]
    recorded = record(lambda: step(argument))
    assert {problem.op for problem in recorded} == ops
    for problem, calls in recorded.items():
        made = workloads(problem, calls)
        for choice in some_of(candidates(each_device, problem), each_device):
            assert verification.fault(problem, choice, made[0].calls[0]) is None, choice
            with choosing({problem: choice}.get), launches(dry=True) as names:
                made[-1].calls[0]()
            ours = [one for one in names if "gemv" in one or "tiled" in one]
            assert not ours if choice.kernel == LIBRARY else choice.kernel in names


@pytest.mark.usefixtures("gpu_sized_groups")
@pytest.mark.parametrize(
    ("rows_of_the_fault", "verdict"), [(128, "the reference"), (256, "the default plan")]
)
def test_a_wrong_plan_is_noticed(rows_of_the_fault, verdict, each_device, monkeypatch):
    """The kernel leaves outputs unwritten, but only with three splits and that many outputs."""
    weight = quantized_linear.pack(int4(256, K), F16)
    ((problem, calls),) = record(
        lambda: quantized_linear.quantized_linear(x_of(1, K), weight)
    ).items()
    name = each_device.manifest.alternatives(each_device.row_variants(problem.kernels)[0])[0]
    kernel = each_device.kernels[name]

    def launch(groups, threads, **arguments):
        before = arguments["out"][:, -16:].clone()
        kernel.launch(groups, threads, **arguments)
        if (
            threads == 3 * each_device.manifest.subgroup_size
            and arguments["n"] == rows_of_the_fault
        ):
            arguments["out"][:, -16:] = before

    monkeypatch.setitem(each_device.kernels, name, replace(kernel, launch=launch))
    verification._against_reference.cache_clear()
    call = workloads(problem, calls)[0].calls[0]
    with launches():  # which makes the plans anew
        assert verification.fault(problem, Choice(name, 2), call) is None
        assert verdict in verification.fault(problem, Choice(name, 3), call)
    verification._against_reference.cache_clear()


def test_trying_an_alternative_leaves_the_defaults_name_in_the_caches(each_device):
    kernels = each_device.manifest.kernels
    for name, other in ((name, one) for name, one in kernels.items() if one.alternative_to):
        default = kernels[other.alternative_to]
        found = each_device.with_alternative(name).manifest.instances(default.op, **default.variant)
        assert [(one.name, one.constants) for one in found] == [(default.name, other.constants)]
