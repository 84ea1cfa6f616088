"""x @ weight.T + bias for 16-bit weights: our GEMV for a few rows, torch's library for more."""

import torch

from vllm_arc import device
from vllm_arc.ops import plans
from vllm_arc.ops.plans import ceil_div
from vllm_arc.ops.tensors import aligned, is_aligned, suffix


def check_operands(x: torch.Tensor, n: int, k: int, bias: torch.Tensor | None) -> None:
    if x.shape[-1] != k or (bias is not None and (bias.shape != (n,) or bias.stride(0) != 1)):
        shapes = f"x {list(x.shape)}" + ("" if bias is None else f" and bias {list(bias.shape)}")
        raise ValueError(f"A weight of [{n}, {k}] does not fit {shapes}.")


def suits_gemv(weight: torch.Tensor) -> bool:
    return weight.shape[1] % 8 == 0 and is_aligned(weight)


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    n, k = weight.shape
    check_operands(x, n, k, bias)
    on = device.current()
    rows = x.numel() // k
    if not 0 < rows <= on.dense_gemv_rows or not suits_gemv(weight):
        return on.matmul(x, weight, bias)
    kernel = on.kernel_for_rows(f"dense_gemv_{suffix(x.dtype)}", rows)
    c, lanes = kernel.constants, on.manifest.subgroup_size
    out = x.new_empty((*x.shape[:-1], n))
    x = aligned(x.reshape(rows, k))
    row_blocks = ceil_div(rows, c["rows"])
    groups = ceil_div(n, c["outputs"]) * row_blocks
    # A step is two blocks of weights a row, which are in flight together.
    steps = ceil_div(k, 16 * lanes)
    kernel.launch(
        groups,
        plans.gemv_splits(on.card, groups, steps, c["max_splits"]) * lanes,
        out=out,
        x=x,
        weight=weight,
        bias=bias,
        weight_stride=weight.stride(0),
        x_stride=x.stride(0),
        rows=rows,
        n=n,
        k=k,
        row_blocks=row_blocks,
    )
    return out
