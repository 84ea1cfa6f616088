"""Samples tokens from logits [rows, vocabulary], and reports their log-probabilities.

`idx_mapping` (int64 [rows]) says which entry of the per-request tensors applies to a row.

Each operation starts with a scan, in which the whole card reads the logits once and summarizes
them tile by tile. One work-group then finishes each row, and reads only the tiles that matter.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.device.base import Device
from vllm_arc.device.cards import Card
from vllm_arc.ops import launch_geometry
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.tensors import is_aligned, suffix

# The kernels' sums of weights and their token indices have room for this many tokens.
_LARGEST_VOCABULARY = 1 << 23


class Penalties(NamedTuple):
    """The requests' penalties, and the tokens that they apply to."""

    repetition: Tensor  # [slots]
    frequency: Tensor  # [slots]
    presence: Tensor  # [slots]
    prompt_bits: Tensor  # [slots, ceil(vocabulary / 32)], contiguous
    output_counts: Tensor  # [slots, vocabulary], contiguous
    input_ids: Tensor | None = None  # [rows]
    # [rows]: how many of the input_ids, up to the row's own, are drafts. Those count as output.
    draft_depth: Tensor | None = None


class Truncation(NamedTuple):
    """Min-p, top-k and top-p, which apply in that order. Tokens tied at a cut-off all stay."""

    top_k: Tensor | None = None  # int32 [slots]; the vocabulary's size turns it off
    top_p: Tensor | None = None  # [slots]
    min_p: Tensor | None = None  # [slots]
    # Whether a row may have a top-p but no top-k. This changes only the speed.
    has_top_p_alone: bool = True


class Noise(NamedTuple):
    """What a random draw depends on, besides the logits. A temperature of zero is greedy."""

    temperatures: Tensor | None = None  # [slots]
    seeds: Tensor | None = None  # [slots]
    positions: Tensor | None = None  # [rows], or [tokens] if there are logits_indices
    logits_indices: Tensor | None = None  # [rows]


class _Plan(NamedTuple):
    scan_kernel: str
    grid: launch_geometry.SamplerGrid
    summaries: tuple[int, int, int]  # their shape


def logits_suffix(logits: Tensor) -> str:
    """Returns the catalog's name for the dtype of logits, which may also be float32."""
    return _suffix(logits.dtype)


def _suffix(dtype: torch.dtype) -> str:
    return "f32" if dtype == torch.float32 else suffix(dtype)


def launch_on_logits(name: str, logits: Tensor, groups: int, /, **arguments: object) -> None:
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


def edit_rows(name: str, logits: Tensor, /, **arguments: object) -> None:
    """Launches a kernel with one work-group for each row of the logits."""
    launch_on_logits(name, logits, logits.shape[0], vocabulary=logits.shape[1], **arguments)


def count_nans(logits: Tensor, if_all_masked: int = 0) -> Tensor:
    """Counts the NaNs in each row. A row of only minus infinity gives `if_all_masked`."""
    counts = logits.new_empty(logits.shape[0], dtype=torch.int32)
    wide = logits.shape[1] // 8 * 8 if is_aligned(logits) else 0
    name = instance_name("count_nans", logits_suffix(logits))
    edit_rows(name, logits, counts=counts, wide=wide, if_all_masked=if_all_masked)
    return counts


@functools.lru_cache(maxsize=1024)
def _plan_for(device: Device, card: Card, dtype: torch.dtype, shape: torch.Size) -> _Plan:
    rows, vocabulary = shape
    if vocabulary > _LARGEST_VOCABULARY:
        raise ValueError(f"The sampler takes {_LARGEST_VOCABULARY} tokens, not {vocabulary}.")
    name = instance_name("scan_logits", _suffix(dtype))
    constants = device.manifest.kernels[name].constants
    tiles = launch_geometry.ceil_div(vocabulary, constants["tile_tokens"])
    grid = launch_geometry.sampler(card, device.manifest.subgroup_size, rows, tiles)
    return _Plan(name, grid, (rows, tiles, constants["summary_words"]))


def _plan(logits: Tensor) -> _Plan:
    if logits.stride(1) != 1:
        raise ValueError("The rows of the logits must be contiguous.")
    device = current_device()
    return _plan_for(device, device.card, logits.dtype, logits.shape)


def _scan(
    plan: _Plan,
    logits: Tensor,
    processed: Tensor | None = None,
    penalties: Penalties | None = None,
    zeroed: Tensor | None = None,
    with_mass: bool = False,
    **arguments: object,
) -> None:
    """Launches ScanLogits of csrc/runner/sampling.hpp, which describes the arguments."""
    if penalties:
        arguments.update(penalties._asdict())
    rows, vocabulary = logits.shape
    current_device().kernels[plan.scan_kernel].launch(
        rows * plan.grid.scan_parts,
        plan.grid.scan_threads,
        logits=logits,
        logits_stride=logits.stride(0),
        processed=processed,
        processed_stride=0 if processed is None else processed.stride(0),
        zeroed=zeroed,
        zeroed_count=0 if zeroed is None else zeroed.numel(),
        counted=penalties.output_counts.shape[1] if penalties else 0,
        vocabulary=vocabulary,
        parts=plan.grid.scan_parts,
        with_mass=with_mass,
        **arguments,
    )


def _new_histograms(plan: _Plan, logits: Tensor, truncation: Truncation) -> Tensor | None:
    """Returns room for the histograms of top-p, if several work-groups are to share each row."""
    if truncation.top_p is None or not truncation.has_top_p_alone or plan.grid.row_parts == 1:
        return None
    sizes = current_device().kernels["weigh_tokens"].constants
    return logits.new_empty((logits.shape[0], sizes["passes"], sizes["bins"]), dtype=torch.int64)


def _finish_rows(
    plan: _Plan,
    processed: Tensor,
    summaries: Tensor,
    idx_mapping: Tensor | None,
    truncation: Truncation,
    histograms: Tensor | None,
    **arguments: object,
) -> None:
    """Launches the passes of top-p if there are `histograms`, and then DrawToken."""
    kernels, (rows, vocabulary) = current_device().kernels, processed.shape
    shared = {
        "logits": processed,
        "logits_stride": processed.stride(0),
        "summaries": summaries,
        "histograms": histograms,
        "idx_mapping": idx_mapping,
        "top_k": truncation.top_k,
        "top_p": truncation.top_p,
        "min_p": truncation.min_p,
        "vocabulary": vocabulary,
    }
    parts, threads = plan.grid.row_parts, plan.grid.row_threads
    if histograms is not None:
        weigh = kernels["weigh_tokens"].launch
        for index in range(histograms.shape[1]):
            weigh(rows * parts, threads, parts=parts, pass_index=index, **shared)
    kernels["draw_token"].launch(rows, threads, **shared, **arguments)


def process_logits(
    logits: Tensor,
    idx_mapping: Tensor | None,
    temperatures: Tensor | None = None,
    penalties: Penalties | None = None,
    truncation: Truncation | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns float32 logits after penalties, temperature and truncation.

    `out` may be the logits. With no `idx_mapping`, the settings are by row. A temperature of zero
    divides nothing.
    """
    plan = _plan(logits)
    if out is None:
        out = logits.new_empty(logits.shape, dtype=torch.float32)
    scan = functools.partial(_scan, plan, logits, idx_mapping=idx_mapping, divisors=temperatures)
    if not truncation:
        scan(out, penalties)
        return out
    summaries = logits.new_empty(plan.summaries, dtype=torch.int32)
    thresholds = summaries.new_empty(logits.shape[0])
    histograms = _new_histograms(plan, logits, truncation)
    changed = None if out is logits and temperatures is penalties is None else out
    scan(changed, penalties, histograms, summaries=summaries)
    _finish_rows(plan, out, summaries, idx_mapping, truncation, histograms, thresholds=thresholds)
    _scan(_plan(out), out, out, thresholds=thresholds)
    return out


def top_k_top_p(logits: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> None:
    """Masks float32 logits in place, by top_k and top_p [rows]. Tokens tied at the cut-off stay."""
    process_logits(logits, None, truncation=Truncation(top_k, top_p), out=logits)


def draw(
    logits: Tensor,
    idx_mapping: Tensor | None,
    noise: Noise,
    penalties: Penalties | None = None,
    truncation: Truncation | None = None,
    divide: bool = True,
    **extras: Tensor | None,
) -> Tensor:
    """Returns a token for each row, after penalties, temperature and truncation.

    The logits do not change. `divide` is false if the temperature is already applied. `extras` are
    DrawToken's further outputs, such as `nans`, and what they need.
    """
    plan, (rows, vocabulary) = _plan(logits), logits.shape
    tokens = logits.new_empty(rows, dtype=torch.int64)
    summaries = logits.new_empty(plan.summaries, dtype=torch.int32)
    processed = histograms = None
    if truncation:
        processed = logits.new_empty((rows, vocabulary + -vocabulary % 4), dtype=torch.float32)
        if vocabulary % 4:  # the padding lets every row be read in wide loads
            processed = processed[:, :vocabulary]
        histograms = _new_histograms(plan, logits, truncation)
    randomness = noise._asdict()
    _scan(
        plan,
        logits,
        processed,
        penalties,
        histograms,
        summaries=summaries,
        idx_mapping=idx_mapping,
        divisors=noise.temperatures if divide else None,
        top_k=truncation.top_k if truncation else None,
        **randomness,
    )
    if truncation and processed is not None:
        arguments = {"tokens": tokens, **randomness, **extras}
        _finish_rows(plan, processed, summaries, idx_mapping, truncation, histograms, **arguments)
    else:
        current_device().kernels["draw_token"].launch(
            rows,
            plan.grid.pick_threads,
            tokens=tokens,
            summaries=summaries,
            idx_mapping=idx_mapping,
            logits_stride=0,
            vocabulary=vocabulary,
            **extras,
        )
    return tokens


def sample(
    logits: Tensor,
    idx_mapping: Tensor,
    temperatures: Tensor | None,
    seeds: Tensor | None,
    positions: Tensor | None,
    divide: bool = True,
) -> Tensor:
    """Returns a token for each row: the first argmax at temperature zero, and otherwise a draw
    whose randomness depends only on the seed and the position.

    `divide` is false if the logits are divided by the temperature already. A row whose index in
    `idx_mapping` is negative is greedy, and needs no temperature, seed or position.
    """
    noise = Noise(temperatures, seeds, None if positions is None else positions.contiguous())
    return draw(logits, idx_mapping.contiguous(), noise, divide=divide)


def most_top_logprobs(logits: Tensor) -> int:
    """Returns the largest `k` that top_logprobs() takes."""
    name = instance_name("top_logprobs", logits_suffix(logits))
    return min(current_device().kernels[name].constants["most_tokens"], logits.shape[1])


def top_logprobs(
    logits: Tensor,
    chosen: Tensor,  # int64 [rows]
    k: int,
    normalize: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns tokens [rows, 1 + k], their float32 log-probabilities, and ranks [rows].

    The tokens are the chosen one and then the `k` likeliest, of equals the lowest first. A rank
    counts the logits that are at least the chosen token's. Without `normalize`, the logits take the
    place of the log-probabilities.
    """
    if not 0 <= k <= most_top_logprobs(logits):
        raise ValueError(f"k must be from 0 to {most_top_logprobs(logits)}, not {k}.")
    plan, (rows, vocabulary) = _plan(logits), logits.shape
    tokens, ranks = chosen.new_empty((rows, 1 + k)), chosen.new_empty(rows)
    scores = logits.new_empty((rows, 1 + k), dtype=torch.float32)
    summaries = logits.new_empty(plan.summaries, dtype=torch.int32)
    _scan(plan, logits, zeroed=ranks, with_mass=normalize, summaries=summaries)
    current_device().kernels[instance_name("top_logprobs", logits_suffix(logits))].launch(
        rows * (1 + plan.grid.row_parts),
        plan.grid.row_threads,
        tokens=tokens,
        scores=scores,
        ranks=ranks,
        logits=logits,
        summaries=summaries,
        chosen=chosen.contiguous(),
        logits_stride=logits.stride(0),
        vocabulary=vocabulary,
        k=k,
        parts=plan.grid.row_parts,
        normalize=normalize,
    )
    return tokens, scores, ranks
