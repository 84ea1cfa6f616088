"""Reorders the activations of a layer whose weight was quantized in act-order."""

import torch

from vllm_arc.device import current_device
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.launch_geometry import ceil_div
from vllm_arc.ops.tensors import dense_rows

_THREADS = 128


def gather_columns(
    x: torch.Tensor,  # [..., k]
    order: torch.Tensor,  # int32 [an even width]
) -> torch.Tensor:
    """Returns x[..., order], with zeros where `order` is -1."""
    out, rows = x.new_empty((*x.shape[:-1], len(order))), dense_rows(x.reshape(-1, x.shape[-1]))
    groups_per_row = ceil_div(len(order), 2 * _THREADS)
    current_device().kernels[instance_name("gather_columns", x.dtype)].launch(
        len(rows) * groups_per_row,
        _THREADS,
        out=out,
        x=rows,
        order=order,
        row_stride=rows.stride(0),
        width=len(order),
        groups_per_row=groups_per_row,
    )
    return out
