import gc
import weakref

import pytest
import torch

from tests.support.memory import GuardedMemory, place
from vllm_arc.device import pinned_memory
from vllm_arc.ops.copy_ranges import copy_ranges

SIZE = 1 << 18


@pytest.mark.parametrize("alignment", [1, 16])
@pytest.mark.parametrize("to_the_host", [False, True])
def test_each_range_is_copied_and_nothing_else(alignment, to_the_host, each_device):
    generator = torch.Generator().manual_seed(alignment)
    values = torch.randint(255, (SIZE,), dtype=torch.uint8, generator=generator)
    expected = torch.full_like(values, 255)
    with GuardedMemory() as memory:
        source, target = place(values), place(expected)
        source = source if to_the_host else pinned_memory.copy_of(source)
        target = pinned_memory.copy_of(target) if to_the_host else target
        ranges, to = [], 0
        for size in (1, 15, 16, 0, 4097, 65536, 65537 + 33, 700):
            start = (
                int(torch.randint(SIZE - size, (), generator=generator)) // alignment * alignment
            )
            ranges.append([target.data_ptr() + to, source.data_ptr() + start, size])
            expected[to : to + size] = values[start : start + size]
            to += (size // alignment + 3) * alignment
        copy_ranges(torch.tensor(ranges, dtype=torch.uint64))
        copy_ranges(torch.empty((0, 3), dtype=torch.uint64))
        assert torch.equal(target.cpu(), expected)
    memory.check()


def test_pinned_memory_lives_as_long_as_any_view_of_it(each_device, monkeypatch):
    class Owner:
        def __init__(self, size, pin=each_device.pin):
            self.data_ptr = pin(size).data_ptr
            owners.add(self)

    owners = weakref.WeakSet()
    monkeypatch.setattr(each_device, "pin", Owner)
    monkeypatch.setattr(pinned_memory, "_SLAB_BYTES", 1000)
    slabs = pinned_memory.slabs(7, 320)
    assert [tuple(slab.shape) for slab in slabs] == [(3, 320), (3, 320), (1, 320)]
    row = slabs[1][2].data
    del slabs
    gc.collect(0)
    assert len(owners) == 1 and pinned_memory.holds(row) and not pinned_memory.holds(row.clone())
    del row
    assert not owners
