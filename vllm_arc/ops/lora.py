"""Applies a LoRA adapter of its own to each row, without reading anything back to the host."""

import torch
from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.ops import launch_geometry
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.tensors import aligned

KERNEL_ROWS = 64  # above this many rows, torch's GEMMs run every adapter on every row


def kernel_name(dtype: torch.dtype) -> str:
    return instance_name("lora", dtype)


def kernel_reads(width: int) -> bool:
    """Returns whether the kernel can read inputs of this width. Others go to torch's GEMM."""
    return width % 8 == 0


def add_lora(y: Tensor, x: Tensor, a: Tensor | None, b: Tensor, lora_indices: Tensor) -> None:
    """Adds b[i] @ a[i] @ x to each row of y [rows, n], for x [rows, k] and i = lora_indices[row].

    `a` is [adapters, rank, k], or None for the identity, and `b` is [adapters, n, rank]. A row
    whose index is negative has no adapter.
    """
    device, (adapters, n, rank), (rows, k) = current_device(), b.shape, x.shape
    kernel = device.kernels[kernel_name(y.dtype)]
    if not (
        y.shape == (rows, n)
        and (k == rank if a is None else a.shape == (adapters, rank, k))
        and rank <= kernel.constants["rank"]
        and rows <= len(lora_indices)
        and y.stride(1) == 1
    ):
        raise ValueError(
            f"y {list(y.shape)} and x {list(x.shape)} do not fit adapters of {list(b.shape)}."
        )
    if rows > KERNEL_ROWS or not kernel_reads(k):
        shrunk = (
            x[:, None]
            if a is None
            else device.matmul(x, a.flatten(0, 1), None).view(rows, adapters, rank)
        )
        mask = lora_indices[:rows, None] == torch.arange(adapters, device=x.device)
        # Zero times a weight that is not finite would reach every row. So such a weight is left
        # out of the GEMM, and its NaN is given to its own adapter's rows instead.
        shrunk = shrunk + (b * 0).sum(1)
        finite = b.nan_to_num(0, 0, 0).transpose(0, 1).flatten(1)
        y += device.matmul(shrunk.where(mask[..., None], 0).flatten(1), finite, None)
        return
    x, outputs = aligned(x), kernel.constants["outputs"]
    kernel.launch(
        rows * launch_geometry.ceil_div(n, outputs),
        launch_geometry.group_threads(device.card, device.manifest.subgroup_size, outputs),
        y=y,
        x=x,
        a=None if a is None else a.contiguous(),
        b=b.contiguous(),
        lora_indices=lora_indices,
        y_stride=y.stride(0),
        x_stride=x.stride(0),
        n=n,
        k=k,
        rank=rank,
    )
