"""Self-test problems for sampling and for the model runner's positions and slots."""

from typing import Any

import torch

from vllm_arc.device import current_device, pinned_memory
from vllm_arc.ops import reference, sampling
from vllm_arc.ops.copy_ranges import copy_ranges
from vllm_arc.selftest.problems.operands import Pairs, ints, randn, to_device


def sampler(dtype: torch.dtype) -> Pairs:
    """Checks greedy sampling and the count of NaN logits."""
    logits, rows = randn(dtype, 3, 9001), torch.arange(3)
    operands = logits, rows, torch.zeros(3), rows, rows
    tokens = sampling.sample(*map(to_device, operands)).cpu()
    yield (
        torch.nn.functional.one_hot(tokens, 9001),
        torch.nn.functional.one_hot(logits.argmax(-1), 9001),
    )
    logits[1, [3, 9000]] = torch.nan
    yield sampling.count_nans(to_device(logits)), torch.tensor([0, 2, 0])


def draws(dtype: torch.dtype) -> Pairs:
    """Samples with one seed at many positions, at a temperature of 2. Each token's frequency must
    be within four standard errors of its probability."""
    count, shares = 400, torch.tensor([0.6, 0.0, 0.3, 0.1])
    logits, request = (2 * shares.log()).to(dtype).repeat(count, 1), torch.zeros(count).long()
    operands = logits, request, torch.tensor([2.0]), torch.tensor([7]), torch.arange(count)
    tokens = sampling.sample(*map(to_device, operands)).cpu()
    found = (tokens[:, None] == torch.arange(4)).float().mean(0)
    yield (found - shares).abs() <= 4 * (shares * (1 - shares) / count).sqrt(), torch.ones(4)


def chat(dtype: torch.dtype) -> Pairs:
    """Checks the tokens that seeds give with penalties, temperature, min-p, top-k and top-p."""
    rows, vocabulary = torch.arange(3), 3008
    logits = 3 * randn(dtype, 3, vocabulary)
    bits = torch.randint(1 << 30, (3, vocabulary // 32), dtype=torch.int32)
    counts = torch.randint(3, (3, vocabulary), dtype=torch.int32)
    repetition, frequency, presence = torch.tensor([[1, 2, 1], [0, 0, 0.5], [1.5, 0, 0]])
    top_p, min_p = torch.tensor([[0.8, 1, 0.3], [0, 0.1, 0]])
    settings: tuple[Any, ...] = (
        sampling.Noise(torch.tensor([0.7, 1.0, 2.0]), rows - 5, rows + 9),
        sampling.Penalties(repetition, frequency, presence, bits, counts),
        sampling.Truncation(ints(5, 900, vocabulary), top_p, min_p),
    )
    on_device = (
        type(group)(*(to_device(x) if torch.is_tensor(x) else x for x in group))
        for group in settings
    )
    tokens = sampling.draw(to_device(logits), to_device(rows), *on_device)
    yield tokens.cpu() == reference.draw(logits, rows, *settings), torch.ones(3)


def logprobs(dtype: torch.dtype) -> Pairs:
    """Checks the likeliest tokens, their log-probabilities and the chosen tokens' ranks."""
    logits, chosen = 3 * randn(dtype, 2, 3001), torch.tensor([3000, 7])
    tokens, scores, ranks = sampling.top_logprobs(to_device(logits), to_device(chosen), 5)
    expected = reference.top_logprobs(logits, chosen, 5)
    yield tokens.cpu() == expected[0], torch.ones(2, 6)
    yield torch.isclose(scores.cpu(), expected[1], atol=1e-4), torch.ones(2, 6)
    yield ranks.cpu() == expected[2], torch.ones(2)


def truncation() -> Pairs:
    """Checks which tokens top-k and top-p keep, in rows so long that work-groups share them."""
    for top_k, top_p in ((ints(40), torch.tensor([0.9])), (ints(17000), torch.tensor([0.6]))):
        logits = 3 * torch.randn(1, 17000)
        sampling.top_k_top_p(actual := to_device(logits), to_device(top_k), to_device(top_p))
        yield actual.cpu().isfinite(), reference.top_k_top_p(logits, top_k.long(), top_p).isfinite()


def bookkeeping() -> Pairs:
    """Computes positions, and then their cache slots from a block table passed by its address."""
    device = current_device()
    requests, starts = to_device(torch.tensor([1, 0])), to_device(ints(0, 1, 4))
    positions, lengths, slots = (
        to_device(torch.zeros(4).long()),
        to_device(ints(9, 9, 9)),
        to_device(torch.zeros(5).long()),
    )
    shared = {"idx_mapping": requests, "cu_q_lens": starts, "positions": positions, "requests": 2}
    lanes, table = device.manifest.subgroup_size, to_device(ints([3, 1], [2, 5]))
    device.kernels["positions"].launch(
        2, lanes, seq_lens=lengths, computed=to_device(ints(15, 7)), capacity=3, **shared
    )
    device.kernels["slot_mappings"].launch(
        3,
        lanes,
        slots=slots,
        tables=to_device(torch.tensor([table.data_ptr()], dtype=torch.uint64)),
        strides=to_device(torch.tensor([2])),
        page_sizes=to_device(ints(16)),
        enabled=to_device(torch.tensor([True])),
        slots_stride=5,
        capacity=5,
        padding=-1,
        **shared,
    )
    actual = [*positions.tolist(), *lengths.tolist(), *slots.tolist()]
    same = torch.tensor(actual) == torch.tensor([7, 15, 16, 17, 8, 18, 0, 39, 63, 16, 17, -1])
    yield same, torch.ones(len(same))


def host_copies() -> Pairs:
    """Sends two ranges to pinned memory and back, one of them unaligned, and exchanges them."""
    values, cut = torch.randint(256, (1 << 17,), dtype=torch.uint8), 70_000
    source, target = to_device(values), to_device(torch.zeros_like(values))
    host, rest = pinned_memory.empty(len(values) + 1), len(values) - cut
    at, out = host.data_ptr(), source.data_ptr()
    for ranges in (
        [[at, out, cut], [at + cut + 1, out + cut, rest]],
        [[target.data_ptr() + rest, at, cut], [target.data_ptr(), at + cut + 1, rest]],
    ):
        copy_ranges(torch.tensor(ranges, dtype=torch.uint64))
    yield target, values.roll(rest)
