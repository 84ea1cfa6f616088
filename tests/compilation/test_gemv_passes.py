"""The passes that move norms, side projections and shared experts into decode-sized GEMVs."""

import pytest
import torch

from tests.kernels.test_moe import Layer
from tests.kernels.test_quantized_linear import random_quantized
from tests.support.memory import random
from vllm_arc.layers.activation import GatedActivationOp
from vllm_arc.layers.linear import LinearOp
from vllm_arc.layers.moe import MoEOp
from vllm_arc.layers.norm import RMSNormOp
from vllm_arc.ops.moe.routing import Routing
from vllm_arc.ops.weight_formats import INT4, INT8
from vllm_arc.quantization.weights import dense_weight, pack_parts

F16 = torch.float16
GEMV, DENSE, EXPERTS = "gemv_int4_f16_g128_1", "dense_gemv_f16_1", "experts_int4_f16_g128_1"


def dense(n, k=128):
    return LinearOp([dense_weight(random(n, k, dtype=F16, scale=k**-0.5))], None)


def int4(n, k=128):
    return LinearOp(pack_parts([random_quantized(F16, INT4, n, k, 128, False)], F16), None)


@pytest.fixture
def check(check_fusion):
    two_formats = [random_quantized(F16, form, 64, 128, 128) for form in (INT4, INT8)]
    members = {
        "first": int4(128),
        "gate_up": int4(128),
        "down": int4(128, 64),
        "mixed": LinearOp(pack_parts(two_formats, F16), random(128, dtype=F16)),
        "small": dense(8),
        "router": dense(6),
        "gate": dense(1),
        "dense_down": dense(128, 64),
        "silu": GatedActivationOp("silu"),
        "norm": RMSNormOp(random(128, dtype=F16, scale=0.1), 1e-5, 1.0),
        "moe": MoEOp(Layer(F16, INT4, hidden=128, width=64).assemble(), Routing(6, 6)),
    }

    def rows(tokens):
        return [random(tokens, 128, dtype=F16) for _ in range(2)]

    return lambda function: check_fusion(function, rows, **members)


def test_a_norm_between_gemvs_takes_no_launch(check):
    def function(m, x, y):
        total = y + m.first(x)
        normed = m.norm(total).view(-1, 128)
        return m.small(normed), m.gate_up(normed), total

    fired, launches = check(function)
    assert (fired["deferred RMSNorm"], fired["side projection"]) == (1, 1)
    assert launches == [GEMV, GEMV]


def test_a_layer_in_two_formats_takes_a_norm_but_gives_none(check):
    def function(m, x, y):
        normed, total = m.norm(m.first(x), y)
        side = m.small(normed)
        normed, total = m.norm(m.mixed(normed), total)
        return m.first(normed), side, total

    fired, launches = check(function)
    assert (fired["deferred RMSNorm"], fired["side projection"]) == (1, 1)
    assert launches == [GEMV, GEMV, "gemv_int8_f16_g128_1", "rms_norm_f16_8", GEMV]


@pytest.mark.parametrize("same_format", [True, False])
def test_a_moe_layer_takes_its_shared_expert_and_both_norms(check, same_format):
    def function(m, x, y):
        normed, total = m.norm(m.first(x), y)
        shared = (m.down if same_format else m.dense_down)(m.silu(m.gate_up(normed)))
        shared = torch.nn.functional.sigmoid(m.gate(normed)) * shared
        normed, total = m.norm(m.moe(normed, m.router(normed), shared), total)
        return m.first(normed), total

    fired, launches = check(function)
    assert (fired["shared experts"], fired["deferred RMSNorm"]) == (1, 2)
    unfolded = [] if same_format else [GEMV, DENSE]
    assert launches == [GEMV, *unfolded, DENSE, "route_f16_128", EXPERTS, EXPERTS, GEMV]


def test_dropout_does_not_hide_a_gemv_from_its_norm(check):
    def function(m, x, y):
        normed, total = m.norm(torch.nn.functional.dropout(m.first(x), 0.1, training=False), y)
        return m.gate_up(normed), total

    assert check(function) == ({"dropout": 1, "deferred RMSNorm": 1}, [GEMV, GEMV])


def test_a_moe_layer_takes_what_granite_does_around_it(check):
    def function(m, x, y):
        normed, total = m.norm(m.first(x), y)
        copy = normed.clone()
        both = m.moe(copy, m.router(copy)) + m.down(m.silu(m.gate_up(normed)))
        normed, total = m.norm(both * 0.22, total)
        return m.first(normed), total

    assert check(function)[1] == [GEMV, DENSE, "route_f16_128", EXPERTS, EXPERTS, GEMV]


def the_experts_result_has_a_second_user(m, x, y):
    routed = m.moe(x, m.router(x))
    return routed + y, routed * 0.5


def the_experts_already_add_something(m, x, y):
    return m.moe(x, m.router(x), y) + x


def the_experts_input_changes_before_the_sum(m, x, y):
    x = x * 2
    routed = m.moe(x, m.router(x))
    return routed + x.add_(y)


def the_original_of_a_clone_changes(m, x, y):
    x = x * 2
    copy = x.clone()
    x.add_(y)
    return m.first(copy), x


def the_norm_is_also_a_result(m, x, y):
    normed, _ = m.norm(m.first(x), y)
    return m.gate_up(normed), normed


def the_gemv_is_also_a_result(m, x, y):
    first = m.first(x)
    return m.gate_up(m.norm(first, y)[0]), first


def the_sum_changes_before_the_next_gemv(m, x, y):
    normed, total = m.norm(m.first(x), y)
    total.mul_(3)
    return m.dense_down(m.silu(m.gate_up(normed))[:, :64]), total


def the_input_changes_between_two_projections(m, x, y):
    x = x * 2
    first = m.first(x)
    x.add_(y)
    return first, m.small(x)


def the_shared_expert_has_another_input(m, x, y):
    return m.moe(x, m.router(x), m.down(m.silu(m.gate_up(y))))


@pytest.mark.parametrize(
    "function",
    [
        the_experts_result_has_a_second_user,
        the_experts_already_add_something,
        the_experts_input_changes_before_the_sum,
        the_original_of_a_clone_changes,
        the_norm_is_also_a_result,
        the_gemv_is_also_a_result,
        the_sum_changes_before_the_next_gemv,
        the_input_changes_between_two_projections,
        the_shared_expert_has_another_input,
    ],
)
def test_what_only_looks_alike_is_left_alone(check, function):
    assert set(check(function)[0]) <= {"gate/up + activation"}
