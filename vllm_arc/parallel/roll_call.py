"""Waiting for the other ranks in a way that can name those that never come."""

import json
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch.distributed as dist

from vllm_arc import envs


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
            raise RuntimeError(
                f"Rank {', '.join(map(str, absent))} did not reach {step} within {seconds:g} s. "
                "Look for its own error in the log. If it is merely slow, raise "
                "VLLM_ARC_RANK_TIMEOUT."
            )
        time.sleep(0.02)
    return [json.loads(store.get(f"arc/{step}/{other}")) for other in ranks]


def await_workers(parallel: Any, rank: int, address: str) -> None:
    """Before torch's own rendezvous at that address, which would wait for half an hour."""
    where = urlsplit(address)
    store: dist.Store
    if parallel.world_size == 1 or parallel.nnodes > 1:
        return
    if where.scheme == "file":
        store = dist.FileStore(f"{where.path}.ranks", parallel.world_size)
    else:  # Ray's executor has opened it
        limit = timedelta(seconds=envs.rank_timeout())
        store = dist.TCPStore(where.hostname or "", where.port or 0, timeout=limit)
    roll_call(store, "the start", rank, range(parallel.world_size))
