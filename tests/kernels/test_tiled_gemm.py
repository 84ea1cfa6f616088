"""The tiled GEMM rounds each weight to the activations' dtype, and so do the references here."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.test_quantized_linear import BF16, F16, WEIGHTS, random_weight
from tests.support.memory import assert_matches, place, random
from vllm_arc.ops import gemm_geometry, reference, tiled_gemm
from vllm_arc.ops.quantized_linear import quantized_linear
from vllm_arc.ops.weight_formats import INT4

pytestmark = pytest.mark.usefixtures("gpu_sized_groups")

KIND = "int4-g64-zeros"


@pytest.fixture(autouse=True)
def every_height_is_tiled(each_device, monkeypatch):
    if not each_device.manifest.tiled_rows:
        pytest.skip("only this target's experts take the tiled GEMM")
    tiled = replace(each_device.manifest, tiled_rows=range(1, 1000))
    monkeypatch.setattr(each_device, "manifest", tiled)
    monkeypatch.setattr(tiled_gemm, "plan", tiled_gemm.plan.__wrapped__)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (KIND, BF16),
        ("int4-channel-zeros", F16),
        ("int8-g32-zeros", BF16),
        ("fp8-g128", F16),
        ("mxfp4", BF16),
        *(pytest.param(kind, F16, marks=pytest.mark.slow) for kind in WEIGHTS),
        *(pytest.param(kind, BF16, marks=pytest.mark.slow) for kind in WEIGHTS),
    ],
    ids=str,
)
def test_the_fragments_hold_the_rounded_weights(kind, dtype):
    packed, weight = random_weight(dtype, *WEIGHTS[kind])
    picked = torch.cat([torch.arange(32), torch.randperm(packed.k)[:8], torch.arange(-32, 0)])
    x = place(torch.eye(packed.k)[picked], dtype)
    assert torch.equal(quantized_linear(x, packed).cpu(), weight.to(dtype).cpu().T[picked])


@pytest.mark.parametrize("rows", [1, 17, 33, 64, 65, 150])
def test_every_height(rows):
    packed, weight = random_weight(BF16, *WEIGHTS[KIND])
    x, bias = random(rows, packed.k, dtype=BF16), random(packed.n, dtype=BF16)
    assert_matches(quantized_linear(x, packed, bias), reference.linear(x, weight.to(BF16), bias))


@pytest.mark.parametrize("activation", [None, "silu", "gelu"])
@pytest.mark.parametrize(("splits", "teams"), [(1, 1), (3, 1), (1, 4), (3, 2)])
def test_splits_and_activations(splits, teams, activation, monkeypatch):
    """The outputs need two work-groups, and K ends within a stage."""
    monkeypatch.setattr(
        gemm_geometry,
        "tiled_gemm",
        lambda card, c, columns, rows, n, k: gemm_geometry.tiled_grid(
            card, c, columns, rows, n, k, -(-rows // c["rows"]), splits, teams
        ),
    )
    packed, weight = random_weight(BF16, INT4, 288, 480, 64, True)
    x, bias = random(19, 480, dtype=BF16), random(288, dtype=BF16)
    expected = reference.linear(x, weight.to(BF16), bias)
    if activation:
        expected = reference.gated_activation(expected, activation)
    first, second = (quantized_linear(x, packed, bias, activation) for _ in range(2))
    assert_matches(first, expected)
    assert torch.equal(first, second)


def test_nan_stays_in_its_row():
    packed, _ = random_weight(BF16, *WEIGHTS[KIND])
    x = random(3, packed.k, dtype=BF16)
    x[1, -1] = torch.nan
    spoilt = quantized_linear(x, packed).isnan()
    assert spoilt.all(-1).tolist() == spoilt.any(-1).tolist() == [0, 1, 0]
