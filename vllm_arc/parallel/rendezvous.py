"""Waits for the other ranks, with a timeout whose message names those that are missing."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch.distributed as dist

from vllm_arc import envs


def _absent(ranks: Sequence[int], step: str, seconds: float) -> RuntimeError:
    return RuntimeError(
        f"Rank {', '.join(map(str, ranks))} did not reach {step} within {seconds:g} s. "
        "Look for its own error in the log. If it is merely slow, raise VLLM_ARC_RANK_TIMEOUT."
    )


def roll_call(
    store: dist.Store,
    step: str,
    rank: int,
    ranks: Sequence[int],
    answer: Any = None,
    limits: int = 1,
) -> list[Any]:
    """Publishes this rank's `answer` for `step`, and returns the answers of all `ranks`.

    It waits for at most `limits` times VLLM_ARC_RANK_TIMEOUT. An answer must be JSON-serializable.
    """
    store.set(f"arc/{step}/{rank}", json.dumps(answer))
    seconds = limits * envs.rank_timeout()
    deadline = time.monotonic() + seconds
    while absent := [other for other in ranks if not store.check([f"arc/{step}/{other}"])]:
        if time.monotonic() > deadline:
            raise _absent(absent, step, seconds)
        time.sleep(0.02)
    return [json.loads(store.get(f"arc/{step}/{other}")) for other in ranks]


def _connect(host: str, port: int, serve: bool = False) -> dist.Store:
    seconds = envs.rank_timeout()
    try:
        return dist.TCPStore(
            host,
            port,
            is_master=serve,
            timeout=timedelta(seconds=seconds),
            wait_for_workers=False,
            multi_tenant=True,
        )
    except dist.DistNetworkError as error:
        if serve:
            raise
        raise _absent([0], f"the start at {host}:{port}", seconds) from error


def await_workers(parallel: Any, rank: int, address: str) -> dist.Store | None:
    """Waits until all workers have started. `rank` counts within one engine.

    Call it before torch's own rendezvous, which would wait for half an hour and name nobody. The
    caller must keep the returned store, since other ranks may still be reading it.
    """
    # The data parallel engines of an MoE model form one world. Each engine of a dense model sees a
    # data parallel size of 1 here.
    size = parallel.world_size_across_dp
    own = rank + parallel.world_size * parallel.data_parallel_rank
    where = urlsplit(address)
    store: dist.Store | None = None
    if size > 1 and parallel.nnodes > 1:
        store = _connect(parallel.master_addr, parallel.master_port, serve=own == 0)
    elif parallel.data_parallel_size > 1 and parallel._coord_store_port:
        store = _connect(parallel.data_parallel_master_ip, parallel._coord_store_port)
    elif parallel.world_size > 1:  # only this engine's ranks share an address
        own, size = rank, parallel.world_size
        if where.scheme == "file":
            store = dist.FileStore(f"{where.path}.ranks", size)
        else:  # Ray's executor has opened a store at this address
            store = _connect(where.hostname or "", where.port or 0)
    if store is not None:
        roll_call(store, "the start", own, range(size))
    return store


@dataclass
class Group:
    """Some ranks that choose a link together. All of them make the same calls in the same order."""

    kind: str  # as vLLM names it, such as "tp"
    members: list[int]  # their global ranks
    rank: int  # this process's place among them
    store: dist.Store
    on_one_machine: bool = True
    _steps: int = 0

    @property
    def size(self) -> int:
        return len(self.members)

    def next_store(self) -> dist.Store:
        """Returns a part of the store that is the same on every rank, and still empty."""
        self._steps += 1
        return dist.PrefixStore(f"arc/{self.kind}/{self.members[0]}/{self._steps}", self.store)

    def exchange(self, step: str, answer: Any) -> list[Any]:
        """Returns every rank's `answer`."""
        # This waits for two timeouts, since another rank may spend one on a hung link.
        own = self.members[self.rank]
        return roll_call(self.next_store(), f"{step} ({self.kind})", own, self.members, answer, 2)
