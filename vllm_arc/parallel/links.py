"""The ways in which a group's ranks can exchange tensors. staging.py has one more."""

import contextlib
from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vllm_arc.ops.staging import Norm
from vllm_arc.parallel.segment import HOST, SLOT_BYTES, Exchange, Segment


class Link(ABC):
    """A transport for the collectives of a group of `size` ranks. Its tensors are contiguous."""

    name: str
    size: int
    in_graphs = False  # whether a graph may hold its collectives, which its check decides
    normalizes = False  # whether it has all_reduce_and_norm()

    @abstractmethod
    def all_gather(self, out: Tensor, x: Tensor) -> None:
        """Fills `out` [size, *x.shape] with every rank's `x`."""

    def all_reduce(self, out: Tensor, x: Tensor) -> None:
        """Fills `out` with the sum of every rank's `x`.

        Every rank adds the same numbers in the same order, so all get the same bits.
        """
        self.all_gather(parts := x.new_empty((self.size, *x.shape)), x)
        torch.sum(parts, 0, dtype=out.dtype, out=out)

    def all_reduce_and_norm(
        self, norm: Norm, out: Tensor, x: Tensor, residual: Tensor | None, total: Tensor | None
    ) -> None:
        """Fills `total` with the sum of every rank's `x` plus `residual`, and `out` with its norm.

        All are [..., width]. Without a residual there is no `total`.
        """
        raise NotImplementedError

    def send(self, x: Tensor, to: int) -> Any:
        """Starts to send a copy of `x` to that rank. Keep the result until its wait() returns."""
        raise NotImplementedError

    def receive(self, out: Tensor, source: int) -> None:
        """Fills `out` with what that rank sends next."""
        raise NotImplementedError

    def raise_if_failed(self) -> None:  # noqa: B027
        """Raises if a collective that was queued earlier has failed on the device."""

    def interrupt(self) -> None:  # noqa: B027
        """Ends the other ranks' waits for this one with an error, where that is possible."""

    def reset(self) -> None:  # noqa: B027
        """Recovers from interrupt() or a failure. All ranks must call it while all are idle."""

    def abandon(self) -> None:
        """Ends calls that are stuck, where that is possible. The link is not used again."""
        self.interrupt()


class _Sending:
    """Keeps a tensor until it is sent."""

    def __init__(self, x: Tensor, group: dist.ProcessGroup, to: int) -> None:
        self._x, self._work = x, dist.isend(x, group=group, group_dst=to)

    def wait(self) -> None:
        self._work.wait()  # type: ignore[union-attr]


class Peer(Link):
    """Exchanges tensors from device to device, through a torch.distributed backend."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.size, self.name = group, group.size(), dist.get_backend(group)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        dist.all_gather_single(out.view(-1), x.view(-1), self.group)

    def all_reduce(self, out: Tensor, x: Tensor) -> None:
        dist.all_reduce(out.copy_(x), group=self.group)

    def send(self, x: Tensor, to: int) -> Any:
        return _Sending(x.clone(), self.group, to)

    def receive(self, out: Tensor, source: int) -> None:
        dist.recv(out, group=self.group, group_src=source)

    def abandon(self) -> None:
        with contextlib.suppress(RuntimeError):
            self.group.abort()


class OverNetwork(Link):
    """Copies tensors to the host, and exchanges them through gloo."""

    name = "host staging through gloo"

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._gloo, self.size = Peer(group), group.size()

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        self._gloo.all_gather(staged := torch.empty_like(out, device="cpu"), x.cpu())
        out.copy_(staged)

    def send(self, x: Tensor, to: int) -> Any:
        return _Sending(x.to("cpu", copy=True), self._gloo.group, to)

    def receive(self, out: Tensor, source: int) -> None:
        self._gloo.receive(staged := torch.empty_like(out, device="cpu"), source)
        out.copy_(staged)


class SegmentLink(Link):
    """A link between the ranks of one machine, which take turns with the slots of a Segment."""

    def __init__(self, rank: int, size: int, exchange: Exchange) -> None:
        """`exchange(step, value)` returns every rank's value."""
        self.size, self._rank, self._round = size, rank, 0
        self._segment = Segment(rank, size, exchange)

    def interrupt(self) -> None:
        self._segment.give_up()

    def reset(self) -> None:
        self._round = 0
        self._segment.reset()


class SharedMemory(SegmentLink):
    """Exchanges tensors through shared host memory with torch's copies, which block the host.

    In each round, a rank writes its slot and then raises its count. Rounds alternate between two
    sets of slots. A rank that has seen all counts at n knows that all ranks have read round n - 1,
    so round n + 1 may overwrite those slots.
    """

    name = "host staging through shared memory"

    def __init__(self, rank: int, size: int, exchange: Exchange) -> None:
        super().__init__(rank, size, exchange)
        self._slots = self._segment.slots(self._segment.memory)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        source, target = x.view(-1).view(torch.uint8), out.view(self.size, -1).view(torch.uint8)
        for part, parts in zip(source.split(SLOT_BYTES), target.split(SLOT_BYTES, 1), strict=True):
            self._round += 1
            slots = self._slots[self._round % 2, :, : len(part)]
            slots[self._rank].copy_(part)
            self._segment.post(self._round)
            self._segment.wait(HOST, self._round)
            for rank, row in enumerate(parts):
                row.copy_(part if rank == self._rank else slots[rank])
