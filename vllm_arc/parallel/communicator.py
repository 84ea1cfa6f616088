"""vLLM's collectives, on a link that has passed its check.

vLLM's own process groups are all gloo, so none of them depends on oneCCL.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.logger import init_logger
from vllm.utils.network_utils import get_ip

from vllm_arc.device import current_device
from vllm_arc.device.graphs import outside_graphs
from vllm_arc.ops.staging import Norm
from vllm_arc.ops.tensors import packed_rows
from vllm_arc.parallel import links, selection
from vllm_arc.parallel.link_check import Workload
from vllm_arc.parallel.rendezvous import Group

logger = init_logger(f"vllm.{__name__}")

_links: list[links.Link] = []  # of this rank's groups


class ArcCommunicator(DeviceCommunicatorBase):
    """A group's collectives, on `link`. They stay outside graphs, except within in_graphs()."""

    link: links.Link
    _alone: ClassVar[bool] = False
    _in_graphs: ClassVar[bool] = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Our MoE layers exchange their own tokens, but the runner still reads this flag of vLLM's
        # all-to-all manager.
        self.all2all_manager = SimpleNamespace(support_fault_tolerance=False)

    @classmethod
    @contextlib.contextmanager
    def alone(cls) -> Iterator[None]:
        """Replaces collectives with local copies, so that one rank may fail without stalling
        others. A graph that holds collectives must not be replayed here.
        """
        cls._alone = True
        try:
            yield
        finally:
            cls._alone = False

    @classmethod
    @contextlib.contextmanager
    def in_graphs(cls) -> Iterator[None]:
        """Lets graphs hold the collectives of the links that allow it. All ranks must then capture
        the same graphs in the same order."""
        cls._in_graphs = True
        try:
            yield
        finally:
            cls._in_graphs = False

    def connect(self, workload: Workload | None = None) -> None:
        """Chooses and opens the group's link. Every rank of the group must call it."""
        kind, store = self.unique_name.partition(":")[0], dist.distributed_c10d._get_default_store()
        group = Group(kind, list(self.ranks), self.rank_in_group, store)
        is_here = all(parallel_state.in_the_same_node_as(self.cpu_group))
        group.on_one_machine = all(group.exchange("the count of machines", is_here))
        workload = replace(workload or Workload(), pipeline=kind == "pp")
        plain: Any = partial(links.OverNetwork, self.cpu_group)
        if group.on_one_machine and not workload.pipeline:
            plain = partial(links.SharedMemory, group.rank, group.size, group.exchange)
        all_here = group.on_one_machine and parallel_state.get_node_count() == 1
        tried = selection.candidates(group, workload, all_here)
        host = "" if group.on_one_machine else get_ip()
        self.link = selection.open_best(group, workload, tried, plain, host)
        logger.info("The ranks %s (%s) exchange tensors by %s", self.ranks, kind, self.link.name)

    def _collect(self, collective: Callable[..., None], *tensors: Tensor | None) -> None:
        """Calls `collective(out, x)`, or `collective(out, x, residual, total)`."""

        def unless_alone(out: Tensor, x: Tensor, *others: Tensor | None) -> None:
            if not self._alone:
                return collective(out, x, *others)
            for result in (out, *others[1:]):
                if result is not None:
                    result.copy_(x)

        if self._in_graphs and self.link.in_graphs:
            collective(*tensors)
        else:
            outside_graphs(unless_alone, *tensors)

    def all_reduce(self, input_: Tensor) -> Tensor:
        out = input_.new_empty(input_.shape)
        self._collect(self.link.all_reduce, out, input_.contiguous())
        return out

    def all_reduce_and_norm(
        self, norm: Norm, x: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the norm of the ranks' sum plus `residual`, and with a residual that total too.

        The link must be one that `normalizes`. All tensors are [..., width].
        """
        out, total = x.new_empty(x.shape), None
        if residual is not None:
            residual, total = packed_rows(residual), x.new_empty(x.shape)
        collective = partial(self.link.all_reduce_and_norm, norm)
        self._collect(collective, out, x.contiguous(), residual, total)
        return out, total

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        out, dim = input_.new_empty((self.world_size, *input_.shape)), dim % input_.dim()
        self._collect(self.link.all_gather, out, input_.contiguous())
        return out.movedim(0, dim).flatten(dim, dim + 1)

    def gather(self, input_: Tensor, dst: int = 0, dim: int = -1) -> Tensor | None:
        gathered = self.all_gather(input_, dim)
        return gathered if dst == self.rank_in_group else None


def connect_groups(workload: Workload | None = None) -> None:
    """Connects the tensor, data and pipeline parallel groups.

    vLLM makes a data parallel group of several ranks only for a mixture-of-experts (MoE) model.
    """
    _links.clear()
    state = parallel_state
    for group in (state.get_tp_group(), state.get_dp_group(), state.get_pp_group()):
        if group.world_size > 1:
            group.device = current_device().torch_device  # vLLM takes every card to be visible
            group.device_communicator.connect(workload)
            _links.append(group.device_communicator.link)
    if _links and current_device().is_gpu:
        torch.accelerator.empty_cache()


def graphs_may_hold_collectives() -> bool:
    """Returns whether any link of any rank allows that. Every rank must call it."""
    return any(of_all_ranks(any(link.in_graphs for link in _links)))


def raise_if_failed() -> None:
    """Raises if a collective that was queued earlier has failed on the device."""
    for link in _links:
        link.raise_if_failed()


def interrupt() -> None:
    """Ends the other ranks' waits for this one, which has failed. recover() must follow."""
    for link in _links:
        link.interrupt()


def recover() -> None:
    """Brings the links back into step. Every rank must call it."""
    current_device().synchronize()
    of_all_ranks(None)  # waits for all ranks
    for link in _links:
        link.reset()
    of_all_ranks(None)


def of_all_ranks(own: Any) -> list[Any]:
    """Returns every rank's value."""
    world = parallel_state.get_world_group()
    values = [own] * world.world_size
    if world.world_size > 1:
        dist.all_gather_object(values, own, world.cpu_group)
    return values


def all_problems(own: str | None) -> str | None:
    """Returns each problem that a rank reports, once.

    After an interrupt(), the lowest rank's problem may be only a result of another's.
    """
    problems = of_all_ranks(own)
    distinct = dict.fromkeys(filter(None, problems))
    return "; ".join(f"on rank {problems.index(p)}, {p}" for p in distinct) or None


def first_problem(own: str | None) -> str | None:
    """Returns the first problem that any rank reports, so that all ranks decide alike."""
    if len(problems := of_all_ranks(own)) == 1:
        return own
    return next((f"on rank {rank}, {p}" for rank, p in enumerate(problems) if p), None)
