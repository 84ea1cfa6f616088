"""The layers that DFlash2 adds to DFlash (csrc/fused/dflash.hpp)."""

import torch
from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.launch_geometry import ceil_div
from vllm_arc.ops.row_launch import launch_groups

_THREADS = 256


def block_convolution(
    x: Tensor,  # [rows, channels]
    weights: Tensor,  # [taps, channels]
    terms: Tensor,  # [rows, taps, groups]
    block: int,
) -> Tensor:
    """Returns a causal convolution [rows, channels] that starts anew every `block` rows.

    Tap t weighs the row that is t earlier, by `weights` plus the row's term for each group.
    """
    (rows, channels), (_, taps, groups) = x.shape, terms.shape
    if weights.shape != (taps, channels) or terms.shape[0] != rows or channels % groups:
        raise ValueError(
            f"Weights of {list(weights.shape)} and terms of {list(terms.shape)} do not fit an "
            f"input of {list(x.shape)}."
        )
    terms = terms if terms[:1].is_contiguous() else terms.contiguous()
    out, groups_per_row = x.new_empty(x.shape), ceil_div(channels, _THREADS)
    current_device().kernels[instance_name("block_convolution", x.dtype)].launch(
        rows * groups_per_row,
        _THREADS,
        out=out,
        x=x.contiguous(),
        weights=weights.contiguous(),
        terms=terms,
        terms_stride=terms.stride(0),
        channels=channels,
        group_size=channels // groups,
        groups=groups,
        taps=taps,
        block=block,
        groups_per_row=groups_per_row,
    )
    return out


def score_edges(
    before: Tensor,  # [vocabulary, rank]: each token's code as the earlier of two
    after: Tensor,  # [vocabulary, rank]: and as the later
    candidates: Tensor,  # int64 [rows, drafts, width]
    logits: Tensor,  # float32, like the candidates
    hidden: Tensor,  # [rows, drafts, rank]
    anchors: Tensor,  # int32 [rows]: the token before the first draft
) -> Tensor:
    """Returns float32 [rows, drafts, width, width]: for each candidate of the previous draft, the
    scores of this draft's candidates."""
    (rows, drafts, width), (vocabulary, rank) = candidates.shape, before.shape
    expected = before.shape, candidates.shape, (rows, drafts, rank), (rows,)
    if (given := (after.shape, logits.shape, hidden.shape, anchors.shape)) != expected:
        raise ValueError(f"Expected codes, logits, states and anchors of {expected}, not {given}.")
    scores = logits.new_empty((rows, drafts, width, width), dtype=torch.float32)
    launch_groups(
        instance_name("score_edges", hidden.dtype),
        candidates.numel(),
        scores=scores,
        before=before.contiguous(),
        after=after.contiguous(),
        candidates=candidates.contiguous(),
        logits=logits.contiguous(),
        hidden=hidden.contiguous(),
        anchors=anchors,
        anchors_stride=anchors.stride(0),
        vocabulary=vocabulary,
        rank=rank,
        drafts=drafts,
        width=width,
    )
    return scores
