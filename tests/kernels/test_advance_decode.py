"""The kernel that moves a steady decode batch to its next step, against its definition."""

import pytest
import torch

from tests.support.memory import place
from vllm_arc.ops.launch_geometry import ceil_div

ROWS, CAPACITY, SLOTS, LONGEST = 21, 24, 30, 700  # more rows than a sub-group has lanes
PAGE_SIZES, ENABLED = [16, 48, 528], [True, False, True]
UNSET = -7


@pytest.mark.parametrize("axes", [0, 3])
def test_advance_decode(axes, each_device):
    requests, computed = torch.randperm(SLOTS)[:ROWS], torch.randint(LONGEST, (SLOTS,))
    tokens, shifts = torch.randint(1 << 18, (SLOTS,)), torch.randint(-900, 9, (SLOTS,))
    # The slots of these pages exceed 32 bits.
    tables = [torch.randint(1 << 30, (SLOTS, ceil_div(LONGEST, size))) for size in PAGE_SIZES]
    placed = [place(table, torch.int32) for table in tables]

    positions = computed[requests]
    slots = [
        table[requests, positions // size] * size + positions % size
        for table, size in zip(tables, PAGE_SIZES, strict=True)
    ]
    expected = {
        "input_ids": tokens[requests].int(),
        "positions": positions,
        "seq_lens": positions.int() + 1,
        "slots": torch.stack(slots).where(torch.tensor(ENABLED)[:, None], UNSET),
    }
    if axes:
        expected["axis_positions"] = (positions + shifts[requests]).expand(axes, -1)
    outputs = {
        name: place(torch.full((*values.shape[:-1], CAPACITY), UNSET), values.dtype)
        for name, values in expected.items()
    }
    lanes = each_device.manifest.subgroup_size
    each_device.kernels["advance_decode"].launch(
        ceil_div(len(tables) * ROWS, lanes),
        lanes,
        **outputs,
        idx_mapping=place(requests, torch.int64),
        computed=place(computed, torch.int32),
        last_sampled=place(tokens, torch.int64),
        shifts=place(shifts, torch.int32) if axes else None,
        tables=place(torch.tensor([t.data_ptr() for t in placed], dtype=torch.uint64)),
        strides=place([table.stride(0) for table in placed], torch.int64),
        page_sizes=place(PAGE_SIZES, torch.int32),
        enabled=place(ENABLED, torch.bool),
        axes_stride=CAPACITY,
        slots_stride=CAPACITY,
        requests=ROWS,
        groups=len(tables),
        axes=axes,
    )
    for name, values in expected.items():
        actual = outputs[name].cpu()
        assert torch.equal(actual[..., :ROWS], values) and (actual[..., ROWS:] == UNSET).all(), name
