"""Linear layers of Llama-3.1-8B."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.cases import DTYPE, Case, Contender, randn
from benchmarks.timing import Call, copies_for
from vllm_arc import device
from vllm_arc.ops import quantize
from vllm_arc.ops.linear import linear
from vllm_arc.ops.quantized_linear import pack, quantized_linear

SHAPES = ((28672, 4096), (4096, 14336), (6144, 4096))
GROUP = 128
Prepare = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], Call]  # of x, codes and scales


def _ours(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> Call:
    return partial(quantized_linear, x, pack(codes, scales, GROUP))


def _scales_and_zeros(scales: torch.Tensor) -> torch.Tensor:
    return torch.stack([scales.T, torch.zeros_like(scales.T)], dim=-1).contiguous()


def _torch_cuda(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> Call:
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    return partial(torch._weight_int4pack_mm, x, packed, GROUP, _scales_and_zeros(scales))


def _torch_cpu(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> Call:
    packed = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
    return partial(torch._weight_int4pack_mm_for_cpu, x, packed, GROUP, _scales_and_zeros(scales))


def _words(codes: torch.Tensor) -> torch.Tensor:
    return (codes[:, ::2] | codes[:, 1::2] << 4).contiguous().view(torch.int32)


def _onednn(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> Call:
    scales = scales.T.contiguous()
    zeros = torch.full_like(scales, 8, dtype=torch.int8)
    multiply = torch._weight_int4pack_mm_with_scales_and_zeros
    return partial(multiply, x, _words(codes), GROUP, scales, zeros)


def _xpu_kernels(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> Call:
    importlib.import_module("vllm_xpu_kernels._xpu_C")
    zero = torch.tensor([8], dtype=torch.int8, device=x.device)
    multiply = torch.ops._xpu_C.int4_gemm_w4a16
    return partial(multiply, x, _words(codes).T, None, scales.T.contiguous(), zero, GROUP, None)


_INT4_PEERS: dict[str, dict[str, Prepare]] = {
    "cuda": {"torch int4": _torch_cuda},
    "cpu": {"torch int4": _torch_cpu},
    "xpu": {"oneDNN int4": _onednn, "vllm-xpu-kernels": _xpu_kernels},
}


def int4_case(rows: int, n: int, k: int) -> Case:
    size = n * k // 2 + n * k // GROUP * DTYPE.itemsize

    def contender(prepare: Prepare) -> Contender:
        def calls() -> list[Call]:
            torch.manual_seed(0)
            x, weight = randn(rows, k), quantize.sym_int4(randn(n, k, scale=0.02), GROUP)
            return [prepare(x, *weight) for _ in range(copies_for(size))]

        return calls

    peers = _INT4_PEERS[device.current().torch_type]
    others = {name: contender(prepare) for name, prepare in peers.items()}
    return Case(f"int4 GEMV {rows}x{n}x{k}", "GB/s", size, contender(_ours), others)


def dense_case(rows: int, n: int, k: int) -> Case:
    size = n * k * DTYPE.itemsize

    def calls(multiply: Callable[..., torch.Tensor]) -> list[Call]:
        torch.manual_seed(0)
        x = randn(rows, k)
        return [partial(multiply, x, randn(n, k)) for _ in range(copies_for(size))]

    peers = {"F.linear": partial(calls, torch.nn.functional.linear)}
    return Case(f"bf16 GEMV {rows}x{n}x{k}", "GB/s", size, partial(calls, linear), peers)


def cases() -> Iterator[Case]:
    for make, rows in ((int4_case, 1), (dense_case, 1), (int4_case, 16), (dense_case, 4)):
        for n, k in SHAPES:
            yield make(rows, n, k)
