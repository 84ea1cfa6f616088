"""Each pass fires where it should, nowhere else, and leaves the results as they were."""

import pytest
import torch

from tests.kernels.test_quantized_linear import w8a8_weight
from tests.support.memory import random
from vllm_arc.layers.activation import GatedActivationOp
from vllm_arc.layers.linear import LinearOp
from vllm_arc.layers.norm import RMSNormOp
from vllm_arc.ops.int8_linear import int8_linear
from vllm_arc.quantization.weights import Weight, dense_weight

F16 = torch.float16


def rows(tokens):
    return [random(tokens, 64, dtype=F16) for _ in range(2)]


@pytest.fixture
def check(check_fusion):
    w8a8 = Weight("W8A8", 128, w8a8_weight(128, 64, None, F16)[0], int8_linear, [])
    weight = dense_weight(random(128, 64, dtype=F16, scale=0.1))
    members = {
        "linear": LinearOp([weight], None),
        "two_formats": LinearOp([weight, w8a8], None),
        "w8a8": LinearOp([w8a8], random(128, dtype=F16)),
        "silu": GatedActivationOp("silu"),
        "norm": RMSNormOp(random(64, dtype=F16), 1e-5, 0.0),
        "bias": random(128, dtype=F16),
    }
    return lambda function: check_fusion(function, rows, **members)


def test_bias_and_activation(check):
    fired, launches = check(lambda m, x, y: m.silu(m.bias + m.linear(x)))
    assert fired == {"bias": 1, "gate/up + activation": 1}
    assert launches == ["dense_gemv_f16_1"]


def test_residual_add(check):
    def function(m, x, y):
        total = x + y
        return m.norm(total), total

    assert check(function) == ({"residual add + RMSNorm": 1}, ["rms_norm_f16_8"])


@pytest.mark.parametrize("residual", [False, True])
def test_quantization(check, residual):
    def function(m, x, y):
        normed, total = m.norm(x, y) if residual else (m.norm(x), None)
        return (m.silu(m.w8a8(normed)), total) if residual else m.silu(m.w8a8(normed))

    fired, launches = check(function)
    assert fired == {"RMSNorm + int8 quantization": 1, "gate/up + activation": 1}
    assert launches == ["rms_norm_int8_f16", "gemv_w8a8_f16_1"]


def product_is_used_twice(m, x, y):
    product = m.linear(x)
    return m.silu(product) + (product + m.bias)[:, :64]


def sum_changes_before_its_norm(m, x, y):
    total = x + y
    total[:, :8].mul_(3)
    return m.norm(total)


def norm_is_used_twice(m, x, y):
    normed = m.norm(x)
    return m.w8a8(normed)[:, :64] * normed


def unknown_operations(m, x, y):
    top = torch.cat([x, y], dim=-1).float().topk(k=3, dim=-1).values
    picked = torch.ops.aten.mul.Tensor(x[..., None, : x.shape[1] // 2].sum(1)[:, :3], top)
    return picked.to(F16) * torch.arange(1, 2 * x.shape[0] + 1, 2, device=x.device)[:, None]


UNFUSED = {
    "product is used twice": product_is_used_twice,
    "sum changes": sum_changes_before_its_norm,
    "norm is used twice": norm_is_used_twice,
    "unknown operations": unknown_operations,
    "two formats": lambda m, x, y: m.silu(m.two_formats(x)),
    "second bias": lambda m, x, y: m.w8a8(x) + m.bias,
    "broadcast sum": lambda m, x, y: m.norm(x + y[:1]),
    "scaled sum": lambda m, x, y: m.norm(torch.add(x, y, alpha=2)),
    "scalar sum": lambda m, x, y: m.norm(x + 1),
}


@pytest.mark.parametrize("name", UNFUSED)
def test_what_only_looks_alike_is_left_alone(check, name):
    assert check(UNFUSED[name])[0] == {}
