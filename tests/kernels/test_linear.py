import pytest
import torch

from tests.support.memory import assert_matches, random
from vllm_arc.ops import reference
from vllm_arc.ops.linear import linear

pytestmark = pytest.mark.usefixtures("gpu_sized_groups")


@pytest.mark.parametrize("rows", [1, 2, 4, 7])
@pytest.mark.parametrize(("n", "k"), [(5, 8), (67, 576), (130, 896), (16, 4104)])
def test_dense(rows, n, k, dtype, each_device, monkeypatch):
    monkeypatch.setattr(each_device, "dense_gemv_rows", rows)  # our kernel, not torch.matmul
    x, bias = random(rows, k, dtype=dtype), random(n, dtype=dtype)
    weight = random(n, k + 8, dtype=dtype)[:, :k]
    assert_matches(linear(x, weight, bias), reference.linear(x, weight, bias))


def test_dense_with_many_rows_or_an_odd_width(dtype):
    for rows, k in ((40, 64), (1, 63)):
        x, weight = random(1, rows, k, dtype=dtype), random(9, k, dtype=dtype)
        assert_matches(linear(x, weight), reference.linear(x, weight))


@pytest.mark.parametrize("rows", [1, 4])
def test_bf16_values_beyond_the_range_of_fp16(rows):
    x, weight = (
        random(rows, 256, dtype=torch.bfloat16, scale=1e5),
        random(9, 256, dtype=torch.bfloat16),
    )
    assert_matches(linear(x, weight), reference.linear(x, weight))


def test_bad_arguments_are_named():
    x = random(1, 32, dtype=torch.float16)
    with pytest.raises(ValueError, match=r"\[8, 64\] does not fit x \[1, 32\]"):
        linear(x, random(8, 64, dtype=torch.float16))
    with pytest.raises(TypeError, match=r"'weight' must be torch\.float16"):
        linear(x, random(8, 32, dtype=torch.bfloat16))
