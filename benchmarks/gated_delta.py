"""Benchmark cases for Qwen3.5-4B: its gated delta rule, and the attention that verifies drafts."""

from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from benchmarks.cases import Case, randn
from benchmarks.timing import Call, copies_for, full_size
from vllm_arc.device import current_device
from vllm_arc.ops.attention import RaggedBatch, Scoring, ragged_paged_attention
from vllm_arc.ops.gated_delta import GatedDeltaParams, StateBatch, gated_delta

KEY_HEADS, VALUE_HEADS, SIZE = 16, 32, 128
STATE_BYTES = VALUE_HEADS * SIZE * SIZE * 4
Prepare = Callable[[Tensor, Tensor, Tensor, Tensor, StateBatch, GatedDeltaParams], Call]


def _ints(values: object) -> Tensor:
    return torch.as_tensor(values, dtype=torch.int32, device=current_device().torch_device)


def _ours(
    projected: Tensor,
    gates: Tensor,
    conv_states: Tensor,
    states: Tensor,
    batch: StateBatch,
    params: GatedDeltaParams,
) -> Call:
    out = projected.new_empty((len(projected), params.width))

    def call() -> Tensor:
        gated_delta(out, projected, gates, conv_states, states, batch, params)
        return out

    return call


def _triton(
    projected: Tensor,
    gates: Tensor,
    conv_states: Tensor,
    states: Tensor,
    batch: StateBatch,
    params: GatedDeltaParams,
) -> Call:
    """Prepares the Triton kernels that vLLM's layer launches for the same work."""
    from vllm.model_executor.layers.mamba.ops import causal_conv1d as conv
    from vllm.third_party.flash_linear_attention import ops
    from vllm.third_party.flash_linear_attention.ops import index, layernorm_guard
    from vllm.v1.attention.backends.utils import compute_causal_conv1d_metadata

    mixed, z = projected.split([params.channels, params.width], 1)
    b, a = (half.contiguous() for half in gates.chunk(2, 1))
    conv_weight, conv_states, pages = (
        params.conv_weight.T.contiguous(),
        conv_states.mT,
        batch.page_table[:, 0],
    )
    decay = {"a": a, "b": b, "A_log": params.decay_rates.log(), "dt_bias": params.dt_bias}
    out = projected.new_empty((len(projected), 1, VALUE_HEADS, SIZE))

    def normed(x: Tensor) -> Tensor:
        rows = x.reshape(-1, SIZE), params.norm_weight, None, z.reshape(-1, SIZE), params.epsilon
        return layernorm_guard.rmsnorm_fn(*rows).view(len(z), -1)

    def decode() -> Tensor:
        convolved = conv.causal_conv1d_update(mixed, conv_states, conv_weight, None, "silu", pages)
        ops.fused_recurrent_gated_delta_rule_packed_decode(
            mixed_qkv=convolved,
            scale=SIZE**-0.5,
            initial_state=states,
            out=out,
            ssm_state_indices=pages,
            use_qk_l2norm_in_kernel=True,
            **decay,
        )
        return normed(out)

    if not batch.has_long:
        return decode
    starts = batch.cu_q_lens
    parts = compute_causal_conv1d_metadata(starts.cpu(), device=starts.device)
    plan = SimpleNamespace(nums_dict=parts[0], batch_ptr=parts[1], token_chunk_offset_ptr=parts[2])
    chunks = {
        "chunk_indices": index.prepare_chunk_indices(starts, 64),
        "chunk_offsets": index.prepare_chunk_offsets(starts, 64),
    }
    fresh, empty = torch.zeros_like(pages, dtype=torch.bool), torch.zeros_like(states[:1])

    def prefill() -> Tensor:
        convolved = conv.causal_conv1d_fn(
            mixed.T,
            conv_weight,
            None,
            conv_states=conv_states,
            query_start_loc=starts,
            cache_indices=pages,
            has_initial_state=fresh,
            activation="silu",
            metadata=plan,
        )
        inputs = ops.fused_post_conv_prep(
            conv_output=convolved.T,
            num_k_heads=KEY_HEADS,
            head_k_dim=SIZE,
            head_v_dim=SIZE,
            apply_l2norm=True,
            **decay,
        )
        result, _ = ops.chunk_gated_delta_rule(
            *(x[None] for x in inputs),
            initial_state=empty,
            output_final_state=True,
            cu_seqlens=starts,
            **chunks,
        )
        return normed(result)

    return prefill


def state_batch(sequences: int, tokens: int, drafts: bool) -> StateBatch:
    """Returns a decode or a prefill, or a step that verifies drafts after one of which half the
    drafts were accepted."""
    if not drafts:
        return StateBatch(
            _ints([tokens + (tokens == 1)] * sequences),
            _ints(range(0, (sequences + 1) * tokens, tokens)),
            _ints(range(1, sequences + 1))[:, None],
            has_short=tokens == 1,
            has_long=tokens > 1,
        )
    return StateBatch(
        _ints([100] * sequences),
        _ints(range(0, (sequences + 1) * tokens, tokens)),
        _ints(range(1, 3 * sequences + 1)).view(sequences, 3),
        short_tokens=tokens,
        sources=_ints([1] * sequences),
        journals=_ints([[tokens // 2, 1]] * sequences),
        has_long=False,
    )


def rule_calls(
    prepare: Prepare = _ours, *, sequences: int, tokens: int, drafts: bool = False
) -> list[Call]:
    """Returns calls of the gated delta rule on `sequences` sequences of `tokens` tokens each."""
    torch.manual_seed(0)
    conv_weight = randn(4, (2 * KEY_HEADS + VALUE_HEADS) * SIZE, scale=0.5)
    rates, bias = randn(2, VALUE_HEADS).float()
    params = GatedDeltaParams(
        KEY_HEADS, SIZE, conv_weight, rates.exp() / 8, bias, randn(SIZE), 1e-6
    )
    batch = state_batch(sequences, tokens, drafts)
    rows, pages = sequences * tokens, batch.page_table.numel() + 1
    return [
        prepare(
            randn(rows, params.channels + params.width),
            randn(rows, 2 * VALUE_HEADS),
            randn(pages, 2 + batch.short_tokens, params.channels),
            randn(pages, VALUE_HEADS, SIZE, SIZE, scale=0.1).float(),
            batch,
            params,
        )
        for _ in range(copies_for(sequences * STATE_BYTES) if batch.has_short else 1)
    ]


def _verification(tokens: int, keys: int) -> list[Call]:
    """Returns calls of attention from `tokens` queries of one sequence to its `keys` keys."""
    torch.manual_seed(0)
    table = _ints(torch.randperm(keys // 16))[None]
    batch = RaggedBatch(_ints([keys]), _ints([0, tokens]), table, 1, tokens)
    queries, scoring = randn(tokens, 16, 256), Scoring(1 / 16)
    out = torch.empty_like(queries)

    def call(cache: Tensor) -> Tensor:
        ragged_paged_attention(out, queries, cache, batch, scoring)
        return out

    return [partial(call, randn(keys // 16, 4, 16, 512)) for _ in range(copies_for(keys * 4096))]


def cases() -> Iterator[Case]:
    on_gpu = current_device().is_gpu
    k = 1024 if full_size() else 16
    for sequences, tokens in ((1, 1), (32, 1), (1, 4 * k), (1, 16 * k), (1, 40 * k)):
        calls = partial(rule_calls, sequences=sequences, tokens=tokens)
        peers = {"vLLM Triton": partial(calls, _triton)} if on_gpu else {}
        if tokens == 1:
            yield Case(
                f"delta step {sequences}",
                "GB/s",
                2 * sequences * STATE_BYTES,
                partial(calls, _ours),
                peers,
            )
        else:  # The scan does three GEMMs with the state.
            work = 6 * tokens * VALUE_HEADS * SIZE * SIZE
            yield Case(f"delta prefill {tokens}", "TFLOP/s", work, partial(calls, _ours), peers)
    for sequences, tokens in ((1, 4), (8, 4), (1, 16)):
        calls = partial(rule_calls, sequences=sequences, tokens=tokens, drafts=True)
        yield Case(f"delta verify {sequences}x{tokens}", "GB/s", 2 * sequences * STATE_BYTES, calls)
    for tokens in (1, 4):
        yield Case(
            f"verify {tokens} at {32 * k}",
            "GB/s",
            32 * k * 4096,
            partial(_verification, tokens, 32 * k),
        )
