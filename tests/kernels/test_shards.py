"""The ranks' parts of a quantized weight add up to the whole."""

import pytest
import torch

from tests.support.memory import place, random
from vllm_arc.ops import reference
from vllm_arc.ops.gather_columns import gather_columns
from vllm_arc.ops.weight_formats import FP8, INT4, INT8, QuantizedWeight
from vllm_arc.quantization import act_order, shards
from vllm_arc.quantization.weights import after_zeros, multiply, pack_parts

F16 = torch.float16


@pytest.mark.parametrize(("width", "ranks"), [(768, 4), (640, 2), (704, 1), (704, 2), (704, 4)])
@pytest.mark.parametrize(
    ("form", "group"), [(INT4, 32), (INT4, 64), (INT4, 128), (INT8, None), (FP8, 128)]
)
def test_a_boundary_inside_a_group(width, ranks, form, group, main_device):
    groups = -(-width // (group or width))
    codes, zeros = (
        place(torch.randint(2 ** min(form.bits, 6), (48, n)), torch.uint8) for n in (width, groups)
    )
    scales = place(torch.rand(48, groups) / 8, F16)
    weight = QuantizedWeight(form, codes, scales, group or width, None if form is FP8 else zeros)
    x = random(1, width, dtype=F16)
    expected = x.float() @ reference.dequantize(weight).T

    def partial_sum(start, end):
        first = shards.first_column(weight, start)
        (packed,) = pack_parts([shards.columns(weight, first, end)], F16)
        return multiply(x[:, start:end], [after_zeros(packed, start - first)], None).float()

    even = [(rank * width // ranks, (rank + 1) * width // ranks) for rank in range(ranks)]
    of_experts = [shards.expert_span(width, rank, ranks) for rank in range(ranks)]
    assert all(start % 128 == 0 and start < end for start, end in of_experts)
    for spans in (even, of_experts):
        assert (
            sum(partial_sum(*span) for span in spans) - expected
        ).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize(("width", "ranks", "group"), [(768, 1, 128), (768, 4, 128), (704, 2, 32)])
def test_a_rank_has_an_uneven_part_of_each_group_in_act_order(width, ranks, group, dtype):
    groups = torch.randperm(width) // group
    codes, zeros = (torch.randint(16, (48, n), dtype=torch.uint8) for n in (width, width // group))
    scales = (torch.rand(48, width // group) / 8).to(dtype)
    weight = QuantizedWeight(INT4, place(codes), place(scales), group, place(zeros))
    x = random(3, width, dtype=dtype)
    expected = x.float().cpu() @ ((codes.float() - zeros[:, groups]) * scales[:, groups]).T

    total = 0
    for start in range(0, width, share := width // ranks):
        part = act_order.sort_columns(weight, place(groups), start, start + share)
        assert ranks > 1 or (part.weight.group_size, len(part.order)) == (group, width)
        total += multiply(x[:, start : start + share], act_order.pack([part], dtype), None).float()
    assert (total.cpu() - expected).norm() < 2 * torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize("shape", [(1, 32), (2, 3, 1000), (0, 64)])
def test_gathering_columns(shape, dtype):
    """Padding reads as zero even beside a NaN, and the rows need not be contiguous."""
    x = random(*shape[:-1], shape[-1] + 8, dtype=dtype)[..., 8:]
    x[..., 0] = torch.nan
    order = torch.randint(1, shape[-1], (shape[-1] + 34,))
    order = place(order.masked_fill(torch.rand(len(order)) < 0.2, -1), torch.int32)
    assert torch.equal(gather_columns(x, order).float(), reference.gather_columns(x, order))
