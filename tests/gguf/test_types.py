"""Types without kernels keep their accuracy, on blocks that llama-quantize has written."""

import gguf
import numpy as np
import pytest
import torch

from tests.support import gguf_files
from tests.support.marks import cases
from vllm_arc.gguf import dialects
from vllm_arc.ops import quantized_linear, reference
from vllm_arc.quantization import ggml_types
from vllm_arc.quantization.gguf_sizes import sizes_of

pytestmark = pytest.mark.usefixtures("main_device")

TENSOR = "blk.0.ffn_gate.weight"


def file_with(kind, llama, directory):
    """Returns a Q8_0 file with one tensor of the type `kind`."""
    keys, tensors, _ = llama
    importances = gguf_files.importances(directory / "imatrix.gguf", tensors)
    options = "--imatrix", importances, "--tensor-type", f"{TENSOR}={kind.lower()}"
    source = gguf_files.write(directory / "model.gguf", keys, tensors)
    return gguf_files.quantized(source, "Q8_0", *options)


@pytest.fixture(scope="module")
def mixed(llama, tmp_path_factory):
    return file_with("Q2_K", llama, tmp_path_factory.mktemp("types"))


def on_the_card(weight, device):
    packed = quantized_linear.pack(weight.map(lambda t: t.to(device.torch_device)), torch.float16)
    return quantized_linear.dequantize(packed).float().cpu()


# llama-quantize takes up to half a minute to prepare the tables of these.
@pytest.mark.parametrize(
    "kind", cases(ggml_types.CONVERTED, ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S"))
)
def test_a_conversion_adds_little_to_the_types_own_error(kind, llama, tmp_path, main_device):
    path = file_with(kind, llama, tmp_path)
    tensor = dialects.read(path).tensors[TENSOR]
    stored_as, values = gguf_files.stored(path)[TENSOR]
    assert stored_as == tensor.type == kind
    weight = ggml_types.read(kind, tensor.data.to(main_device.torch_device))
    own = (values - llama[1][TENSOR]).square().mean()
    added = (on_the_card(weight, main_device) - values).square().mean()
    print(f"{kind} as {weight.format.name} adds {added / own:.2%}")
    assert added <= 0.1 * own


def test_pieces_give_what_the_whole_gives(mixed, monkeypatch):
    data = dialects.read(mixed).tensors[TENSOR].data
    whole = reference.dequantize(ggml_types.read("Q2_K", data))
    monkeypatch.setattr(ggml_types, "_BYTES_IN_A_PIECE", 1000)
    assert torch.equal(reference.dequantize(ggml_types.read("Q2_K", data)), whole)


def test_blocks_of_zeros_stay_zeros():
    for kind in ggml_types.CONVERTED:
        _, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        weight = ggml_types.read(kind, torch.zeros(2, size, dtype=torch.uint8))
        assert not reference.dequantize(weight).any()


def test_every_type_that_the_library_decodes_is_served():
    decoded = {kind.name for kind in gguf.quants._type_traits} - {"BF16"}
    assert decoded == ggml_types.FORMATS.keys()


def test_nvfp4_keeps_its_values_and_its_scale(llama, tmp_path, main_device):
    keys, tensors, _ = llama
    kind, module = gguf.GGMLQuantizationType.NVFP4, "blk.0.ffn_up"
    blocks = np.random.default_rng(0).integers(0, 256, (512, 4, 36), dtype=np.uint8)
    blocks[..., :4] %= 100
    blocks = blocks.reshape(512, -1)
    changed = {f"{module}.weight": (blocks, kind), f"{module}.scale": torch.tensor([0.125])}
    changed[f"{module}.input_scale"] = torch.ones(1)
    file = dialects.read(gguf_files.write(tmp_path / "model.gguf", keys, tensors | changed))
    assert sizes_of(file).types["NVFP4"] == 1
    tensor = file.tensors[f"{module}.weight"]
    found = on_the_card(ggml_types.read("NVFP4", tensor.data, tensor.scale), main_device)
    assert torch.equal(found, torch.from_numpy(gguf.dequantize(blocks, kind)) / 8)


def test_the_fit_check_counts_and_names_the_cost(mixed):
    from vllm import EngineArgs

    from vllm_arc.config import sizing

    sizes = sizes_of(dialects.read(mixed))
    assert sizes.converted == {"Q2_K": 1}
    config = EngineArgs(str(mixed), max_model_len=64).create_engine_config()
    assert sizing.footprint(config).weight_bytes == pytest.approx(sizes.on_card, abs=2)
    assert sizes.added == 512 * 256 * (ggml_types.Q4_K.stored_bits - 2.625) / 8
    with pytest.raises(ValueError, match=r"Q8_0.gguf does not fit.*1 Q2_K tensors to Q4_K.* MiB"):
        sizing.check_fit(config, "a card", sizes.in_file, sizes.in_file)
