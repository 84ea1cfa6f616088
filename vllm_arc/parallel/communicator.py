"""vLLM's collectives, on a link that has passed its check.

vLLM's own process groups are all gloo, so none of them depends on oneCCL.
"""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar

import torch.distributed as dist
from torch import Tensor
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.logger import init_logger

from vllm_arc import envs
from vllm_arc.device import current_device
from vllm_arc.device.graphs import outside_graphs
from vllm_arc.parallel import link_check, links
from vllm_arc.parallel.rendezvous import roll_call

logger = init_logger(f"vllm.{__name__}")


class ArcCommunicator(DeviceCommunicatorBase):
    """A group's all-reduce and all-gather. They run outside graphs, on `link`."""

    link: links.Link
    _alone: ClassVar[bool] = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Our MoE layers exchange their own tokens, but the runner still reads this flag of vLLM's
        # all-to-all manager.
        self.all2all_manager = SimpleNamespace(support_fault_tolerance=False)

    @classmethod
    @contextlib.contextmanager
    def alone(cls) -> Iterator[None]:
        """Replaces collectives with local copies, so that one rank may fail without stalling
        others.
        """
        cls._alone = True
        try:
            yield
        finally:
            cls._alone = False

    def connect(self) -> None:
        """Chooses and opens the group's link. Every rank of the group must call it."""
        kind = self.unique_name.partition(":")[0]
        store = dist.distributed_c10d._get_default_store()

        def exchange(step: str, answer: Any) -> list[Any]:
            # This waits for two timeouts, since another rank may spend one on a hung link.
            return roll_call(store, f"{step} ({kind})", self.global_rank, self.ranks, answer, 2)

        on_this_node = parallel_state.in_the_same_node_as(self.cpu_group)

        def peer() -> links.Link:
            # By default oneCCL looks for an MPI launcher. Without one, it takes this machine's
            # ranks from the two LOCAL_ variables.
            os.environ.setdefault("CCL_ATL_TRANSPORT", "ofi")
            os.environ.setdefault("LOCAL_WORLD_SIZE", str(sum(on_this_node)))
            os.environ.setdefault("LOCAL_RANK", str(sum(on_this_node[: self.rank_in_group])))
            backend = current_device().dist_backend
            limit = timedelta(seconds=30 * envs.rank_timeout())
            group: Any = dist.new_group(self.ranks, limit, backend, use_local_synchronization=True)
            return links.Peer(group)

        staged: Any = partial(links.OverNetwork, self.cpu_group)
        if all(exchange("the count of machines", all(on_this_node))):
            staged = partial(links.SharedMemory, self.rank_in_group, self.world_size, exchange)
        self.link = link_check.choose(self.rank_in_group, peer, staged, exchange)
        logger.info("The ranks %s (%s) exchange tensors by %s", self.ranks, kind, self.link.name)

    def _collect(self, name: str, out: Tensor, x: Tensor) -> None:
        out.copy_(x) if self._alone else getattr(self.link, name)(out, x)

    def all_reduce(self, input_: Tensor) -> Tensor:
        out = input_.new_empty(input_.shape)
        outside_graphs(partial(self._collect, "all_reduce"), out, input_.contiguous())
        return out

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        out, dim = input_.new_empty((self.world_size, *input_.shape)), dim % input_.dim()
        outside_graphs(partial(self._collect, "all_gather"), out, input_.contiguous())
        return out.movedim(0, dim).flatten(dim, dim + 1)

    def gather(self, input_: Tensor, dst: int = 0, dim: int = -1) -> Tensor | None:
        gathered = self.all_gather(input_, dim)
        return gathered if dst == self.rank_in_group else None


def connect_groups() -> None:
    """Connects the tensor parallel group and the data parallel group.

    vLLM makes a data parallel group of several ranks only for a mixture-of-experts (MoE) model.
    """
    for group in (parallel_state.get_tp_group(), parallel_state.get_dp_group()):
        if group.world_size > 1:
            group.device_communicator.connect()


def first_problem(own: str | None) -> str | None:
    """Returns the first problem that any rank reports, so that all ranks decide alike."""
    world = parallel_state.get_world_group()
    if world.world_size == 1:
        return own
    problems: list[str | None] = [None] * world.world_size
    dist.all_gather_object(problems, own, world.cpu_group)
    return next((f"on rank {rank}, {p}" for rank, p in enumerate(problems) if p), None)
