import pytest
import torch

from tests.support.memory import assert_matches, place, random
from vllm_arc.ops import reference
from vllm_arc.ops.lora import add_lora

pytestmark = pytest.mark.usefixtures("gpu_sized_groups")


@pytest.mark.parametrize(
    ("rows", "n", "k", "rank"),
    [
        (1, 2100, 264, 16),
        (7, 33, 8, 1),
        (5, 96, 136, 320),
        (9, 50, None, 8),
        (65, 40, 64, 8),
        (70, 40, None, 8),
    ],
    ids=lambda value: "by_matmul" if value in (65, 70) else None,
)
def test_each_row_gets_its_own_adapter(rows, n, k, rank, dtype):
    wide, x = random(rows, n + 16, dtype=dtype), random(rows, k or rank, dtype=dtype)
    a, b = (
        k and random(3, rank, k, dtype=dtype, scale=k**-0.5),
        random(3, n, rank, dtype=dtype, scale=rank**-0.5),
    )
    lora_indices, before = place((torch.arange(rows) + 2) % 4 - 1), wide.clone()
    expected = reference.add_lora(wide[:, 8:-8], x, a, b, lora_indices)
    add_lora(wide[:, 8:-8], x, a, b, lora_indices)
    assert_matches(wide[:, 8:-8], expected, roundings=1 if rows <= 64 else 8)
    assert torch.equal(wide[:, :8], before[:, :8]) and torch.equal(wide[:, -8:], before[:, -8:])
    assert torch.equal(wide[lora_indices < 0], before[lora_indices < 0])


@pytest.mark.parametrize("rows", [8, pytest.param(72, id="by_matmul")])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("factor", "ab")
def test_a_weight_that_is_not_finite_reaches_only_its_own_rows(rows, value, factor):
    y, x, a, b = (
        random(*shape, dtype=torch.float16, scale=0.3)
        for shape in ((rows, 40), (rows, 64), (3, 8, 64), (3, 40, 8))
    )
    lora_indices, clean = place(torch.arange(rows) % 4 - 1), y.clone()
    add_lora(clean, x, a, b, lora_indices)
    {"a": a, "b": b}[factor][1, 2, 3] = value
    add_lora(y, x, a, b, lora_indices)
    own = lora_indices == 1
    assert torch.equal(y[~own], clean[~own]) and not y[own].isfinite().all(1).any()


def test_bad_shapes_are_named():
    y, x, b = (random(*shape, dtype=torch.float16) for shape in ((1, 8), (1, 16), (1, 8, 4)))
    with pytest.raises(ValueError, match="do not fit adapters"):
        add_lora(y, x, None, b, place([0]))
