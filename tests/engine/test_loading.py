"""Every tensor and setting of a checkpoint is used, or the load is refused by name."""

import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.engine.test_quantization import WIDTHS, ct, gptq
from tests.support.checkpoints import with_separate_experts
from tests.support.engines import (
    MOE_MODELS,
    SIZES,
    engine,
    generate,
    loaded,
    random_model,
    random_prompts,
    tiny_model,
)
from tests.support.parity import ask, assert_parity

pytestmark = pytest.mark.usefixtures("main_device")

LAYER = "model.layers.1"
ASYMMETRIC = ct("W4A16", others={"v_proj": ("W4A16_ASYM",), "3.up_proj": ("W4A16_ASYM",)})


def eager(directory, **options):
    return engine(directory, **{"dtype": "float16", "enforce_eager": True, **options})


def take_tensors(directory):
    tensors = {n: t.clone() for n, t in load_file(directory / "model.safetensors").items()}
    (directory / "model.safetensors").unlink()
    return tensors


def without(*patterns):
    return lambda tensors: {n: t for n, t in tensors.items() if not any(p in n for p in patterns)}


def with_tensor(name, *shape, value=0.5):
    return lambda tensors: tensors | {name: torch.full(shape, value)}


INT4, GPTQ = "sym_int4", gptq(4, 64, True)
# The family; a writer or a load-time scheme; the change; and what the refusal says.
FAULTS = {
    "norm": ("llama", INT4, without("model.norm"), r"lacks model\.norm\.weight"),
    "embedding": ("qwen3", GPTQ, without("embed_tokens"), "lacks model.embed_tokens.weight"),
    "head": ("qwen3", GPTQ, without("lm_head"), "lacks lm_head.weight"),
    "int8 head": ("qwen3", INT4, without("lm_head"), "lm_head: the checkpoint lacks its weights"),
    "head norm": ("qwen3", GPTQ, without(f"{LAYER}.self_attn.k_norm"), "lacks .*1.*k_norm"),
    "16-bit layer": ("qwen3", None, without(f"{LAYER}.mlp.down"), "lacks .*1.mlp.down_proj"),
    "16-bit part": ("llama", None, without(f"{LAYER}.self_attn.k_proj"), "lacks .*1.*k_proj.w"),
    "bias part": ("qwen2", INT4, without(f"{LAYER}.self_attn.v_proj.bias"), "lacks .*v_proj.bias"),
    "sinks": ("gpt-oss", INT4, without(f"{LAYER}.self_attn.sinks"), "lacks .*1.*sinks"),
    "buffer": ("gemma4", None, without(f"{LAYER}.layer_scalar"), "lacks .*1.layer_scalar"),
    "delta rule": ("qwen3.5", INT4, without("0.linear_attn.in_proj_z"), "weights of in_proj_z"),
    "convolution": ("qwen3.5", INT4, without("0.linear_attn.conv1d"), "lacks .*conv1d"),
    "zero points": ("qwen3", ASYMMETRIC, without("zero_point"), "weight_zero_point of v_proj"),
    "an expert's zero points": (
        *("qwen3-moe", ASYMMETRIC, without("3.up_proj.weight_zero_point")),
        "weight_zero_point of expert 3's up",
    ),
    "extra bias": (
        *("qwen3", GPTQ, with_tensor(f"{LAYER}.mlp.down_proj.bias", 256)),
        "would not use .*1.mlp.down_proj.bias",
    ),
    "extra bias of the head": (
        *("qwen3", None, with_tensor("lm_head.bias", 512)),
        "would not use lm_head.bias",
    ),
    "extra norm": (
        *("gpt-oss", None, with_tensor(f"{LAYER}.self_attn.q_norm.weight", 64)),
        "1.self_attn.q_norm.weight",
    ),
    "extra layer": (
        *("qwen3", INT4, with_tensor("model.layers.2.input_layernorm.weight", 256)),
        "no place for model.layers.2.input_layernorm.weight",
    ),
    "extra scale": (
        *("qwen3", INT4, with_tensor(f"{LAYER}.mlp.down_proj.weight_scale", 1)),
        "down_proj: its weight_scale does not belong",
    ),
    "larger than the config": (
        *("qwen3", None, with_tensor(f"{LAYER}.mlp.up_proj.weight", 448, 256)),
        "smaller shape for .*1.mlp.up_proj.weight",
    ),
    "smaller than the config": (
        *("llama", None, with_tensor(f"{LAYER}.mlp.up_proj.weight", 320, 256)),
        "no place for .*1.mlp.up_proj.weight in that shape",
    ),
}


def write(family, writer, directory):
    model = tiny_model(family, directory, **WIDTHS)
    if callable(writer) and family in MOE_MODELS:
        return with_separate_experts(writer, model, directory)
    if callable(writer):
        writer(model, directory)
    return model


@pytest.mark.parametrize("name", FAULTS)
def test_a_tensor_that_is_lacking_or_left_over_is_named(name, tmp_path):
    family, writer, change, message = FAULTS[name]
    write(family, writer, tmp_path)
    save_file(change(take_tensors(tmp_path)), tmp_path / "model.safetensors")
    with (
        pytest.raises(ValueError, match=f"vllm-arc cannot load .*{message}"),
        loaded(tmp_path, quantization=None if callable(writer) else writer),
    ):
        pass


def test_tensors_that_are_known_to_be_spare(tmp_path):
    oracle = write("qwen2", GPTQ, tmp_path)
    tensors = take_tensors(tmp_path)
    tensors |= {
        f"{LAYER}.mlp.down_proj.bias": torch.zeros(256),  # as AutoGPTQ writes them
        f"{LAYER}.self_attn.rotary_emb.inv_freq": torch.ones(32),
        f"{LAYER}.self_attn.k_scale": torch.ones(1),
        "lm_head.weight": tensors["model.embed_tokens.weight"].clone(),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    with eager(tmp_path) as llm:
        assert_parity(llm, oracle, random_prompts(9), new_tokens=2)


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_no_order_of_tensors_or_files_changes_the_result(suffix, tmp_path):
    oracle, prompts = write("qwen3-moe", ASYMMETRIC, tmp_path), random_prompts(20)
    with eager(tmp_path) as llm:
        assert_parity(llm, oracle, prompts, new_tokens=2)
        expected = ask(llm, prompts, new_tokens=2)
    tensors = list(take_tensors(tmp_path).items())
    random.Random(0).shuffle(tensors)
    save = save_file if suffix == "safetensors" else torch.save
    for index in range(5):  # each file repeats the first tensor
        save(dict(tensors[:1] + tensors[index::5]), tmp_path / f"model-{index}.{suffix}")
    with eager(tmp_path) as llm:
        assert ask(llm, prompts, new_tokens=2) == expected
    save({"model.norm.weight": torch.ones(256)}, tmp_path / f"model-5.{suffix}")
    with pytest.raises(ValueError, match=r"different values of model\.norm"), eager(tmp_path):
        pass


def test_sharded_state_is_saved_whole_or_refused(tmp_path):
    oracle, saved = tiny_model("qwen3", tmp_path), tmp_path / "saved"
    saved.mkdir()
    with eager(tmp_path, quantization=INT4) as llm:
        with pytest.raises(ValueError, match=r"does not serve save_sharded_state.*int4 linear"):
            llm.llm_engine.engine_core.save_sharded_state(str(saved))
        with pytest.raises(ValueError, match="does not serve reload_weights"):
            llm.collective_rpc("reload_weights")
        assert not list(saved.iterdir())
        assert generate(llm, [[5]], max_tokens=2)[0].outputs[0].finish_reason == "length"
    with eager(tmp_path) as llm:
        llm.llm_engine.engine_core.save_sharded_state(str(saved))
    oracle.config.save_pretrained(saved)
    with eager(saved, load_format="sharded_state") as llm:
        assert_parity(llm, oracle, random_prompts(9), new_tokens=2)


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **parameters}}


ORIGINAL = {"original_max_position_embeddings": 32}
YARN = {"factor": 16.0, **ORIGINAL}
LONGROPE = {"short_factor": [1.0] * 32, "long_factor": [1 + i / 4 for i in range(32)], **YARN}
WINDOW = {"use_sliding_window": True, "sliding_window": 24}
# The prompt of 150 tokens is far beyond each one's original length or window.
SETTINGS = {
    "ministral3": (
        "ministral3",
        rope("yarn", **YARN, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1),
    ),
    "llama3": ("llama", rope("llama3", **YARN, low_freq_factor=1.0, high_freq_factor=4.0)),
    "longrope": ("llama", rope("longrope", **LONGROPE)),
    "yarn": ("qwen3", rope("yarn", **YARN, attention_factor=1.4, beta_fast=8.0)),
    "linear": ("mistral", rope("linear", factor=4.0)),
    "dynamic": ("mistral", rope("dynamic", factor=4.0)),
    "MLA without interleaving": ("deepseek-v3", {"rope_interleave": False}),
    "MLA with yarn": ("deepseek-v3", rope("yarn", **YARN, mscale=0.8, mscale_all_dim=1.1)),
    "window": ("qwen3", {**WINDOW, "max_window_layers": 0}),
    "window of experts": ("qwen3-moe", WINDOW),
    "soft caps": ("gemma3", {"final_logit_softcapping": 2.0}),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings_beyond_the_original_context(name, tmp_path):
    family, changes = SETTINGS[name]
    if family == "ministral3":
        oracle = random_model(transformers.Ministral3Config(**SIZES, **changes), tmp_path)
    else:
        oracle = tiny_model(family, tmp_path, **changes)
    dtype = "bfloat16" if family == "gemma3" else "float16"
    with eager(tmp_path, dtype=dtype, enforce_eager=name != "ministral3") as llm:
        assert_parity(llm, oracle, random_prompts(150), new_tokens=4)


@pytest.mark.parametrize(
    "changes", [rope("yarn", **YARN, attention_factor=1.4), rope("linear", factor=4.0)]
)
def test_a_setting_that_vllm_would_pass_over_is_refused(changes, tmp_path):
    tiny_model("deepseek-v3", tmp_path, **changes)
    with pytest.raises(ValueError, match="does not serve latent attention with"), eager(tmp_path):
        pass


def test_dynamic_rope_has_one_base_for_every_request(tmp_path):
    changes = {**rope("dynamic", factor=4.0), "max_position_embeddings": 64}
    oracle = tiny_model("llama", tmp_path, **changes)
    with eager(tmp_path, max_model_len=154, enable_prefix_caching=False) as llm:
        long, short = random_prompts(150, 9)
        assert_parity(llm, oracle, [long], new_tokens=4)
        alone, beside = ask(llm, [short], 4)[0], ask(llm, [long, short], 4)[1]
    assert beside.rows[7] == pytest.approx(alone.rows[7], abs=0.02)
