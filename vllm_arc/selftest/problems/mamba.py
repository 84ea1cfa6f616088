"""The self-test problem for a Mamba-2 layer."""

from dataclasses import replace

import torch

from vllm_arc.ops import reference
from vllm_arc.ops.mamba import GatedNorm, MambaParams, mamba2
from vllm_arc.ops.state_pages import StateBatch
from vllm_arc.selftest.problems.operands import Pairs, ints, randn, to_device


def mamba_layer(
    dtype: torch.dtype, state_size: int, short_tokens: int = 1, chunked: bool = False
) -> Pairs:
    """Runs one sequence that continues from a state, and one that starts on a page of NaN.

    With several `short_tokens`, the first redoes two entries of a journal, and keeps a new one.
    """
    q_lens, channels = (37, 18) if chunked else (short_tokens, 1), 128 + 2 * state_size
    convolution = randn(dtype, 4, channels) / 2, randn(dtype, channels) / 2
    params = MambaParams(
        1, 64, state_size, *convolution, torch.tensor([0.02, 1]), *torch.randn(2, 2)
    )
    norm, tokens = GatedNorm(randn(dtype, 128), 1e-5), sum(q_lens)
    batch = StateBatch(
        ints(q_lens[0] + 5, q_lens[1]),
        ints(0, q_lens[0], tokens),
        torch.arange(1, 7).int().view(2, 3),
        0,
        short_tokens,
        has_short=not chunked,
        has_long=chunked,
    )
    if short_tokens > 1:
        batch = replace(batch, sources=ints(1, 0), journals=ints(2, 1, 0, 0).view(2, 2))
    conv_states = randn(dtype, 7, 2 + short_tokens, channels)
    states = torch.randn(7, 2, 64, state_size) / 16
    conv_states[4] = states[4] = torch.nan
    conv_states[4, 3:] = 0
    operands = randn(dtype, tokens, 130 + channels), conv_states, states, batch, params, norm
    out, *moved = map(to_device, (torch.zeros(tokens, 128, dtype=dtype), *operands))
    mamba2(out, *moved)
    yield out, reference.mamba2(*operands)
    yield moved[1], conv_states
    yield moved[2].flatten(2), states.flatten(2)
