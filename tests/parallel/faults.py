"""Links with a fault, and ranks that are threads. A trial's process imports this too."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import torch.distributed as dist

from vllm_arc.device import current_device
from vllm_arc.device.graphs import is_capturing
from vllm_arc.parallel import links
from vllm_arc.parallel.rendezvous import Group
from vllm_arc.parallel.staging import StagingKernels
from vllm_arc.parallel.trial import Candidate


def on_ranks(size, action, kind="tp"):
    def run(group):
        current_device().synchronize()  # gives a new thread the GPU's context
        return action(group)

    store = dist.HashStore()
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, [Group(kind, [*range(size)], r, store) for r in range(size)]))


def open_copies(group):
    return links.SharedMemory(group.rank, group.size, group.exchange)


class Faulty(links.SharedMemory):
    """Only the second rank has the fault."""

    name = "the peer path"

    def __init__(self, fault, group):
        super().__init__(group.rank, group.size, group.exchange)
        is_mended = os.environ.get("PEER_ACCESS") == "off"
        self.fault, self.calls = fault if group.rank and not is_mended else None, 0
        if self.fault == "cannot open":
            raise RuntimeError("libccl.so.1 is missing")

    def all_gather(self, out, x):
        self.calls += 1
        if self.fault == "fails" and x.nbytes > 1 << 16:
            raise RuntimeError("zeMemOpenIpcHandle failed")
        if self.fault == "hangs":
            threading.Event().wait()
        if self.fault == "crashes":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "is slow":
            time.sleep(0.05)
        is_stale = self.fault == "is sometimes stale" and x.nbytes > 4 and self.calls % 37 == 0
        super().all_gather(torch.empty_like(out) if is_stale else out, x)
        if self.fault == "flips" and x.nbytes > 4 and x.dtype == torch.float16:
            out.view(-1).view(torch.uint8)[12345] ^= 16


class ReplaysNothing(StagingKernels):
    def __init__(self, group):
        super().__init__(group.rank, group.size, group.exchange)

    def all_reduce(self, out, x):
        if not is_capturing():
            super().all_reduce(out, x)


def faulty(fault, name="the peer path", **variables):
    return Candidate(name, "peer", partial(Faulty, fault), variables, "it is a stand-in")
