"""The runner's bookkeeping on our kernels (csrc/runner/batch.hpp and block_tables.hpp).

Each function takes the arguments of the vLLM function or kernel that overrides.py pairs it with.
"""

import torch
from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.ops import launch_geometry

_ROW_ITEMS = 256


def launch_groups(name: str, groups: int, /, **arguments: object) -> None:
    """Launches a kernel whose work-groups each loop over one row."""
    device = current_device()
    threads = launch_geometry.group_threads(device.card, device.manifest.subgroup_size, _ROW_ITEMS)
    device.kernels[name].launch(groups, threads, **arguments)


def launch_per_request(name: str, rows: Tensor | int, /, **arguments: object) -> None:
    """Launches a kernel that gives each row a thread. `rows` is their requests, or their number."""
    device = current_device()
    if isinstance(rows, Tensor):
        arguments["idx_mapping"], rows = rows, rows.shape[0]
    threads = device.manifest.subgroup_size
    device.kernels[name].launch(
        launch_geometry.ceil_div(rows, threads), threads, requests=rows, **arguments
    )


def apply_writes(
    grid: tuple[int, int],
    target: Tensor,
    stride: Tensor | int,
    row_of: Tensor,
    start_of: Tensor,
    contents: Tensor,
    ends: Tensor,
    tensor_of: Tensor | None,
    **_: object,
) -> None:
    where: dict[str, object] = {"single": target, "single_stride": stride}
    if tensor_of is not None:
        where = {"addresses": target, "strides": stride, "tensor_of": tensor_of, "single_stride": 0}
    launch_groups(
        "apply_writes",
        grid[0],
        row_of=row_of,
        start_of=start_of,
        ends=ends,
        contents=contents,
        value_words=contents.element_size() // 4,
        **where,
    )


def gather_block_tables(
    grid: tuple[int, int],
    idx_mapping: Tensor,
    sources: Tensor,
    destinations: Tensor,
    strides: Tensor,
    page_counts: Tensor,
    page_counts_stride: int,
    requests: int,
    computed: Tensor,
    reaches: Tensor,
    page_sizes: Tensor,
    MASK_SLIDING_WINDOW: bool,
    **_: object,
) -> None:
    groups, rows = grid
    launch_groups(
        "gather_block_tables",
        groups * rows,
        idx_mapping=idx_mapping,
        sources=sources,
        destinations=destinations,
        strides=strides,
        page_counts=page_counts,
        computed=computed if MASK_SLIDING_WINDOW else None,
        reaches=reaches,
        page_sizes=page_sizes,
        page_counts_stride=page_counts_stride,
        requests=requests,
        rows=rows,
    )


def slot_mappings(
    grid: tuple[int, int],
    capacity: int,
    idx_mapping: Tensor,
    cu_q_lens: Tensor,
    token_positions: Tensor,
    tables: Tensor,
    strides: Tensor,
    page_sizes: Tensor,
    enabled: Tensor,
    _context_sharded: Tensor,
    slots: Tensor,
    slots_stride: int,
    _context_rank: int,
    PAD_ID: int,
    **_: object,
) -> None:
    groups, rows = grid
    launch_groups(
        "slot_mappings",
        groups * rows,
        slots=slots,
        idx_mapping=idx_mapping,
        cu_q_lens=cu_q_lens,
        positions=token_positions,
        tables=tables,
        strides=strides,
        page_sizes=page_sizes,
        enabled=enabled,
        slots_stride=slots_stride,
        capacity=capacity,
        requests=rows - 1,
        padding=PAD_ID,
    )


def prefill_inputs(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    launch_groups(
        "prefill_inputs",
        idx_mapping.shape[0],
        input_ids=input_ids,
        upcoming=next_prefill_tokens,
        idx_mapping=idx_mapping,
        cu_q_lens=query_start_loc,
        history=all_token_ids,
        prefill_lens=prefill_len,
        computed=num_computed_tokens,
        upcoming_stride=next_prefill_tokens.stride(0),
        history_stride=all_token_ids.stride(0),
        lookahead=next_prefill_tokens.shape[0],
    )


def positions(
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    pos: Tensor,
    seq_lens: Tensor,
) -> None:
    launch_groups(
        "positions",
        max(idx_mapping.shape[0], 1),
        positions=pos,
        seq_lens=seq_lens,
        idx_mapping=idx_mapping,
        cu_q_lens=query_start_loc,
        computed=num_computed_tokens,
        requests=idx_mapping.shape[0],
        capacity=seq_lens.shape[0],
    )


def axis_positions(
    grid: tuple[int],
    out: Tensor,
    out_stride: int,
    of_prompts: Tensor,
    _request_stride: int,
    longest: int,
    shifts: Tensor,
    idx_mapping: Tensor,
    cu_q_lens: Tensor,
    prefill_lens: Tensor,
    token_positions: Tensor,
    NUM_DIMS: int,
    **_: object,
) -> None:
    launch_groups(
        "axis_positions",
        grid[0],
        out=out,
        of_prompts=of_prompts,
        shifts=shifts,
        idx_mapping=idx_mapping,
        cu_q_lens=cu_q_lens,
        prefill_lens=prefill_lens,
        positions=token_positions,
        out_stride=out_stride,
        longest=longest,
        axes=NUM_DIMS,
    )


def decode_inputs(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_sampled_tokens: int = 1,
) -> Tensor:
    logits_indices = input_ids.new_empty(num_logits, dtype=torch.int64)
    launch_per_request(
        "decode_inputs",
        idx_mapping,
        input_ids=input_ids,
        logits_indices=logits_indices,
        last_sampled=last_sampled_tokens,
        drafts=draft_tokens,
        cu_q_lens=query_start_loc,
        seq_lens=seq_lens,
        prefill_lens=prefill_len,
        cu_logits=cu_num_logits,
        drafts_stride=draft_tokens.stride(0),
        sampled_per_step=num_new_sampled_tokens,
    )
    return logits_indices


def count_sampled(
    num_sampled: Tensor,
    seq_lens: Tensor,
    cu_num_logits: Tensor,
    idx_mapping: Tensor,
    prefill_len: Tensor,
) -> tuple[Tensor, Tensor]:
    rejected = torch.empty_like(num_sampled)
    launch_per_request(
        "count_sampled",
        idx_mapping,
        sampled=num_sampled,
        rejected=rejected,
        seq_lens=seq_lens,
        prefill_lens=prefill_len,
        cu_logits=cu_num_logits,
    )
    return num_sampled, rejected


def post_update(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
    draft_tokens: Tensor | None = None,
    draft_tokens_out: Tensor | None = None,
) -> None:
    if draft_tokens is not None:
        raise NotImplementedError("vllm-arc does not relay drafts between pipeline stages.")
    launch_per_request(
        "post_update",
        idx_mapping,
        computed=num_computed_tokens,
        last_sampled=last_sampled_tokens,
        history=all_token_ids,
        history_lens=total_len,
        output_counts=output_bin_counts,
        tokens=sampled_tokens,
        sampled=num_sampled,
        rejected=num_rejected,
        cu_q_lens=query_start_loc,
        history_stride=all_token_ids.stride(0),
        counts_stride=0 if output_bin_counts is None else output_bin_counts.stride(0),
        tokens_stride=sampled_tokens.stride(0),
    )


def advance(idx_mapping: Tensor, num_computed_tokens: Tensor, query_start_loc: Tensor) -> None:
    launch_per_request(
        "post_update",
        idx_mapping,
        computed=num_computed_tokens,
        cu_q_lens=query_start_loc,
        history_stride=0,
        counts_stride=0,
        tokens_stride=0,
    )
