"""A worked example for each of the runner's kernels, which have no reference in torch. The comments
in csrc/runner/ say what the arguments mean."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.selftest.problems.operands import Pairs

_SUBGROUPS = 4  # so that a work-group's reductions take their whole path
_MASKED = -math.inf

# The rows of a batch of two requests, which are in the slots 1 and 0.
_TWO_REQUESTS = {"idx_mapping": [1, 0], "requests": 2}
_ONE_ROW = {"idx_mapping": [0], "logits": [1, 2, 3, 4], "logits_stride": 4}
_NO_DRAFTS = {"input_ids": [0], "draft_depth": [0]}


class _Table(list[int]):
    """The values of a page table, which a kernel finds by its address."""


def _example(groups: int, given: dict[str, Any], expected: dict[str, Any], name: str) -> Pairs:
    """Launches a kernel on `given` and compares its outputs with `expected`. A list becomes a
    tensor of the dtype that the kernel declares, and an output that is not given starts as zeros.
    """
    device = current_device()
    dtypes = {field: dtype for field, _, _, dtype in device.manifest.kernels[name].fields}
    tensors: dict[str, Tensor] = {}
    arguments = {field: [0] * len(values) for field, values in expected.items()} | given
    for field, value in arguments.items():
        if isinstance(value, list):
            dtype = "int32" if isinstance(value, _Table) else dtypes[field] or "int32"
            tensors[field] = torch.tensor(value, dtype=getattr(torch, dtype)).to(
                device.torch_device
            )
            arguments[field] = tensors[field]
        if isinstance(value, _Table):
            address = torch.tensor([tensors[field].data_ptr()], dtype=torch.uint64)
            arguments[field] = address.to(device.torch_device)
    device.kernels[name].launch(groups, _SUBGROUPS * device.manifest.subgroup_size, **arguments)
    for field, values in expected.items():
        same = torch.isclose(tensors[field].cpu().double(), torch.tensor(values).double())
        yield same, torch.ones(len(same))


# fmt: off
def _batch() -> Iterator[tuple[str, int, dict[str, Any], dict[str, Any]]]:
    yield "apply_writes", 2, {
        "addresses": _Table([0] * 8), "strides": [4], "tensor_of": [0, 0], "row_of": [1, 0],
        "start_of": [1, 3], "ends": [2, 3], "contents": [7, 8, 9], "single_stride": 0,
        "value_words": 1,
    }, {"addresses": [0, 0, 0, 9, 0, 7, 8, 0]}
    yield "gather_block_tables", 2, {
        "idx_mapping": [1], "sources": _Table([1, 2, 3, 4, 5, 6]), "destinations": _Table([9] * 6),
        "strides": [3], "page_counts": [3, 2], "computed": [0, 40], "reaches": [20],
        "page_sizes": [16], "page_counts_stride": 2, "requests": 1, "rows": 2,
    }, {"destinations": [0, 5, 9, 0, 0, 0]}
    yield "prefill_inputs", 2, {
        "idx_mapping": [1, 0], "cu_q_lens": [0, 3, 4], "history": [*range(10, 16), *range(20, 26)],
        "prefill_lens": [2, 6], "computed": [2, 1], "upcoming_stride": 2, "history_stride": 6,
        "lookahead": 1,
    }, {"input_ids": [21, 22, 23, 0], "upcoming": [0, 24]}
    yield "axis_positions", 1, {
        "of_prompts": [*[0] * 6, *range(4, 10)], "shifts": [0, -2], "idx_mapping": [1],
        "cu_q_lens": [0, 3], "prefill_lens": [0, 3], "positions": [1, 2, 3], "out_stride": 3,
        "longest": 3, "axes": 2,
    }, {"out": [5, 6, 1, 8, 9, 1]}
    lengths = {"seq_lens": [9, 2], "prefill_lens": [4, 5], "cu_logits": [0, 3, 4], **_TWO_REQUESTS}
    yield "decode_inputs", 1, {
        "last_sampled": [70, 80], "drafts": [0, 0, 81, 82], "cu_q_lens": [0, 3, 5],
        "drafts_stride": 2, "sampled_per_step": 1, **lengths,
    }, {"input_ids": [80, 81, 82, 0, 0], "logits_indices": [0, 1, 2, 4]}
    yield "advance_decode", 1, {
        "computed": [15, 16], "last_sampled": [70, 80], "shifts": [0, -2],
        "tables": _Table([3, 1, 2, 5]), "strides": [2], "page_sizes": [16], "enabled": [True],
        "axes_stride": 3, "slots_stride": 3, "width": 1, "groups": 1, "axes": 2, **_TWO_REQUESTS,
    }, {
        "input_ids": [80, 70, 0], "positions": [16, 15, 0], "seq_lens": [17, 16, 0],
        "axis_positions": [14, 15, 0, 14, 15, 0], "slots": [80, 63, 0],
    }
    yield "count_sampled", 1, {"sampled": [2, 1], **lengths}, {
        "sampled": [2, 0], "rejected": [1, 0],
    }
    yield "post_update", 1, {
        "idx_mapping": [1, -1], "requests": 2, "computed": [0, 6],
        "history": [0, 0, 0, 0, 3, 0, 0, 0], "history_lens": [0, 1], "tokens": [2, 1, 3, 3],
        "sampled": [2, 1], "rejected": [1, 0], "cu_q_lens": [0, 3, 4], "history_stride": 4,
        "counts_stride": 4, "tokens_stride": 2,
    }, {
        "computed": [0, 8], "last_sampled": [0, 1], "history": [0, 0, 0, 0, 3, 2, 1, 0],
        "history_lens": [0, 3], "output_counts": [0, 0, 0, 0, 0, 1, 1, 0],
    }
    yield "locate_states", 1, {
        "last_steps": [14, 18, 30, 34], "cu_q_lens": [0, 4, 8], "seq_lens": [38, 21],
        "prefill_lens": [9, 34], "page_tokens": 16, **_TWO_REQUESTS,
    }, {"sources": [2, 2], "journals": [0, 1, 2, 1], "last_steps": [17, 21, 34, 38]}


def _drafts() -> Iterator[tuple[str, int, dict[str, Any], dict[str, Any]]]:
    yield "expand_rows", 1, {"cu_logits": [0, 3, 4], **_TWO_REQUESTS}, {
        "owners": [1, 1, 1, 0], "depths": [0, 1, 2, 0],
    }
    yield "gather_drafts", 1, {
        "idx_mapping": [1, 1, 0, 0], "requests": 4, "depths": [0, 1, 0, 1],
        "logits_indices": [0, 1, 3, 4], "input_ids": [5, 6, 7, 8, 9], "positions": [7, 8, 1, 2, 3],
        "prefill_lens": [3, 5],
    }, {"inputs": [5, 6, 8, -1], "input_positions": [7, 8, 2, 3]}
    yield "accept_drafts", 1, {
        "draws": [6, 9, 4, 2], "inputs": [5, 6, 7, 8], "cu_logits": [0, 3, 4], "requests": 2,
        "row_nans": [0, 7, 1, 0], "most": 3,
    }, {"tokens": [6, 9, -1, 2, -1, -1], "counts": [2, 1], "nans": [7, 0]}
    yield "look_up_ngrams", 1, {
        "idx_mapping": [0], "history": [1, 2, 3, 4, 9, 2, 5, 1, 2], "history_lens": [9],
        "last_sampled": [2], "history_stride": 9, "shortest": 1, "longest": 3, "count": 2,
    }, {"drafts": [3, 4]}
    yield "shift_inputs", 2, {
        "idx_mapping": [1, 0], "cu_q_lens": [0, 3, 5], "input_ids": [5, 6, 7, 8, 9],
        "draft_step": [3], "positions": [7, 8, 9, 0, 1], "sampled": [2, 0], "rejected": [1, 0],
        "last_sampled": [0, 40], "upcoming": [30, 0],
    }, {
        "shifted": [6, 40, 40, 9, 30], "shifted_positions": [7, 8, 9, 0, 1], "last_indices": [1, 4],
        "draft_step": [0],
    }
    yield "feed_draft", 1, {
        "draft_step": [1], "newest": [11, 12], "known_lens": [9, 5], "rejected": [1, 0],
        "drafts_stride": 2, "newest_stride": 1, "requests": 2, "longest": 8, "advance": 1,
        "noise_positions": [8, 5],
    }, {
        "input_ids": [11, 12], "positions": [7, 5], "seq_lens": [8, 6], "cu_q_lens": [0, 1, 2],
        "drafts": [0, 11, 0, 12], "noise_positions": [9, 6],
    }


def _drafters() -> Iterator[tuple[str, int, dict[str, Any], dict[str, Any]]]:
    step = {
        "cu_q_lens": [0, 3, 5], "positions": [14, 15, 16, 0, 1], "rejected": [1, 0],
        "last_sampled": [30, 40], "capacity": 3, "longest": 18, **_TWO_REQUESTS,
    }
    yield "extend_inputs", 3, {"seq_lens": [17, 2], "input_ids": [5, 6, 7, 8, 9], **step}, {
        "extended": [5, 6, 40, 0, 8, 9, 30], "extended_positions": [14, 15, 16, 17, 0, 1, 2],
        "extended_cu_q_lens": [0, 4, 7, 7], "extended_lens": [18, 3, 0], "last_indices": [2, 6, 0],
    }
    yield "block_inputs", 3, {
        "sampled": [2, 0], "upcoming": [20, 0], "temperatures": [0.5, 2], "seeds": [3, 4],
        "page_table": [2, 5, 1, 0], "table_stride": 2, "page_size": 16, "page_stride": 16,
        "mask_token": 99, "block": 3, "drafts": 2, "tokens": 5, "token_capacity": 7, **step,
    }, {
        "context_positions": [14, 15, 0, 0, 1], "context_slots": [46, 47, -1, 16, 17],
        "block_ids": [40, 99, 99, 20, 99, 99, 0], "block_positions": [16, 17, 17, 2, 3, 4, 0],
        "block_slots": [80, 81, -1, 18, 19, 20, -1], "is_padding": [0, 0, 0, 0, 0, 0, 1],
        "block_cu_q_lens": [0, 3, 6, 6], "block_lens": [18, 5, 0],
        "draft_queries": [1, 2, 4, 5, 0, 0], "draft_positions": [17, 18, 3, 4, 0, 0],
        "draft_owners": [1, 1, 0, 0, -1, -1], "own_temperatures": [0.5, 2], "own_seeds": [3, 4],
    }
    yield "walk_candidates", 1, {
        "scores": [1, 2, 1, 2, 0, 9, 4, 3], "candidates": [10, 11, 12, 13], "seeds": [0],
        "draft_positions": [5, 6], "draft_owners": [0, 0], "drafts": 2, "width": 2,
    }, {"tokens": [11, 12]}


def _sampler() -> Iterator[tuple[str, int, dict[str, Any], dict[str, Any]]]:
    row = {"vocabulary": 4, **_ONE_ROW}
    yield "count_tokens", 1, {
        "requests": [0], "history": [1, 33, 2, 2], "prompt_lens": [2], "prefill_lens": [4],
        "history_stride": 4, "vocabulary": 40, "prompt_bits": [9, 9], "output_counts": [9] * 40,
    }, {"prompt_bits": [2, 2], "output_counts": [0, 0, 2, *[0] * 37]}
    yield "token_lists", 1, {
        "positions": [2], "allowed": [0, 1, 3], "allowed_counts": [3], "biased": [1],
        "biases": [0.5], "biased_counts": [1], "stops": [3], "stop_counts": [1], "min_lens": [9],
        "allowed_stride": 3, "biased_stride": 1, "stops_stride": 1, **row,
    }, {"logits": [1, 2.5, _MASKED, _MASKED]}
    yield "bad_words", 1, {
        "words": [2, 3, 1, 0], "word_starts": [0, 2, 4], "word_counts": [2], "history": [1, 2],
        "history_lens": [2], "prompt_lens": [1], "words_stride": 4, "starts_stride": 3,
        "history_stride": 2, **_NO_DRAFTS, **_ONE_ROW,
    }, {"logits": [1, 2, 3, _MASKED]}
    yield "thinking_budget", 1, {
        "budgets": [3], "history": [7, 0, 0, 0], "history_lens": [4], "opener": [7], "closer": [8],
        "forced": [2], "history_stride": 4, "opener_length": 1, "closer_length": 1,
        "forced_length": 1, **_NO_DRAFTS, **_ONE_ROW,
    }, {"logits": [1, 2, 1e9, 4]}
    yield "grammar_mask", 1, {
        "logits": [1, 2, 3, 4], "logits_stride": 4, "masks": [0b0101], "targets": [0],
        "cu_logits": [0, 1], "masks_stride": 1, "masks_per_request": 1, "vocabulary": 4,
    }, {"logits": [1, _MASKED, 3, _MASKED]}
# fmt: on


# By the op. Each takes the name of the instance to launch.
EXAMPLES: dict[str, Callable[[str], Pairs]] = {
    one[0]: partial(_example, *one[1:])
    for one in (*_batch(), *_drafts(), *_drafters(), *_sampler())
}
DRAFT_KERNELS = tuple(one[0] for one in (*_drafts(), *_drafters()))
