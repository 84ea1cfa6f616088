"""Block tables and slot mappings (csrc/runner/block_tables.hpp).

Each KV cache group has its own block table, which a kernel finds in a tensor of addresses.
"""

from torch import Tensor

from vllm_arc.ops.row_launch import launch_groups


def _gather_block_tables_kernel(
    grid: tuple[int, int],
    batch_idx_to_req_idx: Tensor,  # [num_reqs]
    src_block_table_ptrs: Tensor,  # [groups]
    dst_block_table_ptrs: Tensor,  # [groups]
    block_table_strides: Tensor,  # [groups]
    num_blocks_ptr: Tensor,  # [groups, max_num_reqs]
    num_blocks_stride: int,
    num_reqs: int,
    num_computed_tokens_ptr: Tensor,  # [max_num_reqs]
    sliding_window_reach_ptr: Tensor,  # [groups]
    block_sizes_ptr: Tensor,  # [groups]
    MASK_SLIDING_WINDOW: bool,
    **_: object,
) -> None:
    """Copies the requests' block tables into batch order. The grid is (groups, padded rows)."""
    groups, rows = grid
    launch_groups(
        "gather_block_tables",
        groups * rows,
        idx_mapping=batch_idx_to_req_idx,
        sources=src_block_table_ptrs,
        destinations=dst_block_table_ptrs,
        strides=block_table_strides,
        page_counts=num_blocks_ptr,
        computed=num_computed_tokens_ptr if MASK_SLIDING_WINDOW else None,
        reaches=sliding_window_reach_ptr,
        page_sizes=block_sizes_ptr,
        page_counts_stride=num_blocks_stride,
        requests=num_reqs,
        rows=rows,
    )


def _compute_slot_mappings_kernel(
    grid: tuple[int, int],
    max_num_tokens: int,
    idx_mapping: Tensor,  # [num_reqs]
    query_start_loc: Tensor,  # [num_reqs + 1]
    pos: Tensor,  # [num_tokens]
    block_table_ptrs: Tensor,  # [groups]
    block_table_strides: Tensor,  # [groups]
    block_sizes: Tensor,  # [groups]
    slot_mapping_enabled: Tensor,  # [groups]
    dcp_sharded: Tensor,
    slot_mappings_ptr: Tensor,  # [groups, max_num_tokens]
    slot_mappings_stride: int,
    cp_rank: int,
    PAD_ID: int,
    **_: object,
) -> None:
    """Writes each token's KV cache slot, and pads the rest. The grid is (groups, num_reqs + 1)."""
    groups, rows = grid
    launch_groups(
        "slot_mappings",
        groups * rows,
        slots=slot_mappings_ptr,
        idx_mapping=idx_mapping,
        cu_q_lens=query_start_loc,
        positions=pos,
        tables=block_table_ptrs,
        strides=block_table_strides,
        page_sizes=block_sizes,
        enabled=slot_mapping_enabled,
        slots_stride=slot_mappings_stride,
        capacity=max_num_tokens,
        requests=rows - 1,
        padding=PAD_ID,
    )
