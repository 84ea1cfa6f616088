"""Samples tokens from logits [rows, vocabulary].

`idx_mapping` (int64 [rows]) says which entry of the per-request tensors applies to a row.
"""

import torch

from vllm_arc.device import current_device
from vllm_arc.ops import launch_geometry
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.tensors import is_aligned, suffix

_TOKENS_PER_PART = 2048


def logits_suffix(logits: torch.Tensor) -> str:
    """Returns the catalog's name for the dtype of logits, which may also be float32."""
    return "f32" if logits.dtype == torch.float32 else suffix(logits.dtype)


def launch_on_logits(name: str, logits: torch.Tensor, groups: int, /, **arguments: object) -> None:
    """Launches a kernel whose work-groups each loop over a row's vocabulary."""
    if logits.stride(1) != 1:
        raise ValueError("The rows of the logits must be contiguous.")
    device = current_device()
    threads = launch_geometry.group_threads(
        device.card, device.manifest.subgroup_size, logits.shape[1]
    )
    device.kernels[name].launch(
        groups, threads, logits=logits, logits_stride=logits.stride(0), **arguments
    )


def edit_rows(name: str, logits: torch.Tensor, /, **arguments: object) -> None:
    """Launches a kernel with one work-group for each row of the logits."""
    launch_on_logits(name, logits, logits.shape[0], vocabulary=logits.shape[1], **arguments)


def count_nans(logits: torch.Tensor, if_all_masked: int = 0) -> torch.Tensor:
    """Counts the NaNs in each row. A row of only minus infinity gives `if_all_masked`."""
    counts = logits.new_empty(logits.shape[0], dtype=torch.int32)
    wide = logits.shape[1] // 8 * 8 if is_aligned(logits) else 0
    name = instance_name("count_nans", logits_suffix(logits))
    edit_rows(name, logits, counts=counts, wide=wide, if_all_masked=if_all_masked)
    return counts


def top_k_top_p(
    logits: torch.Tensor, top_k: torch.Tensor | None, top_p: torch.Tensor | None
) -> None:
    """Masks float32 logits in place, by top_k and top_p [rows]. Tokens tied at the cut-off stay."""
    edit_rows("top_k_top_p", logits, top_k=top_k, top_p=top_p)


def sample(
    logits: torch.Tensor,
    idx_mapping: torch.Tensor,
    temperatures: torch.Tensor | None,
    seeds: torch.Tensor | None,
    positions: torch.Tensor | None,
    divide: bool = True,
) -> torch.Tensor:
    """Returns a token for each row: the first argmax at temperature zero, and otherwise a draw
    whose randomness depends only on the seed and the position.

    `divide` is false if the logits are divided by the temperature already. A row whose index in
    `idx_mapping` is negative is greedy, and needs no temperature, seed or position.
    """
    device = current_device()
    rows, vocabulary = logits.shape
    parts = max(min(4 * device.card.cores // max(rows, 1), vocabulary // _TOKENS_PER_PART), 1)
    tokens = logits.new_empty(rows, dtype=torch.int64)
    candidates = logits.new_empty((rows, parts, 2), dtype=torch.int32)
    launch_on_logits(
        instance_name("sample", logits_suffix(logits)),
        logits,
        rows * parts,
        tokens=tokens,
        candidates=candidates,
        idx_mapping=idx_mapping.contiguous(),
        temperatures=temperatures,
        seeds=seeds,
        positions=None if positions is None else positions.contiguous(),
        vocabulary=vocabulary,
        parts=parts,
        divide=divide,
    )
    if parts > 1:
        threads = launch_geometry.group_threads(device.card, device.manifest.subgroup_size, parts)
        device.kernels["pick_candidate"].launch(
            rows, threads, tokens=tokens, candidates=candidates, parts=parts
        )
    return tokens
