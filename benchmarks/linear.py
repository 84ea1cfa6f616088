"""Benchmark cases for the linear layers of Llama-3.1-8B."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.cases import DTYPE, Case, Contender, randn
from benchmarks.timing import Call, copies_for, full_size
from vllm_arc.device import current_device
from vllm_arc.ops import gguf_blocks, int8_linear, quantize, reference
from vllm_arc.ops.linear import linear
from vllm_arc.ops.quantized_linear import pack, quantized_linear
from vllm_arc.ops.weight_formats import QuantizedWeight

SHAPES = ((28672, 4096), (4096, 14336), (6144, 4096))
GROUP = 128
Prepare = Callable[[torch.Tensor, QuantizedWeight], Call]


def _ours(x: torch.Tensor, weight: QuantizedWeight) -> Call:
    return partial(quantized_linear, x, pack(weight, DTYPE))


def _dense(x: torch.Tensor, weight: QuantizedWeight) -> Call:
    return partial(torch.nn.functional.linear, x, reference.dequantize(weight).to(DTYPE))


def _scales_and_zeros(scales: torch.Tensor) -> torch.Tensor:
    return torch.stack([scales.T, torch.zeros_like(scales.T)], dim=-1).contiguous()


def _torch_cuda(x: torch.Tensor, weight: QuantizedWeight) -> Call:
    codes, scales = weight.codes, weight.scales
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    return partial(torch._weight_int4pack_mm, x, packed, GROUP, _scales_and_zeros(scales))


def _torch_cpu(x: torch.Tensor, weight: QuantizedWeight) -> Call:
    codes, scales = weight.codes, weight.scales
    packed = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
    return partial(torch._weight_int4pack_mm_for_cpu, x, packed, GROUP, _scales_and_zeros(scales))


def _words(codes: torch.Tensor) -> torch.Tensor:
    """Packs int4 codes [N, K] into int32 [N, K / 8], with the first code in the low bits."""
    return (codes[:, ::2] | codes[:, 1::2] << 4).contiguous().view(torch.int32)


def _onednn(x: torch.Tensor, weight: QuantizedWeight) -> Call:
    codes, scales = weight.codes, weight.scales
    scales = scales.T.contiguous()
    zeros = torch.full_like(scales, 8, dtype=torch.int8)
    multiply = torch._weight_int4pack_mm_with_scales_and_zeros
    return partial(multiply, x, _words(codes), GROUP, scales, zeros)


def _xpu_kernels(x: torch.Tensor, weight: QuantizedWeight) -> Call:
    codes, scales = weight.codes, weight.scales
    importlib.import_module("vllm_xpu_kernels._xpu_C")
    zero = torch.tensor([8], dtype=torch.int8, device=x.device)
    multiply = torch.ops._xpu_C.int4_gemm_w4a16
    return partial(multiply, x, _words(codes).T, None, scales.T.contiguous(), zero, GROUP, None)


_INT4_PEERS: dict[str, dict[str, Prepare]] = {
    "cuda": {"torch int4": _torch_cuda},
    "cpu": {"torch int4": _torch_cpu},
    "xpu": {"oneDNN int4": _onednn, "vllm-xpu-kernels": _xpu_kernels},
}


def quantized_case(scheme: str, rows: int, n: int, k: int) -> Case:
    """Returns a case that is rated against the memory ceiling up to 64 rows, then the GEMM's."""
    device, label = current_device(), scheme.removeprefix("sym_")
    scale_bytes = 4 if scheme == "fp8" else DTYPE.itemsize
    size = n * k // (2 if label == "int4" else 1) + n * k // GROUP * scale_bytes
    decode = rows <= 64

    def contender(prepare: Prepare) -> Contender:
        def calls() -> list[Call]:
            torch.manual_seed(0)
            x, weight = randn(rows, k), quantize.SCHEMES[scheme](randn(n, k, scale=0.02))
            return [prepare(x, weight) for _ in range(copies_for(size) if decode else 2)]

        return calls

    peers = _INT4_PEERS[device.torch_type] if label == "int4" else {}
    others = {name: contender(p) for name, p in (peers if decode else {"F.linear": _dense}).items()}
    work = ("GB/s", size) if decode else ("TFLOP/s", 2 * rows * n * k)
    return Case(f"{label} {rows}x{n}x{k}", *work, contender(_ours), others)


def random_gguf_weight(type_name: str, n: int, k: int) -> QuantizedWeight:
    block = gguf_blocks.TYPES[type_name]
    shape = n, k // block.values * block.bytes
    data = torch.randint(256, shape, dtype=torch.uint8, device=current_device().torch_device)
    return gguf_blocks.read(type_name, data & 0xBF)  # without bit 6, every scale is finite


def gguf_case(type_name: str, rows: int, n: int, k: int) -> Case:
    """Returns a case whose bandwidth counts the bytes that the weight has in a GGUF file."""
    block = gguf_blocks.TYPES[type_name]
    row_bytes = k // block.values * block.bytes

    def calls() -> list[Call]:
        torch.manual_seed(0)
        x, weight = randn(rows, k), random_gguf_weight(type_name, n, k)
        return [_ours(x, weight) for _ in range(copies_for(n * row_bytes) if rows <= 64 else 2)]

    work = ("GB/s", n * row_bytes) if rows <= 64 else ("TFLOP/s", 2 * rows * n * k)
    return Case(f"{type_name.lower()} {rows}x{n}x{k}", *work, calls)


def w8a8_case(rows: int, n: int, k: int) -> Case:
    """Returns a W8A8 case, whose time includes quantizing the activations."""

    def calls() -> list[Call]:
        x, values = randn(rows, k), randn(n, k, scale=30).clamp_(-127, 127).to(torch.int8)
        copies = range(copies_for(n * k))
        weights = (int8_linear.pack(values, randn(n).abs(), None, DTYPE) for _ in copies)
        return [partial(int8_linear.int8_linear, x, weight) for weight in weights]

    work = ("GB/s", n * k) if rows <= 64 else ("TFLOP/s", 2 * rows * n * k)
    return Case(f"w8a8 {rows}x{n}x{k}", *work, calls)


def dense_case(rows: int, n: int, k: int) -> Case:
    size = n * k * DTYPE.itemsize

    def calls(multiply: Callable[..., torch.Tensor]) -> list[Call]:
        torch.manual_seed(0)
        x = randn(rows, k)
        return [partial(multiply, x, randn(n, k)) for _ in range(copies_for(size))]

    peers = {"F.linear": partial(calls, torch.nn.functional.linear)}
    return Case(f"bf16 {rows}x{n}x{k}", "GB/s", size, partial(calls, linear), peers)


def cases() -> Iterator[Case]:
    for n, k in SHAPES:
        yield dense_case(1, n, k)
    for rows in (1, 16, 2048) if full_size() else (1, 16):
        for n, k in SHAPES:
            yield quantized_case("sym_int4", rows, n, k)
    yield dense_case(4, *SHAPES[0])
    yield quantized_case("sym_int8", 1, *SHAPES[0])
    yield quantized_case("fp8", 1, *SHAPES[0])
    yield w8a8_case(1, *SHAPES[0])
    for type_name in ("Q4_K", "Q6_K", "Q8_0", "IQ4_XS"):
        yield gguf_case(type_name, 1, *SHAPES[0])
    yield gguf_case("Q4_K", 16, *SHAPES[0])
