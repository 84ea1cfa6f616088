import pytest
import torch

from vllm_arc.ops import reference
from vllm_arc.ops.quantized_linear import pack, quantized_linear
from vllm_arc.quantization.readers import CheckpointLayout, read

N = 256  # square, so that a row of scales and a column of them could be confused


@pytest.mark.parametrize("shape", [(), (1,), (N,), (N, 1), (1, N), (2, 2)], ids=str)
def test_fp8_scales_in_every_shape(shape, main_device):
    torch.manual_seed(0)
    weight, scales = torch.randn(N, N).to(torch.float8_e4m3fn), 10 ** (4 * torch.rand(shape) - 3)
    per_weight = torch.kron(scales, torch.ones(128, 128)) if shape == (2, 2) else scales.view(-1, 1)
    expected = weight.float() * per_weight
    plain = read({"weight": weight, "weight_scale": scales}, CheckpointLayout(), N, N)
    assert torch.equal(reference.dequantize(plain), expected)
    rows = torch.eye(N, dtype=torch.bfloat16)[[3, 200]]
    assert torch.equal(
        quantized_linear(rows, pack(plain, rows.dtype)), expected.T[[3, 200]].bfloat16()
    )


def test_symmetric_gptq_with_either_stored_zero():
    words, scales = torch.randint(-(2**31), 2**31, (16, 8), dtype=torch.int32), torch.ones(1, 8)
    for stored in (0x77777777, 0x88888888 - 2**32):
        tensors = {"qweight": words, "scales": scales, "qzeros": torch.tensor([[stored]]).int()}
        assert (read(tensors, CheckpointLayout("gptq"), 8, 128).zeros == 8).all()


@pytest.mark.parametrize("group", [16, 32])
def test_nvfp4_in_either_group_size(group):
    scales = torch.rand(2, 64 // group).to(torch.float8_e4m3fn)
    tensors = {"weight": torch.full((2, 32), 0xF1, dtype=torch.uint8), "weight_scale": scales}
    plain = read(tensors | {"weight_scale_2": torch.tensor(0.5)}, CheckpointLayout(), 2, 64)
    values = torch.tensor([0.5, -6.0]).repeat(32)  # the codes 1 and 15
    expected = values * scales.float().repeat_interleave(group, 1) * 0.5
    assert torch.equal(reference.dequantize(plain), expected)
