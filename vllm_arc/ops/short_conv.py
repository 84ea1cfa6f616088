"""LFM2's gated short convolution, on paged states."""

from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.device.manifest import catalog_facts
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.launch_geometry import ceil_div
from vllm_arc.ops.state_pages import StateBatch, page_arguments
from vllm_arc.ops.tensors import packed_rows

_CHUNK = catalog_facts().gdn_chunk_size
TAPS = range(2, _CHUNK + 2)
CHANNEL_MULTIPLE = 8  # a thread's channels
_THREADS = 64


def short_conv(
    out: Tensor,  # [tokens, channels]
    projected: Tensor,  # [tokens, B + C + x], each of `channels`
    weights: Tensor,  # [taps, channels]
    bias: Tensor,  # [channels]
    states: Tensor,  # [pages, taps - 1, channels]: the last values of B * x, oldest first
    batch: StateBatch,
) -> None:
    """Fills `out` with C * conv(B * x), and moves each sequence's state past its tokens."""
    (taps, channels), tokens, rows = weights.shape, len(out), len(batch.kv_lens)
    if not (
        taps in TAPS
        and channels % CHANNEL_MULTIPLE == 0
        and (out.shape, projected.shape) == ((tokens, channels), (tokens, 3 * channels))
        and (bias.shape, states.shape[1:]) == ((channels,), (taps - 1, channels))
        and all(t.is_contiguous() and t.data_ptr() % 16 == 0 for t in (out, weights, bias))
        and states[0].is_contiguous()
        and (states.data_ptr() | states.stride(0) * states.element_size()) % 16 == 0
    ):
        raise ValueError(
            f"Inputs {list(projected.shape)}, weights {list(weights.shape)} and states "
            f"{list(states.shape)} are not those of one short convolution, in aligned rows."
        )
    if not (
        batch.short_tokens == 1
        and len(batch.cu_q_lens) == rows + 1 <= len(batch.page_table) + 1
        and batch.page_table.stride(1) == batch.kv_lens.stride(0) == batch.cu_q_lens.stride(0) == 1
    ):
        raise ValueError("kv_lens, cu_q_lens and page_table are not one batch without drafts.")
    parts = ceil_div(channels, CHANNEL_MULTIPLE * _THREADS)
    current_device().kernels[instance_name("short_conv", out.dtype)].launch(
        (tokens // _CHUNK + rows) * parts if rows else 0,
        _THREADS,
        out=out,
        projected=packed_rows(projected),
        weights=weights,
        bias=bias,
        states=states,
        state_stride=states.stride(0),
        cu_q_lens=batch.cu_q_lens,
        rows=rows,
        channels=channels,
        taps=taps,
        groups_per_chunk=parts,
        **page_arguments(batch),
    )
