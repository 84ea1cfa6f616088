"""Launches the microbenchmark kernels of csrc/probes/probes.hpp.

Each function allocates its operands and returns a Probe, which can then be run for any number of
steps. All but the chases fill the card with one wave of sub-groups.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from vllm_arc.device import current_device
from vllm_arc.device.base import Kernel

# A chain visits one word in this many, so that no two visits share a cache line.
CHAIN_SPACING = 32
_GROUP_SUBGROUPS = 8


class Probe(NamedTuple):
    run: Callable[[int], None]  # queues that many steps, which must be a multiple of eight
    result: torch.Tensor
    work: int  # in one step: loads of a chase, bytes of a stream, or else operations


def _on_every_core(kernel: Kernel, **arguments: object) -> Callable[[int], None]:
    device = current_device()
    subgroups = min(device.card.threads_per_core, _GROUP_SUBGROUPS)
    groups, threads = device.card.threads // subgroups, subgroups * device.manifest.subgroup_size
    return lambda steps: kernel.launch(groups, threads, steps=steps, **arguments)


def _zeros(count: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros(count, dtype=dtype, device=current_device().torch_device)


def random_chain(size: int) -> torch.Tensor:
    """Returns `size` bytes of indices, on the host, that form one cycle in a random order."""
    chain = torch.zeros(size // 4, dtype=torch.int32)
    order = torch.randperm(len(chain) // CHAIN_SPACING) * CHAIN_SPACING
    chain[order] = order.roll(-1).int()
    return chain


def local_chain_bytes() -> int:
    return 4 * current_device().manifest.kernels["chase_local"].constants["local_words"]


def chase(chain: torch.Tensor, local: bool = False) -> Probe:
    """Follows a chain from index 0. Each run goes on from the last, so it visits new lines."""
    device, position = current_device(), _zeros(1, torch.int32)
    kernel = device.kernels["chase_local" if local else "chase_global"]
    lanes, chain = device.manifest.subgroup_size, chain.to(device.torch_device)
    return Probe(
        lambda steps: kernel.launch(1, lanes, position=position, chain=chain, steps=steps),
        position,
        1,
    )


def run_words() -> int:
    """Returns the words that a sub-group of stream() reads in one step."""
    manifest = current_device().manifest
    return manifest.kernels["stream_loads"].constants["blocks"] * 4 * manifest.subgroup_size


def stream(
    data: torch.Tensor,  # int32, a power of two of runs
    stride: int,  # the runs by which each sub-group moves on
) -> Probe:
    device = current_device()
    sums = _zeros(device.card.threads * device.manifest.subgroup_size, torch.int32)
    run = _on_every_core(
        device.kernels["stream_loads"],
        sums=sums,
        data=data,
        runs=len(data) // run_words(),
        stride=stride,
    )
    return Probe(run, sums, device.card.threads * run_words() * 4)


def vector_multiply_adds(factor: float) -> Probe:
    device = current_device()
    kernel = device.kernels["vector_multiply_adds"]
    sums = _zeros(device.card.threads * device.manifest.subgroup_size, torch.float32)
    per_lane = kernel.constants["chains"] * kernel.constants["repeats"]
    return Probe(_on_every_core(kernel, sums=sums, factor=factor), sums, 2 * per_lane * len(sums))


def tile_multiply_adds(
    x: torch.Tensor,  # [1 or 8, 32] in fp16
) -> Probe:
    device = current_device()
    kernel = device.kernels[f"tile_multiply_adds_{len(x)}"]
    sums = _zeros(device.card.threads, torch.float32)
    tiles = kernel.constants["chains"] * kernel.constants["repeats"] * len(sums)
    operations = 2 * len(x) * 16 * device.manifest.tile_columns * tiles
    return Probe(_on_every_core(kernel, sums=sums, x=x), sums, operations)
