"""Benchmark cases for a Mamba-2 layer between its projections."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.cases import Case, randn
from benchmarks.gated_delta import state_batch
from benchmarks.timing import Call, copies_for, full_size
from vllm_arc.device import current_device
from vllm_arc.ops.mamba import GatedNorm, MambaParams, mamba2
from vllm_arc.ops.state_pages import StateBatch

HEAD_SIZE, STATE_SIZE = 64, 128


class Model(NamedTuple):
    heads: int
    groups: int
    chunk_size: int  # of vLLM's kernels, from the model's config


NEMOTRON, GRANITE = Model(64, 8, 128), Model(48, 1, 256)  # 3.5 Lightning, and 4.0 H Tiny
Prepare = Callable[[Tensor, Tensor, Tensor, StateBatch, MambaParams, GatedNorm], Call]


def _ours(
    projected: Tensor,
    conv_states: Tensor,
    states: Tensor,
    batch: StateBatch,
    params: MambaParams,
    norm: GatedNorm,
) -> Call:
    out = projected.new_empty((len(projected), params.width))

    def call() -> Tensor:
        mamba2(out, projected, conv_states, states, batch, params, norm)
        return out

    return call


@cache
def _set_triton_up_for_hopper() -> None:
    """Gives vLLM's kernels what its CUDA platform would: the convolution overlaps the launch before
    it, and the scan leaves out the tilings that Triton miscompiles for this GPU."""
    from vllm.model_executor.layers.mamba.ops import causal_conv1d, ssd_chunk_scan

    causal_conv1d.current_platform = ssd_chunk_scan.current_platform = SimpleNamespace(
        is_cuda=lambda: True,
        is_device_capability=lambda wanted: wanted == 90,
        is_arch_support_pdl=lambda: True,
    )
    scan = ssd_chunk_scan._chunk_scan_fwd_kernel
    scan.configs = ssd_chunk_scan._drop_racy_wgmma_configs(scan.configs)


def _triton(
    chunk_size: int,
    projected: Tensor,
    conv_states: Tensor,
    states: Tensor,
    batch: StateBatch,
    params: MambaParams,
    norm: GatedNorm,
) -> Call:
    """Prepares the Triton kernels that vLLM's layer launches for the same work. Its norm of several
    groups is left to torch.compile, for which vLLM's one Triton kernel stands here."""
    from vllm.model_executor.layers.mamba.ops import causal_conv1d as conv
    from vllm.model_executor.layers.mamba.ops import layernorm_gated, mamba_ssm, ssd_combined
    from vllm.v1.attention.backends.mamba2_attn import compute_varlen_chunk_metadata
    from vllm.v1.attention.backends.utils import compute_causal_conv1d_metadata

    if projected.is_cuda and torch.cuda.get_device_capability() == (9, 0):
        _set_triton_up_for_hopper()
    z, mixed, dt = projected.split([params.width, params.channels, params.heads], 1)
    weight, conv_states = params.conv_weight.T.contiguous(), conv_states.mT
    pages, rates = batch.page_table[:, 0].contiguous(), -params.decay_rates
    out = projected.new_empty((len(projected), params.heads, HEAD_SIZE))

    def split(convolved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, b, c = convolved.split([params.width, *[params.groups * STATE_SIZE] * 2], 1)
        return x.view(out.shape), b.unflatten(1, (-1, STATE_SIZE)), c.unflatten(1, (-1, STATE_SIZE))

    def normed() -> Tensor:
        size = params.width // params.groups
        return layernorm_gated.rms_norm_gated(
            out.flatten(1), norm.weight, None, z, norm.epsilon, size, norm_before_gate=False
        )

    def decode() -> Tensor:
        x, b, c = split(
            conv.causal_conv1d_update(mixed, conv_states, weight, params.conv_bias, "silu", pages)
        )
        mamba_ssm.selective_state_update(
            states,
            x,
            dt[..., None].expand(x.shape),
            rates[:, None, None].expand(states.shape[1:]),
            b,
            c,
            params.skips[:, None].expand(x.shape[1:]),
            params.dt_bias[:, None].expand(x.shape[1:]),
            dt_softplus=True,
            state_batch_indices=pages,
            out=out,
        )
        return normed()

    if not batch.has_long:
        return decode
    starts, fresh = batch.cu_q_lens, torch.zeros_like(pages, dtype=torch.bool)
    parts = compute_causal_conv1d_metadata(starts.cpu(), device=starts.device)
    plan = SimpleNamespace(nums_dict=parts[0], batch_ptr=parts[1], token_chunk_offset_ptr=parts[2])
    chunks = compute_varlen_chunk_metadata(starts, chunk_size)

    def prefill() -> Tensor:
        convolved = conv.causal_conv1d_fn(
            mixed.T, weight, params.conv_bias, conv_states, starts, pages, fresh, metadata=plan
        )
        x, b, c = split(convolved.T)
        ssd_combined.mamba_chunk_scan_combined_varlen(
            *(x, dt, rates, b, c, chunk_size, starts, *chunks, out),
            D=params.skips,
            dt_bias=params.dt_bias,
            dt_softplus=True,
            state_dtype=states.dtype,
            final_states_out=states,
            final_state_indices=pages,
        )
        return normed()

    return prefill


def _state_bytes(model: Model, stored: torch.dtype) -> int:
    return model.heads * HEAD_SIZE * STATE_SIZE * stored.itemsize


def layer_calls(
    prepare: Prepare = _ours,
    *,
    sequences: int,
    tokens: int,
    model: Model = NEMOTRON,
    stored: torch.dtype = torch.float32,
    drafts: bool = False,
) -> list[Call]:
    """Returns calls of the layer on `sequences` sequences of `tokens` tokens each."""
    torch.manual_seed(0)
    width = model.heads * HEAD_SIZE
    channels = width + 2 * model.groups * STATE_SIZE
    rates, bias, skips = randn(3, model.heads).float()
    convolution = randn(4, channels, scale=0.5), randn(channels, scale=0.5)
    params = MambaParams(
        model.groups, HEAD_SIZE, STATE_SIZE, *convolution, rates.exp(), bias - 3, skips
    )
    norm, batch = GatedNorm(randn(width), 1e-5), state_batch(sequences, tokens, drafts)
    pages, size = batch.page_table.numel() + 1, sequences * _state_bytes(model, stored)
    return [
        prepare(
            randn(sequences * tokens, width + channels + model.heads),
            randn(pages, 2 + batch.short_tokens, channels),
            randn(pages, model.heads, HEAD_SIZE, STATE_SIZE, scale=0.1).to(stored),
            batch,
            params,
            norm,
        )
        for _ in range(copies_for(size) if batch.has_short else 1)
    ]


def _case(sequences: int, tokens: int, model: Model, stored: torch.dtype = torch.float32) -> Case:
    calls = partial(layer_calls, sequences=sequences, tokens=tokens, model=model, stored=stored)
    triton = partial(calls, partial(_triton, model.chunk_size))
    peers = {"vLLM Triton": triton} if current_device().is_gpu else {}
    notes = ", one group" * (model is GRANITE) + ", fp16 states" * (stored == torch.float16)
    if tokens == 1:
        work = 2 * sequences * _state_bytes(model, stored)
        return Case(f"mamba step {sequences}{notes}", "GB/s", work, calls, peers)
    work = 4 * sequences * tokens * model.heads * HEAD_SIZE * STATE_SIZE  # two GEMMs with the state
    name = f"{sequences}x{tokens}" if sequences > 1 else tokens
    return Case(f"mamba prefill {name}{notes}", "TFLOP/s", work, calls, peers)


def cases() -> Iterator[Case]:
    k = 1024 if full_size() else 64
    for sequences, tokens in (
        (1, 1),
        (8, 1),
        (32, 1),
        (1, k // 2),
        (1, 4 * k),
        (1, 16 * k),
        (8, k),
    ):
        yield _case(sequences, tokens, NEMOTRON)
    yield _case(32, 1, NEMOTRON, torch.float16)
    for sequences, tokens in ((1, 1), (32, 1), (1, 4 * k)):
        yield _case(sequences, tokens, GRANITE)
    for sequences in (1, 8):
        calls = partial(layer_calls, sequences=sequences, tokens=4, drafts=True)
        work = 2 * sequences * _state_bytes(NEMOTRON, torch.float32)
        yield Case(f"mamba verify {sequences}x4", "GB/s", work, calls)
