"""Times a decode-sized all-reduce and the norm after it, on each kind of host staging.

Two processes take a card each, or share the only GPU or the CPU device. Two that share a GPU take
turns on it, so there only the host's time means anything.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.devices import choose_device
from vllm_arc.cli.output import in_columns
from vllm_arc.device import current_device, use_device
from vllm_arc.device.base import Device
from vllm_arc.device.graphs import outside_graphs
from vllm_arc.device.timing import wall_seconds
from vllm_arc.ops import reference
from vllm_arc.ops.norm import add_rms_norm
from vllm_arc.ops.staging import Norm
from vllm_arc.parallel.links import Link, SharedMemory
from vllm_arc.parallel.rendezvous import Group
from vllm_arc.parallel.staging import StagingKernels

_WIDTH, _CALLS, _ROUNDS = 4096, 64, 9  # as in a step of a model of 32 layers


def _step(link: Link, where: str, x: Tensor, norm: Norm) -> Callable[[], Tensor]:
    """Returns a chain of the calls that a fused model makes on that link."""
    call = outside_graphs if where == "between pieces" else lambda function, *t: function(*t)

    def step() -> Tensor:
        residual = x
        for _ in range(_CALLS):
            out = torch.empty_like(x)
            if link.normalizes:
                total = torch.empty_like(x)
                call(partial(link.all_reduce_and_norm, norm), out, x, residual, total)
            else:
                call(link.all_reduce, out, x)
                out, total = add_rms_norm(out, residual, *norm)
            residual = total
        return out

    return step


def _measure(link: Link, where: str, tokens: int) -> dict[str, object]:
    device = current_device()
    x = torch.randint(2, (tokens, _WIDTH), generator=torch.Generator().manual_seed(0))
    x = x.to(device.torch_device, torch.bfloat16)
    norm = Norm(torch.ones_like(x[0]), 1e-5)
    step = _step(link, where, x, norm)
    run: Callable[[], object] = step
    out = step()
    if where != "eager":
        with device.capturing() as new_graph:
            out = (graph := new_graph(False)).capture(step)
        run = graph.replay
        out.zero_()
    run()
    torch.testing.assert_close(out.float(), reference.rms_norm(x, *norm), atol=0.02, rtol=0)

    def microseconds(wait: bool) -> float:
        device.synchronize()
        dist.barrier()
        return 1e6 * wall_seconds(run, wait) / _CALLS

    host, total = (
        round(statistics.median(microseconds(wait) for _ in range(_ROUNDS)), 1)
        for wait in (False, True)
    )
    return {"link": link.name, "calls": where, "host_us": host, "total_us": total}


def _rank(
    rank: int, device: type[Device], path: str, tokens: int
) -> tuple[str, list[dict[str, object]]]:
    cards = os.environ.get("ZE_AFFINITY_MASK", "0,1").split(",")
    os.environ |= {"ZE_AFFINITY_MASK": cards[rank % len(cards)], "GLOO_SOCKET_IFNAME": "lo"}
    use_device(device())
    current_device().select(0)
    dist.init_process_group(
        "gloo", store=(store := dist.FileStore(path, 2)), rank=rank, world_size=2
    )
    group = Group("tp", [0, 1], rank, store)
    copies, kernels = (kind(rank, 2, group.exchange) for kind in (SharedMemory, StagingKernels))
    rows = [
        _measure(link, where, tokens)
        for link in (copies, kernels)
        for where in ("eager", "between pieces", *["inside the graph"] * (link is kernels))
    ]
    dist.barrier()
    return current_device().card.name, rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, choices=range(1, 257), default=1, metavar="N")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    choose_device(build=True)
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool,
    ):
        rank = partial(
            _rank, device=type(current_device()), path=f"{directory}/store", tokens=arguments.tokens
        )
        (card, rows), _ = pool.map(rank, range(2))
    if arguments.json:
        return print(json.dumps({"card": card, "tokens": arguments.tokens, "rows": rows}, indent=2))
    print(f"An all-reduce of {arguments.tokens} x {_WIDTH} bf16 and its norm, on {card}:")
    cells = [["Link", "Calls", "Host, µs", "Total, µs"], *([*map(str, r.values())] for r in rows)]
    print(in_columns(cells, "<<>>"))


if __name__ == "__main__":
    main()
