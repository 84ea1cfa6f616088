"""The self-test problem for a gated delta net layer."""

import torch

from vllm_arc.ops import reference
from vllm_arc.ops.gated_delta import GatedDeltaParams, StateBatch, gated_delta
from vllm_arc.selftest.problems.operands import Pairs, ints, randn, to_device


def delta_rule(dtype: torch.dtype, chunked: bool, short_tokens: int = 3) -> Pairs:
    """Runs one sequence that continues from a state, and one that starts on a page of NaN."""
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
    table = torch.arange(1, pages := 1 + 2 * short_tokens).int().view(2, -1)
    batch = StateBatch(
        ints(q_lens[0] + 5, q_lens[1]),
        ints(0, q_lens[0], sum(q_lens)),
        table,
        0,
        short_tokens,
        has_short=not chunked,
        has_long=chunked,
    )
    conv_states, states = randn(dtype, pages, 3, 512), torch.randn(pages, 2, 128, 128) / 16
    conv_states[table[1, 0]] = states[table[1, 0]] = torch.nan
    operands = randn(dtype, sum(q_lens), 768), randn(dtype, sum(q_lens), 4), conv_states, states
    out, *moved = map(
        to_device, (torch.zeros(sum(q_lens), 256, dtype=dtype), *operands, batch, rule)
    )
    gated_delta(out, *moved)
    yield out, reference.gated_delta(*operands, batch, rule)
    yield moved[2], conv_states
    yield moved[3].flatten(2), states.flatten(2)
