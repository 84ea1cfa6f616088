"""Settings that are not served are refused by name, before any weight is read."""

import pytest
import torch
import transformers
from vllm import EngineArgs
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig

from vllm_arc.attention.selection import backend_path


@pytest.fixture
def configure(tmp_path):
    def create(architecture="Qwen3", **options):
        config = getattr(transformers, f"{architecture}Config")(num_hidden_layers=1)
        config.architectures = [f"{architecture}ForCausalLM"]
        config.save_pretrained(tmp_path)
        return EngineArgs(str(tmp_path), skip_tokenizer_init=True, **options).create_engine_config()

    return create


def test_nothing_is_compiled(configure):
    compilation = configure(compilation_config={"mode": 3}).compilation_config
    assert not compilation.mode and not compilation.cudagraph_mode
    assert compilation.backend != "inductor"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"dtype": "float32"}, "float32"),
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype fp8"),
        ({"quantization": "modelopt"}, "modelopt quantization.*sym_int4"),
        ({"quantization": "bitsandbytes"}, "bitsandbytes quantization.*sym_int4"),
        ({"additional_config": {"quantize_lm_head": True}}, "quantize_lm_head"),
        ({"enable_lora": True}, "LoRA"),
        ({"tensor_parallel_size": 2}, "parallelism"),
        ({"cpu_offload_gb": 1}, "offloading"),
        ({"use_fp64_gumbel": True}, "--use-fp64-gumbel"),
        ({"runner": "pooling"}, "embedding"),
        ({"architecture": "Qwen3Moe"}, "mixture-of-experts"),
        (
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
            "speculative decoding",
        ),
    ],
)
def test_refusals(configure, options, named):
    with pytest.raises(ValueError, match=f"vllm-arc does not serve .*{named}"):
        configure(**options)


@pytest.mark.parametrize(
    ("backend", "changes", "message"),
    [
        (None, {"head_size": 20}, "head size 20"),
        (None, {"block_size": 8}, "block size 8"),
        (AttentionBackendEnum.FLASHINFER, {}, "FLASHINFER"),
        (AttentionBackendEnum.TRITON_ATTN, {}, "needs a GPU"),
    ],
)
def test_attention_refusals(backend, changes, message):
    layer = AttentionSelectorConfig(64, torch.float16, "auto", 16)._replace(**changes)
    with pytest.raises(ValueError, match=message):
        backend_path(backend, layer)
