"""The collectives of tensor parallelism, as ops, so that each is a single node of a trace."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.distributed import get_tp_group

from vllm_arc.layers.kernel_report import LayerBinding
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.layers.rebinding import Rebinding


@dataclass(eq=False)
class AllReduceOp(LayerOp):
    communicator: Any

    def run(self, x: Tensor) -> Tensor:
        return self.communicator.all_reduce(x)


@dataclass(eq=False)
class AllGatherOp(LayerOp):
    communicator: Any

    def run(self, x: Tensor) -> Tensor:
        """Maps x [..., width] to [..., ranks * width]."""
        return self.communicator.all_gather(x)

    def empty_outputs(self, x: Tensor) -> list[Tensor]:
        return [x.new_empty((*x.shape[:-1], x.shape[-1] * self.communicator.world_size))]


def bind_group() -> Iterator[LayerBinding]:
    """Rebinds the collectives of the tensor parallel group, if it has several ranks."""
    group = get_tp_group()
    if group.world_size == 1:
        return
    reduce, gather = AllReduceOp(group.device_communicator), AllGatherOp(group.device_communicator)
    Rebinding.ALL_REDUCE.install(group, lambda x: reduce(x))
    Rebinding.ALL_GATHER.install(
        group, lambda x, dim=-1: gather(x.transpose(dim, -1)).transpose(dim, -1)
    )
    for what, op in (("all-reduce", reduce), ("all-gather", gather)):
        yield LayerBinding(what, [], group.device_communicator.link.name, op)
