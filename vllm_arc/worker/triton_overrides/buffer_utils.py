"""Staged writes to the runner's tensors (csrc/runner/block_tables.hpp)."""

from torch import Tensor

from vllm_arc.ops.row_launch import launch_groups


def _apply_write_kernel(
    grid: tuple[int, int],
    output_ptr: Tensor,
    output_stride: Tensor | int,
    write_indices_ptr: Tensor,  # [num_writes]
    write_starts_ptr: Tensor,  # [num_writes]
    write_contents_ptr: Tensor,
    write_cu_lens_ptr: Tensor,  # [num_writes]
    write_group_ids_ptr: Tensor | None,  # [num_writes]
    **_: object,
) -> None:
    """Copies staged runs of values into rows of one tensor, or of several.

    With `write_group_ids_ptr`, `output_ptr` and `output_stride` hold each tensor's address and
    row stride.
    """
    where: dict[str, object] = {"single": output_ptr, "single_stride": output_stride}
    if write_group_ids_ptr is not None:
        where = {
            "addresses": output_ptr,
            "strides": output_stride,
            "tensor_of": write_group_ids_ptr,
            "single_stride": 0,
        }
    launch_groups(
        "apply_writes",
        grid[0],
        row_of=write_indices_ptr,
        start_of=write_starts_ptr,
        ends=write_cu_lens_ptr,
        contents=write_contents_ptr,
        value_words=write_contents_ptr.element_size() // 4,
        **where,
    )
