"""Self-test problems for RMSNorm, the activations, and RoPE with the KV cache write."""

import torch

from vllm_arc.ops import activation, attention, dflash, norm, reference, rotary
from vllm_arc.ops.qk_norm_rope import QKNorm, RopeTables, qk_norm_rope_kv_write
from vllm_arc.ops.short_conv import short_conv
from vllm_arc.ops.state_pages import StateBatch
from vllm_arc.selftest.problems.operands import Pairs, compare, ints, randn, to_device


def norms(dtype: torch.dtype, width: int) -> Pairs:
    x, residual, weight = randn(dtype, 3, width), randn(dtype, 3, width), randn(dtype, width)
    yield from compare(norm.rms_norm, reference.rms_norm, x, weight, 1e-5)
    yield from compare(norm.add_rms_norm, reference.add_rms_norm, x, residual, weight, 1e-5, 1.0)


def norm_to_int8(dtype: torch.dtype) -> Pairs:
    x = randn(dtype, 3, 1024)
    codes, scales = norm.rms_norm_to_int8(to_device(x), None, None, 1e-5, 0.0, None)
    yield codes.cpu() * scales.cpu()[:, None], reference.rms_norm(x, None, 1e-5)


def activations(dtype: torch.dtype, width: int) -> Pairs:
    for name in activation.ACTIVATIONS:
        yield from compare(
            activation.gated_activation,
            reference.gated_activation,
            randn(dtype, 3, 2 * width),
            name,
        )


def relu_squared(dtype: torch.dtype) -> Pairs:
    yield from compare(activation.relu_squared, reference.relu_squared, randn(dtype, 3, 1163))


def short_convolution(dtype: torch.dtype) -> Pairs:
    """Runs a token that continues from a state, and a prompt that starts on a page of NaN."""
    batch = StateBatch(ints(6, 37), ints(0, 1, 38), ints(1, 2).view(2, 1))
    states = randn(dtype, 3, 2, 520)
    states[2] = torch.nan
    operands = randn(dtype, 38, 3 * 520), randn(dtype, 3, 520), randn(dtype, 520), states
    out, *moved = map(to_device, (torch.zeros(38, 520, dtype=dtype), *operands, batch))
    short_conv(out, *moved)
    yield out, reference.short_conv(*operands, batch)
    yield moved[3], states


def dflash_layers(dtype: torch.dtype) -> Pairs:
    x, weights, terms = randn(dtype, 10, 288), randn(dtype, 3, 288), randn(dtype, 10, 3, 18)
    yield from compare(dflash.block_convolution, reference.block_convolution, x, weights, terms, 5)
    candidates, hidden = torch.randint(50, (2, 3, 5)), randn(dtype, 2, 3, 40)
    operands = *randn(dtype, 2, 50, 40), candidates, torch.randn(2, 3, 5), hidden, ints(7, 9)
    yield from compare(dflash.score_edges, reference.score_edges, *operands)


def rope(dtype: torch.dtype) -> Pairs:
    q, k, v = randn(dtype, 5, 6, 128), randn(dtype, 5, 2, 128), randn(dtype, 5, 2, 128)
    tables, positions = RopeTables(*randn(dtype, 2, 9, 64)), torch.randint(9, (5,))
    yield from compare(rotary.rotary, reference.rotary, q, k, tables.cos, tables.sin, positions)

    qk_norm = QKNorm(randn(dtype, 128), randn(dtype, 128), 1e-5)
    slots, expected = torch.tensor([31, 0, -1, 16, 7]), torch.ones(2, 2, 16, 256)
    queries, keys = reference.qk_norm_rope_kv_write(q, k, tables, positions, qk_norm)
    cache, flat = to_device(expected.to(dtype)), (x.flatten(1) for x in (q, k, v))
    yield (
        qk_norm_rope_kv_write(cache, *map(to_device, (*flat, slots, tables, positions, qk_norm))),
        queries,
    )
    reference.write_cache(expected, keys, v.float(), slots)
    yield cache, expected
    attention.write_cache(cache, to_device(k), to_device(v), to_device(slots))
    reference.write_cache(expected, k.float(), v.float(), slots)
    yield cache, expected
