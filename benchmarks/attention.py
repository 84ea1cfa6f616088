"""Paged attention with Llama-3.1-8B's heads, on shuffled pages of 16 tokens."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from benchmarks.cases import DTYPE, Case, randn
from benchmarks.timing import Call, copies_for, full_size
from vllm_arc.device import current_device
from vllm_arc.ops.attention import RaggedBatch, Scoring, ragged_paged_attention

HEADS, KV_HEADS, HEAD_SIZE, PAGE = 32, 8, 128, 16
SCALE = HEAD_SIZE**-0.5
Lengths = Sequence[tuple[int, int]]  # (q_len, kv_len), decodes first
Shape = tuple[int, int, int]  # heads, KV heads and head size
Prepare = Callable[[torch.Tensor, torch.Tensor, RaggedBatch, Lengths], Call]


def _ours(queries: torch.Tensor, cache: torch.Tensor, batch: RaggedBatch, _: Lengths) -> Call:
    out, scoring = torch.empty_like(queries), Scoring(queries.shape[-1] ** -0.5)

    def call() -> torch.Tensor:
        ragged_paged_attention(out, queries, cache, batch, scoring)
        return out

    return call


def _flash_style(
    attend: Callable[..., object],
    queries: torch.Tensor,
    cache: torch.Tensor,
    batch: RaggedBatch,
    lengths: Lengths,
    **options: Any,
) -> Call:
    """Prepares a call of `attend`, which has the signature of flash_attn_varlen_func."""
    out = torch.empty_like(queries)
    keys, values = cache.transpose(1, 2).chunk(2, dim=-1)
    longest_q, longest_kv = map(max, zip(*lengths, strict=True))

    def call() -> torch.Tensor:
        attend(
            q=queries,
            k=keys,
            v=values,
            out=out,
            cu_seqlens_q=batch.cu_q_lens,
            max_seqlen_q=longest_q,
            seqused_k=batch.kv_lens,
            max_seqlen_k=longest_kv,
            block_table=batch.page_table,
            softmax_scale=queries.shape[-1] ** -0.5,
            causal=True,
            window_size=(-1, -1),
            **options,
        )
        return out

    return call


def _triton(queries: torch.Tensor, *problem: Any) -> Call:
    """Prepares vLLM's Triton kernel, with the settings that the TRITON_ATTN backend gives it."""
    from vllm.v1.attention.backends import triton_attn as backend

    (_, heads, head_size), kv_heads = queries.shape, problem[0].shape[1]
    threshold = backend.MIN_LAUNCH_GRID_SIZE_2D // kv_heads
    shape = (threshold, heads, backend.NUM_PAR_SOFTMAX_SEGMENTS)
    return _flash_style(
        backend.unified_attention,
        queries,
        *problem,
        softcap=0,
        q_descale=None,
        k_descale=None,
        v_descale=None,
        seq_threshold_3D=threshold,
        num_par_softmax_segments=shape[-1],
        softmax_segm_output=queries.new_empty((*shape, head_size), dtype=torch.float32),
        softmax_segm_max=queries.new_empty(shape, dtype=torch.float32),
        softmax_segm_expsum=queries.new_empty(shape, dtype=torch.float32),
    )


def _xpu_kernels(*problem: Any) -> Call:
    from vllm_xpu_kernels.flash_attn_interface import flash_attn_varlen_func

    return _flash_style(flash_attn_varlen_func, *problem)


def _sdpa(queries: torch.Tensor, cache: torch.Tensor, batch: RaggedBatch, lengths: Lengths) -> Call:
    """Prepares torch's SDPA on a contiguous copy of the cache. All sequences must be alike."""
    q_len, kv_len = lengths[0]
    paged = cache[batch.page_table.long()].transpose(1, 2).flatten(2, 3)[:, :, :kv_len]
    keys, values = (half.contiguous() for half in paged.chunk(2, dim=-1))
    q = queries.unflatten(0, (-1, q_len)).transpose(1, 2)
    attend = partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)
    return lambda: attend(q, keys, values, is_causal=q_len > 1).transpose(1, 2).flatten(0, 1)


def _calls(prepare: Prepare, lengths: Lengths, shape: Shape, copies: int) -> list[Call]:
    torch.manual_seed(0)
    ints = partial(torch.tensor, dtype=torch.int32, device=current_device().torch_device)
    counts = [-(-kv_len // PAGE) for _, kv_len in lengths]
    pages = torch.randperm(sum(counts)).split(counts)
    table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True)
    starts = [0, *accumulate(q_len for q_len, _ in lengths)]
    batch = RaggedBatch(
        ints([kv_len for _, kv_len in lengths]),
        ints(starts),
        ints(table.tolist()),
        decodes=sum(q_len == 1 for q_len, _ in lengths),
    )
    heads, kv_heads, head_size = shape
    queries, cache = (
        randn(starts[-1], heads, head_size),
        (sum(counts), kv_heads, PAGE, 2 * head_size),
    )
    return [prepare(queries, randn(*cache), batch, lengths) for _ in range(copies)]


def attention_case(
    name: str, lengths: Lengths, shape: Shape = (HEADS, KV_HEADS, HEAD_SIZE)
) -> Case:
    """Returns a case that is rated in GB/s if it only decodes, and otherwise in TFLOP/s."""
    device, (heads, kv_heads, head_size) = current_device(), shape
    size = sum(kv_len for _, kv_len in lengths) * kv_heads * 2 * head_size * DTYPE.itemsize
    decode = all(q_len == 1 for q_len, _ in lengths)
    visible = sum(q * (kv - q) + q * (q + 1) // 2 for q, kv in lengths)
    peers: dict[str, Prepare] = {"vLLM Triton": _triton} if device.is_gpu else {}
    if device.torch_type == "xpu":
        peers["vllm-xpu-kernels"] = _xpu_kernels
    if len(set(lengths)) == 1:
        peers["SDPA, unpaged"] = _sdpa
    calls = partial(_calls, lengths=lengths, shape=shape, copies=copies_for(size) if decode else 1)
    return Case(
        name,
        "GB/s" if decode else "TFLOP/s",
        size if decode else 4 * visible * heads * head_size,
        partial(calls, _ours),
        {peer: partial(calls, prepare) for peer, prepare in peers.items()},
    )


def cases() -> Iterator[Case]:
    # The CPU device gets a sixteenth of each length.
    k = 1024 if full_size() else 64
    for sequences, keys in ((1, 32 * k), (32, 2 * k)):
        yield attention_case(f"decode {sequences}x{keys}", [(1, keys)] * sequences)
    for tokens in (4 * k, 16 * k, 40 * k)[: 3 if k > 64 else 1]:
        yield attention_case(f"prefill {tokens}", [(tokens, tokens)])
    mixed = [*[(1, 2 * k)] * 24, (k // 4, k // 4), (k // 2, 4 * k), (k, k), (k, 3 * k)]
    yield attention_case("mixed batch", mixed)
