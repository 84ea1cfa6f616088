"""Tensor parallelism's collectives, as single nodes of a trace."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.distributed import get_tp_group

from vllm_arc.layers.kernel_report import LayerBinding
from vllm_arc.layers.layer_op import LayerOp


@dataclass(eq=False)
class AllReduceOp(LayerOp):
    communicator: Any

    def run(self, *inputs: Tensor) -> Tensor:
        return self.communicator.all_reduce(inputs[0])


@dataclass(eq=False)
class AllGatherOp(LayerOp):
    """Along the last dimension."""

    communicator: Any

    def run(self, *inputs: Tensor) -> Tensor:
        return self.communicator.all_gather(inputs[0])

    def empty_outputs(self, *inputs: Tensor) -> list[Tensor]:
        *rows, width = inputs[0].shape
        return [inputs[0].new_empty((*rows, width * self.communicator.world_size))]


def bind_group() -> Iterator[LayerBinding]:
    group = get_tp_group()
    if group.world_size == 1:
        return
    reduce, gather = AllReduceOp(group.device_communicator), AllGatherOp(group.device_communicator)
    group.all_reduce = lambda x: reduce(x)
    group.all_gather = lambda x, dim=-1: gather(x.transpose(dim, -1)).transpose(dim, -1)
    for what, op in (("all-reduce", reduce), ("all-gather", gather)):
        yield LayerBinding(what, [], group.device_communicator.link.name, op)
