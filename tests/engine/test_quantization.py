"""Checkpoints in every format against Transformers on the dequantized weights. vLLM's compiled
extensions are not installed, so a CUDA-only operation would fail here."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import checkpoints
from tests.support.checkpoints import (
    auto_round,
    block_fp8,
    compressed,
    editing,
    modelopt,
    quark,
    vllm_packed,
)
from tests.support.engines import (
    engine,
    generate,
    loaded,
    model_runner,
    quantized_like_the_engine,
    random_prompts,
    tiny_model,
)
from tests.support.marks import cases
from tests.support.parity import ask, assert_parity, errors
from vllm_arc.ops import quantize, reference
from vllm_arc.quantization import linear_method

pytestmark = pytest.mark.usefixtures("main_device")

# Enough tokens for torch.matmul, then decodes of two rows and one.
PROMPTS = random_prompts(5, 300)
WIDTHS = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4}
CHANNEL = {"strategy": "channel", "group_size": None}


def gptq(bits, group_size, symmetric, layout="gptq", **options):
    settings = {"bits": bits, "group_size": group_size, "symmetric": symmetric}
    return partial(vllm_packed, layout=layout, **settings, **options)


def ct(preset, **options):
    return partial(compressed, preset=preset, **options)


def rounded(layout, **settings):
    return partial(auto_round, layout=layout, **settings)


MIXED_BITS = {
    "model.layers.0.self_attn.k_proj": {"bits": 8, "group_size": 32},
    "model.layers.1.mlp.down_proj": {"bits": 16},
    "lm_head": {"bits": 4},
}
# The writer, and what must then serve the linear layers.
FORMATS = {
    "gptq-4-g128": (gptq(4, 128, True), {"int4", "16-bit"}),
    "gptq-4-g32-zeros-lm-head": (gptq(4, 32, False, keep=()), {"int4"}),
    "gptq-8-channel": (gptq(8, -1, True), {"int8", "16-bit"}),
    "gptq-v2-8-g64-zeros": (gptq(8, 64, False, "gptq_v2"), {"int8", "16-bit"}),
    "awq-4-g64-some-16-bit": (
        gptq(4, 64, False, "awq", keep=("lm_head", "0.mlp.down_proj", "v_proj")),
        {"int4", "16-bit", "int4 + 16-bit"},
    ),
    "auto-round-mixed": (
        rounded("auto_round", scheme="W4A16", layer_config=MIXED_BITS),
        {"int4", "16-bit", "int4 + int8"},
    ),
    "auto-round-zeros": (rounded("auto_round", sym=False, group_size=32), {"int4", "16-bit"}),
    "auto-round-8": (rounded("auto_round", bits=8), {"int8", "16-bit"}),
    "auto-round-as-gptq": (rounded("auto_gptq", group_size=64), {"int4", "16-bit"}),
    "auto-round-as-awq": (rounded("auto_awq", sym=False), {"int4", "16-bit"}),
    "ct-w4a16-lm-head": (ct("W4A16", ignore=()), {"int4"}),
    "ct-w4a16-g32-zeros": (
        ct("W4A16_ASYM", weights={"group_size": 32}, ignore=("lm_head", "re:.*o_proj")),
        {"int4", "16-bit"},
    ),
    # Zero points on one part alone, whichever comes first in the file; and parts of other formats.
    "ct-mixed-parts": (
        ct(
            "W4A16",
            ignore=("lm_head", "re:.*1.self_attn.q_proj"),
            others={
                "0.self_attn.k_proj": ("W4A16_ASYM",),
                "1.self_attn.v_proj": ("W4A16_ASYM",),
                "0.mlp.up_proj": ("W4A16_ASYM",),
                "1.mlp.gate_proj": ("W8A16",),
            },
        ),
        {"int4", "16-bit", "16-bit + int4", "int8 + int4"},
    ),
    "ct-w8a16-channel": (ct("W8A16", weights=CHANNEL), {"int8", "16-bit"}),
    "ct-fp8-tensor": (ct("FP8"), {"fp8", "16-bit"}),
    "ct-fp8-channel": (ct("FP8_DYNAMIC"), {"fp8", "16-bit"}),
    "ct-fp8-block": (ct("FP8_BLOCK"), {"fp8", "16-bit"}),
    "fp8-block": (block_fp8, {"fp8", "16-bit"}),
    "ct-mxfp4": (ct("MXFP4A16"), {"mxfp4", "16-bit"}),
    "gptq-act-order": (gptq(4, 64, False, act_order=True), {"int4 act-order", "16-bit"}),
    "ct-act-order": (checkpoints.compressed_in_act_order, {"int4 act-order", "16-bit"}),
    "ct-nvfp4": (ct("NVFP4"), {"nvfp4", "16-bit"}),
    "ct-w4a8": (ct("W4A8"), {"int4", "16-bit"}),
    "ct-w4afp8": (ct("W4AFP8"), {"int4", "16-bit"}),
    "modelopt-nvfp4": (partial(modelopt, algorithm="NVFP4", side_file=True), {"nvfp4", "16-bit"}),
    "modelopt-fp8-block": (partial(modelopt, algorithm="FP8_PB_WO"), {"fp8", "16-bit"}),
    "modelopt-mixed": (partial(modelopt, algorithm="MIXED_PRECISION"), {"nvfp4", "fp8", "16-bit"}),
    "quark-fp8": (partial(quark, dtype="fp8_e4m3"), {"fp8", "16-bit"}),
    "quark-mxfp4": (partial(quark, dtype="fp4"), {"mxfp4", "16-bit"}),
}


# The layers of the checkpoint that vLLM joins into one.
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# Each of these runs auto-round twice, and "auto-round-mixed" covers most of its reader.
MORE_AUTO_ROUND = ("auto-round-zeros", "auto-round-8", "auto-round-as-gptq", "auto-round-as-awq")
# Past its reader, a checkpoint is one of our weight formats. These cover each of those, zero
# points, a quantized head, and fused layers whose parts differ.
END_TO_END = (
    "gptq-4-g32-zeros-lm-head",
    "gptq-v2-8-g64-zeros",
    "ct-mixed-parts",
    "fp8-block",
    "ct-mxfp4",
    "gptq-act-order",
)


def linear_kinds(runner):
    served = (what for what, _, _ in runner.kernel_report.counts)
    return {what.removesuffix(" linear") for what in served if what.endswith(" linear")}


def write_format(name, directory):
    """Returns the model that the checkpoint stands for."""
    # Llama runs through vLLM's Transformers backend, Qwen3 in vLLM's own code.
    family = "llama" if list(FORMATS).index(name) % 3 == 1 else "qwen3"
    oracle = tiny_model(family, directory, **WIDTHS)
    FORMATS[name][0](oracle, directory)
    return oracle


@pytest.mark.parametrize("name", cases(FORMATS, slow_ones=MORE_AUTO_ROUND))
def test_every_weight_is_read_as_its_tool_dequantizes_it(name, tmp_path, main_device):
    expected = dict(checkpoints.linear_layers(write_format(name, tmp_path), keep=()))
    with loaded(tmp_path) as runner, torch.inference_mode():
        assert linear_kinds(runner) == FORMATS[name][1]
        for path, layer in runner.get_model().named_modules():
            last = path.rpartition(".")[2]
            if not last.endswith(("_proj", "lm_head")):
                continue
            parts = (path.removesuffix(last) + part for part in FUSED.get(last, [last]))
            weight = torch.cat([expected.pop(part).weight for part in parts])  # [N, K]
            identity = torch.eye(weight.shape[1], dtype=torch.half, device=main_device.torch_device)
            actual = layer.quant_method.apply(layer, identity).T.cpu().float()
            # A scale and a weight are each rounded to fp16.
            torch.testing.assert_close(
                actual, weight, rtol=2**-9, atol=2**-20, msg=lambda m, p=path: f"{p}: {m}"
            )
    assert not expected


@pytest.mark.parametrize("name", cases(FORMATS, slow_ones=FORMATS.keys() - END_TO_END))
def test_formats(name, tmp_path):
    oracle = write_format(name, tmp_path)
    with engine(tmp_path, dtype="float16") as llm:
        assert linear_kinds(model_runner(llm)) == FORMATS[name][1]
        assert_parity(llm, oracle, PROMPTS)


@pytest.mark.parametrize("input_scale", [None, 8 / 127], ids=["dynamic", "static"])
def test_w8a8(input_scale, tmp_path):
    """Rounding activations is chaotic, so the engine is held to the size of the noise that the
    same rounding adds to Transformers."""
    oracle = tiny_model("qwen2", tmp_path, **WIDTHS, tie_word_embeddings=False)
    static = {"dynamic": False, "strategy": "tensor"} if input_scale else None
    compressed(oracle, tmp_path, "W8A8", inputs=static)
    ids = torch.tensor(PROMPTS[1:])
    with engine(tmp_path, dtype="float16") as llm, torch.no_grad():
        assert linear_kinds(model_runner(llm)) == {"W8A8", "16-bit"}
        exact = oracle(ids).logits.log_softmax(-1)
        for _, layer in checkpoints.linear_layers(oracle):
            layer.register_forward_pre_hook(lambda _, x: reference.quantize_rows(x[0], input_scale))
        moved = (oracle(ids).logits.log_softmax(-1) - exact).abs()
        noise = float(moved.mean())
        print(f"rounding alone: {noise:.4f}")
        found = errors(ask(llm, PROMPTS), oracle)
        assert found.mean <= noise and found.worst.max() <= 2 * moved.max()


@pytest.mark.parametrize(
    ("scheme", "family", "lm_head", "head"),
    [
        ("sym_int4", "qwen2", None, "16-bit"),  # tied to the embedding
        ("sym_int4", "qwen2", True, "int4"),
        ("sym_int4", "qwen3", False, "16-bit"),
        ("sym_int8", "qwen3", True, "int8"),
        ("fp8", "mistral", None, "int8"),
    ],
)
def test_quantizing_while_loading(scheme, family, lm_head, head, tmp_path, capfd, monkeypatch):
    # vLLM pads this vocabulary, and the head is quantized in several pieces.
    monkeypatch.setattr(quantize, "_VALUES_IN_A_PIECE", 1 << 16)
    model = tiny_model(family, tmp_path, vocab_size=531)
    oracle = quantized_like_the_engine(model, scheme, lm_head)
    given = {} if lm_head is None else {"quantize_lm_head": lm_head}
    with engine(tmp_path, dtype="float16", quantization=scheme, additional_config=given) as llm:
        assert linear_kinds(model_runner(llm)) == {scheme.removeprefix("sym_"), head}
        assert_parity(llm, oracle, PROMPTS)
    layers = 8 + (head != "16-bit")
    assert f"Packing layers: 100%|██████████| {layers}/{layers}" in capfd.readouterr().err


def test_dummy_weights(tmp_path):
    tiny_model("qwen3", tmp_path)
    with engine(tmp_path, dtype="float16", quantization="sym_int4", load_format="dummy") as llm:
        reply = generate(llm, PROMPTS[:1], max_tokens=2, logprobs=0)[0].outputs[0]
        assert "int4" in linear_kinds(model_runner(llm)) and -20 < reply.cumulative_logprob < 0


@pytest.mark.parametrize("packed", [False, True], ids=["quantizing", "repacking"])
def test_loading_holds_one_layer_at_a_time(packed, tmp_path, monkeypatch):
    model = tiny_model("qwen3", tmp_path, num_hidden_layers=12)
    if packed:
        gptq(4, 64, True)(model, tmp_path)
    methods, max_open = set(), 0
    receive = linear_method.QuantizedLinearMethod._receive

    def watched(self, *arguments):
        nonlocal max_open
        receive(self, *arguments)
        methods.add(self)
        max_open = max(max_open, sum(bool(m._tensors) for m in methods))

    monkeypatch.setattr(linear_method.QuantizedLinearMethod, "_receive", watched)
    with loaded(tmp_path, quantization=None if packed else "sym_int4") as runner:
        left = sum(p.numel() for n, p in runner.model.named_parameters() if "proj" in n)
    # The four linear layers of a decoder layer wait for its end.
    assert len(methods) == 48 + (not packed) and max_open == 4 and left == 0
    assert not any(m._tensors for m in methods)


DOWN = "model.layers.1.mlp.down_proj"


def truncated(directory):
    path = directory / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-5000])


def changed(change):
    def damage(directory):
        with editing(directory) as tensors:
            change(tensors)

    return damage


def replaced(name, change):
    return changed(lambda t: t.update({f"{DOWN}.{name}": change(t[f"{DOWN}.{name}"])}))


DAMAGE = {
    r"model\.safetensors is truncated.*download it again": truncated,
    "down_proj: the checkpoint lacks its scales": changed(lambda t: t.pop(f"{DOWN}.scales")),
    "qkv_proj: the checkpoint lacks its weights": changed(
        lambda t: [t.pop(name) for name in list(t) if "1.self_attn.k_proj" in name]
    ),
    "down_proj: its qweight .* does not hold 448 values": replaced("qweight", lambda t: t[:-3]),
    "down_proj: its scales is": replaced("scales", lambda t: t[:, 1:]),
    "down_proj: its scales are not all finite": replaced("scales", lambda t: t / 0),
    "down_proj: its g_idx does not put": replaced("g_idx", lambda t: t.flip(0) + 1),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_is_named(message, tmp_path):
    gptq(4, 64, True)(tiny_model("qwen3", tmp_path), tmp_path)
    DAMAGE[message](tmp_path)
    with pytest.raises(ValueError, match=message), loaded(tmp_path):
        pass


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("gptq-act-order", "g_idx"),
        ("ct-act-order", "weight_g_idx"),
        ("modelopt-nvfp4", "weight_scale_2"),
    ],
)
def test_a_tensor_that_only_one_format_needs_is_missed(name, tensor, tmp_path):
    write_format(name, tmp_path)
    weights = load_file(path := tmp_path / "model.safetensors")
    save_file({key: t.clone() for key, t in weights.items() if key != f"{DOWN}.{tensor}"}, path)
    with pytest.raises(ValueError, match=f"down_proj: .* lacks its {tensor}"), loaded(tmp_path):
        pass


@pytest.mark.parametrize("name", ["modelopt_fp4", "quark"])
def test_a_tools_name_does_not_quantize_a_16_bit_model(name, tmp_path):
    from vllm import EngineArgs

    tiny_model("qwen3", tmp_path)
    with pytest.raises(ValueError, match=f"{name} is for a checkpoint that.*sym_int4"):
        EngineArgs(str(tmp_path), quantization=name).create_engine_config()


def test_quarks_scales_for_the_kv_cache(tmp_path):
    write_format("quark-fp8", tmp_path)
    with loaded(tmp_path, kv_cache_dtype="fp8") as runner:
        layers = runner.vllm_config.compilation_config.static_forward_context.values()
        assert {(one._k_scale_float, one._v_scale_float) for one in layers} == {(0.25, 0.5)}


def test_experts_in_act_order_are_refused_before_their_weights_load(tmp_path):
    tiny_model("qwen3-moe", tmp_path)
    with editing(tmp_path, quant_method="gptq", bits=4, group_size=32, desc_act=True) as tensors:
        tensors.clear()
    with pytest.raises(ValueError, match=r"act-order .* in experts\. Use a"), loaded(tmp_path):
        pass


def scheme(weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = {"format": "int-quantized", "config_groups": {"all": group}}
    return {"quant_method": "compressed-tensors", **config}


INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
TOKENS = {**INT8, "strategy": "token", "dynamic": True}
REFUSED = {
    "3-bit weights": {"quant_method": "gptq", "bits": 3, "group_size": 128},
    "gemv format": {"quant_method": "awq", "bits": 4, "version": "gemv"},
    "bitsandbytes": {"quant_method": "bitsandbytes", "load_in_4bit": True},
    "ModelOpt's W4A8_AWQ": {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"},
    "ModelOpt's MXFP8": {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {"lm_head": {"quant_algo": "MXFP8"}},
    },
    "Quark's uint4": {
        "quant_method": "quark",
        "global_quant_config": {"weight": {"dtype": "uint4"}},
    },
    "online rotations": {
        "quant_method": "quark",
        "algo_config": [{"name": "rotation", "r4": True}],
    },
    "W8A8 with zero points": scheme(INT8, {**TOKENS, "symmetric": False}),
}


@pytest.mark.parametrize("named", REFUSED)
def test_other_formats_are_refused_before_loading(named, tmp_path):
    from vllm import EngineArgs

    tiny_model("qwen3", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps({**config, "quantization_config": REFUSED[named]})
    )
    with pytest.raises(ValueError, match=f"vllm-arc .*{named}.* Use a"):
        EngineArgs(str(tmp_path), skip_tokenizer_init=True).create_engine_config()
