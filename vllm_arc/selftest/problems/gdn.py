"""The self-test problem for a gated delta net layer."""

from dataclasses import replace

import torch

from vllm_arc.ops import reference
from vllm_arc.ops.gated_delta import GatedDeltaParams, StateBatch, gated_delta
from vllm_arc.selftest.problems.operands import Pairs, ints, randn, to_device


def delta_rule(dtype: torch.dtype, chunked: bool, short_tokens: int = 1) -> Pairs:
    """Runs one sequence that continues from a state, and one that starts on a page of NaN.

    With several `short_tokens`, the first redoes two entries of a journal, and keeps a new one.
    """
    q_lens = (37, 18) if chunked else (short_tokens, 1)
    rule = GatedDeltaParams(
        1,
        128,
        randn(dtype, 4, 512) / 2,
        torch.tensor([0.02, 1]),
        torch.randn(2),
        randn(dtype, 128),
        1e-6,
    )
    table = torch.arange(1, 7).int().view(2, 3)
    batch = StateBatch(
        ints(q_lens[0] + 5, q_lens[1]),
        ints(0, q_lens[0], sum(q_lens)),
        table,
        0,
        short_tokens,
        has_short=not chunked,
        has_long=chunked,
    )
    if short_tokens > 1:
        batch = replace(batch, sources=ints(1, 0), journals=ints(2, 1, 0, 0).view(2, 2))
    conv_states, states = randn(dtype, 7, 2 + short_tokens, 512), torch.randn(7, 2, 128, 128) / 16
    conv_states[4] = states[4] = torch.nan
    conv_states[4, 3:] = 0
    operands = randn(dtype, sum(q_lens), 768), randn(dtype, sum(q_lens), 4), conv_states, states
    out, *moved = map(
        to_device, (torch.zeros(sum(q_lens), 256, dtype=dtype), *operands, batch, rule)
    )
    gated_delta(out, *moved)
    yield out, reference.gated_delta(*operands, batch, rule)
    yield moved[2], conv_states
    yield moved[3].flatten(2), states.flatten(2)
