"""Self-test problems for the microbenchmarks, which show that each does the work that it counts."""

import torch

from vllm_arc.device import current_device
from vllm_arc.ops import probes
from vllm_arc.selftest.problems.operands import Pairs, to_device

_STEPS = 8


def chases() -> Pairs:
    chain = probes.random_chain(probes.local_chain_bytes())
    for local in (False, True):
        probe, position = probes.chase(chain, local), 0
        for _ in range(2):
            probe.run(_STEPS)
        for _ in range(2 * _STEPS):
            position = int(chain[position])
        yield probe.result, torch.tensor([position])


def stream() -> Pairs:
    device, runs, stride = current_device(), 32, 5
    data = torch.randint(100, (runs, probes.run_words()), dtype=torch.int32)
    probe = probes.stream(to_device(data.flatten()), stride)
    probe.run(_STEPS)
    visited = torch.arange(device.card.threads)[:, None] + stride * torch.arange(_STEPS)
    yield probe.result.view(len(visited), -1).sum(1), data.sum(1)[visited % runs].sum(1)


def multiply_adds() -> Pairs:
    """Uses small integers, so that every sum is exact."""
    manifest = current_device().manifest
    probe, lanes = probes.vector_multiply_adds(1.0), manifest.subgroup_size
    probe.run(_STEPS)
    chains = manifest.kernels["vector_multiply_adds"].constants["chains"]
    start = (torch.arange(len(probe.result))[:, None] % lanes + torch.arange(chains)).sum(1)
    yield probe.result, start + _STEPS * probe.work // (2 * len(start))

    for rows in (1, 8):
        x = torch.randint(4, (rows, 32)).half()
        probe = probes.tile_multiply_adds(to_device(x))
        probe.run(_STEPS)
        chains = manifest.kernels[f"tile_multiply_adds_{rows}"].constants["chains"]
        initial = sum(range(chains)) * rows * manifest.tile_columns
        added = _STEPS * probe.work // (2 * len(probe.result)) * x.double().mean()
        yield probe.result, (initial + added).expand(len(probe.result))
