"""Checks a winning plan before it is stored.

The torch reference would take seconds on the host for a whole layer. So the plan is compared with
it on one of the self-test's narrow problems, and with the default plan on the layer itself.
"""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from vllm_arc.device import current_device
from vllm_arc.device.base import Device
from vllm_arc.ops.choices import Choice, Problem
from vllm_arc.ops.deferred_norm import DeferredNorm
from vllm_arc.ops.weight_formats import WEIGHT_FORMATS
from vllm_arc.selftest import checks
from vllm_arc.selftest.problems import attention, gemm, moe
from vllm_arc.selftest.problems.operands import Pairs
from vllm_arc.tuning.candidates import first_of
from vllm_arc.tuning.recording import choosing

_DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16}
_MOST_ROWS, _SAMPLED_ROWS = 80, 16
_CODE_ALLOWANCE = 0.03  # a value at the border between two codes of a KV cache may get the other


def _narrow_problem(device: Device, problem: Problem) -> tuple[torch.dtype, Callable[..., Pairs]]:
    """Returns a problem of the self-test with the same kernels. A linear layer's keeps its K."""
    kernel = device.manifest.kernels.get(problem.kernels) or first_of(device, problem.kernels)
    keys: Any = kernel.variant
    dtype, rows = _DTYPES[keys["dtype"]], min(problem.rows, _MOST_ROWS)
    if kernel.op == "narrow_prefill":
        return dtype, attention.latent_attention
    if kernel.family == "attention":
        phase: Any = {"decode": problem.op == "decode", "stored_as": problem.variant or None}
        return dtype, partial(attention.paged_attention, head_size=keys["head"], **phase)
    stored = {
        "weight_format": WEIGHT_FORMATS.get(keys.get("format")),
        "group_size": keys.get("group"),
    }
    if "expert" in problem.op:
        tokens = _MOST_ROWS if kernel.op == "tiled" else 1
        return dtype, partial(moe.routed_experts, tokens=tokens, **stored)
    shape: Any = {"rows": rows, "k": problem.sizes[1] + -problem.sizes[1] % 256}
    if kernel.op == "gemv":
        return dtype, partial(gemm.quantized, **stored, **shape)
    return dtype, partial(gemm.dense if kernel.op == "dense_gemv" else gemm.w8a8, **shape)


@functools.cache
def _against_reference(device: Device, problem: Problem, choice: Choice) -> str | None:
    dtype, pairs = _narrow_problem(device, problem)
    ops = {problem.op, problem.op.removeprefix("fused ")}
    allowance = _CODE_ALLOWANCE if problem.op in ("prefill", "decode") and problem.variant else 0
    check = checks.Check("tuning", choice.kernel, dtype, partial(pairs, dtype), allowance=allowance)
    with choosing(lambda one: choice if one.op in ops and one.kernels == problem.kernels else None):
        return checks.run(check).problem


def _sampled(result: Any) -> Iterator[Tensor]:
    """Yields some rows of each tensor that an op has returned, the last row among them."""
    if isinstance(result, tuple):
        for part in result:
            yield from _sampled(part)
    elif isinstance(result, DeferredNorm):
        # Another tiling adds up the squares in other parts.
        squares = result.squares[:, : result.square_count].sum(1, keepdim=True)
        yield from _sampled((result.scaled, squares))
    elif result is not None:
        rows = result.flatten(1)
        yield torch.cat([rows[:: len(rows) // _SAMPLED_ROWS + 1], rows[-1:]]).cpu()


def fault(problem: Problem, choice: Choice, call: Callable[[], Any]) -> str | None:
    """Returns what is wrong with the results of `choice`, if anything. `call` is a layer's."""
    if found := _against_reference(current_device(), problem, choice):
        return f"against the reference, {found}"
    results = []
    for plan in (choice, None):
        with choosing({problem: plan}.get):
            # The next call gets the same memory, where an earlier answer would hide a gap.
            tree_leaves(call())[0].fill_(torch.nan)
            results.append(list(_sampled(call())))
    dtype = results[0][0].dtype
    # Each of the two plans has its own rounding error.
    allowance = 4 * torch.finfo(dtype).eps
    check = checks.Check(
        "tuning", choice.kernel, dtype, lambda: zip(*results, strict=True), allowance=allowance
    )
    found = checks.run(check).problem
    return found and f"against the default plan, {found}"
