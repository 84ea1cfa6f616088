"""What the start-up log names as left to torch."""

import torch

from tests.compilation.conftest import Model, traced_graph
from vllm_arc.compilation import torch_operations


def counted(function):
    x = torch.ones(11, 8)
    return torch_operations.count(traced_graph(Model(function, {}), [x], 0))


def test_views_sizes_and_allocations_are_not_named():
    def idle(_, x):
        left, right = x.split([4, 4], dim=-1)
        same = right.reshape(x.shape[0] * 1, 2, 2).unflatten(1, (1, 2)).to(x.dtype).float()
        return left[:, None, 1:].transpose(1, 2), same, x.T, torch.empty_like(x), x.new_empty(3)

    assert not counted(idle)


def test_arithmetic_conversions_gathers_and_writes_are():
    def busy(_, x):
        y = x * 0.22 + x * x
        y[:, :2] = x[:, 2:4]
        return y.to(torch.float16).float(), y[x[:, 0].long()], torch.cat([x, y]), y.max(dim=1)[0]

    once = ("add", "setitem", "to", "float", "long", "getitem", "cat", "max")
    assert counted(busy) == {"mul": 2, **dict.fromkeys(once, 1)}
