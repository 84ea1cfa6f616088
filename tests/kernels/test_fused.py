import pytest
import torch

from tests.support.memory import assert_matches, place, random
from vllm_arc.ops import reference
from vllm_arc.ops.activation import ACTIVATIONS, gated_activation, relu_squared
from vllm_arc.ops.norm import add_rms_norm, rms_norm
from vllm_arc.ops.rotary import rotary, rotary_heads_first

pytestmark = pytest.mark.usefixtures("gpu_sized_groups")


@pytest.mark.parametrize("shape", [(1, 576), (5, 4096), (3, 2, 100), (7,), (2, 8200), (0, 64)])
@pytest.mark.parametrize("offset", [0.0, 1.0], ids=["plain", "gemma"])
def test_rms_norm(shape, offset, dtype):
    x, residual = random(*shape, dtype=dtype), random(*shape, dtype=dtype)
    weight = random(shape[-1], dtype=dtype)
    assert_matches(rms_norm(x, weight, 1e-5, offset), reference.rms_norm(x, weight, 1e-5, offset))
    actual = add_rms_norm(x, residual, weight, 1e-5, offset)
    expected = reference.add_rms_norm(x, residual, weight, 1e-5, offset)
    assert_matches(actual[0], expected[0])
    assert torch.equal(actual[1], expected[1].to(dtype))


def test_rms_norm_of_views_and_without_a_weight(dtype):
    projection = random(5, 6, 128, dtype=dtype)
    for x in (projection[:, 1:4], projection.transpose(0, 1)[None], projection[..., 1:65]):
        assert_matches(rms_norm(x, None, 0.5), reference.rms_norm(x, None, 0.5))


@pytest.mark.parametrize(("head_size", "pairs"), [(64, 32), (80, 10), (256, 32), (96, 48)])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("indexed", [False, True])
def test_rotary(head_size, pairs, interleaved, indexed, dtype):
    projection = random(7, 9, head_size, dtype=dtype)
    angles = torch.rand(50, pairs) * 6.3
    cos, sin = place(torch.cat([angles.cos(), angles.sin()], dim=1), dtype).chunk(2, dim=1)
    positions = place(torch.randint(50, (7,))) if indexed else None
    arguments = projection[:, :5], projection[:, 5:7], cos, sin, positions, interleaved
    for actual, expected in zip(rotary(*arguments), reference.rotary(*arguments), strict=True):
        assert_matches(actual, expected)


@pytest.mark.parametrize(("tokens", "pairs"), [(1, 32), (7, 32), (7, 12)])
def test_rotary_in_the_layout_of_transformers(tokens, pairs, dtype):
    fused = random(1, tokens, 7, 64, dtype=dtype).transpose(1, 2)
    tables = (random(1, tokens, pairs, dtype=dtype).repeat(1, 1, 2) for _ in range(2))
    arguments = (fused[:, :4], fused[:, 4:6].contiguous(), *tables)
    both = rotary_heads_first(*arguments), reference.rotary_heads_first(*arguments)
    for actual, expected in zip(*both, strict=True):
        assert_matches(actual, expected)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("shape", [(1, 3072), (2, 3, 2 * 2056), (4, 26)])
def test_gated_activation(activation, shape, dtype):
    x = random(*shape, dtype=dtype, scale=3.0)
    assert_matches(gated_activation(x, activation), reference.gated_activation(x, activation))


def test_bf16_values_beyond_the_range_of_fp16():
    x, other = random(2, 4, 2, 64, dtype=torch.bfloat16, scale=1e5)
    weight = random(64, dtype=torch.bfloat16)
    pairs = [
        (
            add_rms_norm(x, other, weight, 1e-6, 1),
            reference.add_rms_norm(x, other, weight, 1e-6, 1),
        ),
        (
            rotary(x, other, *weight.view(2, 4, 8)),
            reference.rotary(x, other, *weight.view(2, 4, 8)),
        ),
        *(([gated_activation(x, a)], [reference.gated_activation(x, a)]) for a in ACTIVATIONS),
    ]
    for actual, expected in pairs:
        for one, wanted in zip(actual, expected, strict=True):
            assert_matches(one, wanted)


def test_nan_stays_in_its_row(dtype):
    x = random(3, 64, dtype=dtype)
    x[1, 5] = torch.nan
    assert rms_norm(x, None, 1e-5).isnan().all(-1).tolist() == [False, True, False]


def test_bad_arguments_are_named():
    x = random(3, 2, 64, dtype=torch.float16)
    with pytest.raises(TypeError, match="float16 and bfloat16"):
        rms_norm(x.float(), None, 1e-5)
    with pytest.raises(ValueError, match="rows are 64 wide"):
        rms_norm(x, x[0, 0, :8], 1e-5)
    with pytest.raises(ValueError, match="do not fit"):
        rotary(x, x, x[:, 0], x[:, 1])
    with pytest.raises(ValueError, match="'relu'"):
        gated_activation(x, "relu")


@pytest.mark.parametrize("shape", [(0, 8), (1, 5), (3, 1857)])
def test_relu_squared(shape, dtype):
    x = random(*shape, dtype=dtype, scale=4.0)
    expected = reference.relu_squared(x).to(dtype)
    assert torch.equal(relu_squared(x), expected)
    assert torch.equal(relu_squared(x, in_place=True), expected)
    assert relu_squared(x.fill_(torch.nan)).isnan().all()
