"""The kernel that moves a steady decode batch to its next step, against its definition."""

import pytest
import torch

from tests.support.memory import place
from vllm_arc.ops.launch_geometry import ceil_div

ROWS, CAPACITY, SLOTS, LONGEST = 21, 90, 30, 700  # more rows than a sub-group has lanes
PAGE_SIZES, ENABLED = [16, 48, 528], [True, False, True]
UNSET = -7


@pytest.mark.parametrize(("axes", "width"), [(0, 1), (3, 1), (3, 4)])
def test_advance_decode(axes, width, each_device):
    requests, computed = torch.randperm(SLOTS)[:ROWS], torch.randint(LONGEST - 3, (SLOTS,))
    tokens, shifts = torch.randint(1 << 18, (SLOTS, width)), torch.randint(-900, 9, (SLOTS,))
    # The slots of these pages exceed 32 bits.
    tables = [torch.randint(1 << 30, (SLOTS, ceil_div(LONGEST, size))) for size in PAGE_SIZES]
    placed = [place(table, torch.int32) for table in tables]

    owners = requests.repeat_interleave(width)
    positions = computed[owners] + torch.arange(width).repeat(ROWS)
    slots = [
        table[owners, positions // size] * size + positions % size
        for table, size in zip(tables, PAGE_SIZES, strict=True)
    ]
    expected = {
        "input_ids": tokens[requests].flatten().int(),
        "positions": positions,
        "seq_lens": computed[requests].int() + width,
        "slots": torch.stack(slots).where(torch.tensor(ENABLED)[:, None], UNSET),
    }
    if axes:
        expected["axis_positions"] = (positions + shifts[owners]).expand(axes, -1)
    outputs = {
        name: place(torch.full((*values.shape[:-1], CAPACITY), UNSET), values.dtype)
        for name, values in expected.items()
    }
    lanes = each_device.manifest.subgroup_size
    each_device.kernels["advance_decode"].launch(
        ceil_div(len(tables) * ROWS * width, lanes),
        lanes,
        **outputs,
        idx_mapping=place(requests, torch.int64),
        computed=place(computed, torch.int32),
        last_sampled=place(tokens[:, 0].contiguous(), torch.int64),
        drafts=place(tokens[:, 1:].contiguous(), torch.int64) if width > 1 else None,
        shifts=place(shifts, torch.int32) if axes else None,
        tables=place(torch.tensor([t.data_ptr() for t in placed], dtype=torch.uint64)),
        strides=place([table.stride(0) for table in placed], torch.int64),
        page_sizes=place(PAGE_SIZES, torch.int32),
        enabled=place(ENABLED, torch.bool),
        axes_stride=CAPACITY,
        slots_stride=CAPACITY,
        requests=ROWS,
        width=width,
        groups=len(tables),
        axes=axes,
    )
    for name, values in expected.items():
        actual = outputs[name].cpu()
        written, rest = actual.tensor_split([values.shape[-1]], -1)
        assert torch.equal(written, values) and (rest == UNSET).all(), name
