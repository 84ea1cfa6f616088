"""Quantized KV caches in the engine, against Transformers with the same rounding of its cache."""

import pytest
import torch
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.llama import modeling_llama
from transformers.models.qwen3 import modeling_qwen3
from transformers.models.qwen3_5 import modeling_qwen3_5

from tests.support.checkpoints import compressed, editing
from tests.support.engines import (
    engine,
    generate,
    model_runner,
    random_prompts,
    tiny_model,
)
from tests.support.marks import slow
from tests.support.parity import ask, assert_parity, errors
from vllm_arc.ops import reference
from vllm_arc.ops.kv_cache_formats import KVCacheFormat

pytestmark = pytest.mark.usefixtures("main_device")

PROMPTS = random_prompts(3, 12, 90)
ALL_LAYERS = {"additional_config": {"turboquant_boundary_layers": 0}}


@pytest.fixture
def rounding(monkeypatch):
    """Makes Transformers round keys and values as a cache does, in layers that have a format."""
    kv_formats = {}
    for module in (modeling_llama, modeling_qwen3, modeling_qwen3_5, modeling_gpt_oss):

        def attend(layer, q, k, v, *args, plain=module.eager_attention_forward, **kwargs):
            if kv_format := kv_formats.get(layer.layer_idx):
                k, v = reference.as_cached(k, v, kv_format).chunk(2, -1)
            return plain(layer, q, k, v, *args, **kwargs)

        monkeypatch.setattr(module, "eager_attention_forward", attend)
    return kv_formats


def assert_rounds_alike(llm, oracle, kv_formats, chosen):
    """The engine's 16-bit error moves a few values across the border between two codes. That must
    stay well below the effect of the rounding itself."""
    replies = ask(llm, PROMPTS)
    plain = errors(replies, oracle)
    kv_formats.update(chosen)
    alike = errors(replies, oracle)
    assert alike.mean < plain.mean / 2 and alike.worst.max() < plain.worst.max()


@pytest.mark.parametrize(
    ("family", "name", "layers", "slot_bytes", "options"),
    [
        slow("gpt-oss", "fp8_e5m2", [0, 1], 128, {}),
        ("gpt-oss", "turboquant_k3v4_nc", [2, 3], 62, {}),
        slow(
            "qwen3.5",
            "turboquant_4bit_nc",
            [1],
            70,
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
        ),
        ("qwen3.5", "int8_per_token_head", [1], 136, {}),
        ("llama", "turboquant_3bit_nc", [2], 54, {"enforce_eager": True}),
        ("llama", "turboquant_3bit_nc", [0, 1], 54, {"enforce_eager": True, **ALL_LAYERS}),
        slow("gpt-oss", "turboquant_4bit_nc", [0, 1], 70, ALL_LAYERS),
        slow("qwen3", "turboquant_k8v4", [2], 100, {}),
    ],
)
def test_formats(family, name, layers, slot_bytes, options, rounding, tmp_path):
    # vLLM keeps a dense model's first two and last two layers out of TurboQuant.
    count = {"num_hidden_layers": layers[-1] + 3} if layers[0] == 2 else {}
    if family == "gpt-oss":  # every expert is chosen, so that none nearly is
        count |= {
            "num_local_experts": 2,
            "layer_types": ["sliding_attention", "full_attention"] * (3 if count else 1),
        }
    oracle = tiny_model(family, tmp_path, **count)
    with engine(
        tmp_path,
        dtype="float16",
        kv_cache_dtype=name,
        max_num_batched_tokens=64,
        enable_prefix_caching=True,
        **options,
    ) as llm:
        runner = model_runner(llm)
        assert runner.fusion_report.problem is None and runner.cudagraph_manager.problem is None
        assert any(
            line.startswith(f"attention over {name} x{len(layers)}")
            for line in runner.kernel_report.lines()
        )
        layers_by_name = runner.compilation_config.static_forward_context.values()
        caches = [
            layer.kv_cache
            for layer in layers_by_name
            if getattr(layer, "kv_cache_dtype", "") == name
        ]
        assert {cache.shape[3] * cache.element_size() for cache in caches} == {slot_bytes}
        if name.startswith("int8"):  # as fine as the engine's own rounding
            assert_parity(llm, oracle, PROMPTS)
        else:
            assert_rounds_alike(
                llm, oracle, rounding, dict.fromkeys(layers, KVCacheFormat(name, 64))
            )
        first, again = (
            generate(llm, random_prompts(480, seed=7), max_tokens=1, logprobs=0)[0]
            for _ in range(2)
        )
        assert again.num_cached_tokens
        assert first.outputs[0].token_ids == again.outputs[0].token_ids


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_scales_come_from_the_checkpoint(family, rounding, tmp_path):
    """These are small enough for large values to saturate, so ignoring them would show."""
    oracle, scales = tiny_model(family, tmp_path), [(2**-8, 2**-9), (0.5, 2.0)]
    compressed(oracle, tmp_path, "FP8_DYNAMIC")
    scheme = {
        "num_bits": 8,
        "type": "float",
        "strategy": "tensor",
        "symmetric": True,
        "dynamic": False,
    }
    with editing(tmp_path, kv_cache_scheme=scheme) as tensors:
        for layer, pair in enumerate(scales):
            for kind, scale in zip("kv", pair, strict=True):
                tensors[f"model.layers.{layer}.self_attn.{kind}_scale"] = torch.tensor([scale])
    with engine(tmp_path, dtype="float16", kv_cache_dtype="fp8") as llm:
        assert any(
            "the checkpoint's scales" in line for line in model_runner(llm).kernel_report.lines()
        )
        assert_rounds_alike(
            llm,
            oracle,
            rounding,
            {i: KVCacheFormat("fp8", 64, *pair) for i, pair in enumerate(scales)},
        )
    rounding.clear()
    with engine(tmp_path, dtype="float16", enforce_eager=True) as llm:
        assert_parity(llm, oracle, PROMPTS)
