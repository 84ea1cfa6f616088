"""Waiting for the other ranks in a way that can name those that never come."""

import json
import time
from collections.abc import Sequence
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
    """Every rank's answer, within so many of the time limit."""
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
    """Before torch's own rendezvous, which would wait for half an hour and name nobody. The others
    may still be reading the store, so the caller must keep it. `rank` counts within an engine."""
    # A mixture's engines form one world. Those of a dense model each have a size of 1 here.
    size = parallel.world_size_across_dp
    own = rank + parallel.world_size * parallel.data_parallel_rank
    where = urlsplit(address)
    store: dist.Store | None = None
    if size > 1 and parallel.nnodes > 1:
        store = _connect(parallel.master_addr, parallel.master_port, serve=own == 0)
    elif parallel.data_parallel_size > 1 and parallel._coord_store_port:
        store = _connect(parallel.data_parallel_master_ip, parallel._coord_store_port)
    elif parallel.world_size > 1:  # only this engine's ranks have a place to meet
        own, size = rank, parallel.world_size
        if where.scheme == "file":
            store = dist.FileStore(f"{where.path}.ranks", size)
        else:  # Ray's executor has opened it
            store = _connect(where.hostname or "", where.port or 0)
    if store is not None:
        roll_call(store, "the start", own, range(size))
    return store
