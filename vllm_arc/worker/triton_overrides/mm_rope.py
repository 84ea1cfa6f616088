"""Positions for multimodal RoPE (csrc/runner/batch.hpp)."""

from torch import Tensor

from vllm_arc.ops.row_launch import launch_groups


def _prepare_rope_positions_kernel(
    grid: tuple[int],
    positions_ptr: Tensor,  # [NUM_DIMS, max_num_tokens + 1]
    positions_stride: int,
    prefill_positions_ptr: Tensor,  # [max_num_reqs * NUM_DIMS, max_model_len]
    prefill_positions_stride0: int,
    prefill_positions_stride1: int,
    prefill_delta_ptr: Tensor,  # [max_num_reqs]
    idx_mapping_ptr: Tensor,  # [num_reqs]
    query_start_loc_ptr: Tensor,  # [num_reqs + 1]
    prefill_lens_ptr: Tensor,  # [max_num_reqs]
    input_positions_ptr: Tensor,  # [num_tokens]
    NUM_DIMS: int,
    **_: object,
) -> None:
    """Writes each token's position along every axis.

    A prompt's positions are stored. A generated token's is its plain position plus the request's
    delta.
    """
    launch_groups(
        "axis_positions",
        grid[0],
        out=positions_ptr,
        of_prompts=prefill_positions_ptr,
        shifts=prefill_delta_ptr,
        idx_mapping=idx_mapping_ptr,
        cu_q_lens=query_start_loc_ptr,
        prefill_lens=prefill_lens_ptr,
        positions=input_positions_ptr,
        out_stride=positions_stride,
        longest=prefill_positions_stride1,
        axes=NUM_DIMS,
    )
