"""Self-test problems for what torch provides on the device: its GEMM and graph replay."""

import torch
from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.ops import norm, reference
from vllm_arc.selftest.problems.operands import Pairs, compare, randn, to_device


def library_gemm(dtype: torch.dtype) -> Pairs:
    """Uses a K so long that accumulating in 16 bits would show."""
    x, weight, bias = randn(dtype, 70, 4096), randn(dtype, 96, 4096), randn(dtype, 96)
    yield from compare(current_device().matmul, reference.linear, x, weight, bias)


def graph_replay(dtype: torch.dtype, kind: str | None = None) -> Pairs:
    """Captures and replays a kernel of ours, an elementwise torch op and a library GEMM."""
    x, later, weight = (randn(dtype, rows, 512) for rows in (9, 9, 72))
    x, device_weight, matmul = to_device(x), to_device(weight), current_device().matmul

    def step() -> Tensor:
        return norm.rms_norm(matmul(x + 1, device_weight, None), None, 1e-5)

    with current_device().capturing(kind) as new_graph:
        step()
        result = (graph := new_graph(False)).capture(step)
    x.copy_(later)
    graph.replay()
    yield result, reference.rms_norm(reference.linear(later + 1, weight, None), None, 1e-5)
