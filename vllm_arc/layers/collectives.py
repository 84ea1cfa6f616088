"""Tensor parallelism's collectives, as single nodes of a trace."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.distributed import get_tp_group

from vllm_arc.layers.op import LayerOp
from vllm_arc.layers.report import Served


@dataclass(eq=False)
class AllReduce(LayerOp):
    communicator: Any

    def run(self, *inputs: Tensor) -> Tensor:
        return self.communicator.all_reduce(inputs[0])


@dataclass(eq=False)
class AllGather(LayerOp):
    """Along the last dimension."""

    communicator: Any

    def run(self, *inputs: Tensor) -> Tensor:
        return self.communicator.all_gather(inputs[0])

    def empty_outputs(self, *inputs: Tensor) -> list[Tensor]:
        *rows, width = inputs[0].shape
        return [inputs[0].new_empty((*rows, width * self.communicator.world_size))]


def bind_group() -> Iterator[Served]:
    group = get_tp_group()
    if group.world_size == 1:
        return
    reduce, gather = AllReduce(group.device_communicator), AllGather(group.device_communicator)
    group.all_reduce = lambda x: reduce(x)
    group.all_gather = lambda x, dim=-1: gather(x.transpose(dim, -1)).transpose(dim, -1)
    for what, op in (("all-reduce", reduce), ("all-gather", gather)):
        yield Served(what, [], group.device_communicator.link.name, op)
