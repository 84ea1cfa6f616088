"""What the general rule of `tiny_models` cannot know about an architecture."""

import re

_SLIDING = {"sliding_window": 24}
_ALTERNATING = {
    **_SLIDING,
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
}


def _layers(*kinds, name="layer_types"):
    return {"num_hidden_layers": len(kinds), name: list(kinds)}


_GATED_DELTA = _layers("linear_attention", "full_attention")

# Mechanisms that released checkpoints use but the default configuration leaves off, and sizes that
# depend on each other.
PARTICULARS = {
    "AfmoeForCausalLM": {"mup_enabled": True},
    "CohereForCausalLM": {"use_qk_norm": True},
    "Cohere2MoeForCausalLM": {"num_shared_experts": 1, "expert_selection_fn": "sigmoid"},
    "DoryForCausalLM": {
        **_layers("sliding_attention", "full_attention", "sliding_attention"),
        "n_input_layers": 1,
        "n_output_layers": 1,
        "ngpt_alpha_init": 0.3,
    },
    "FalconH1ForCausalLM": {"mamba_d_ssm": 512},
    "Gemma3ForCausalLM": _ALTERNATING | {"attn_logit_softcapping": None},
    "Gemma3nForCausalLM": {
        **_layers(*_ALTERNATING["layer_types"] * 2),
        "num_kv_shared_layers": 2,
        "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
    },
    "Gemma4ForCausalLM": {
        **_layers(*_ALTERNATING["layer_types"] * 2),
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "head_dim": 32,  # its scores are not scaled, so larger heads would magnify rounding
        "global_head_dim": 64,
    },
    "Glm4MoeForCausalLM": {"use_qk_norm": True, "attention_bias": True},
    "GraniteMoeHybridForCausalLM": _GATED_DELTA,
    "HrmTextForCausalLM": {"num_hidden_layers": 1, "H_cycles": 2, "L_cycles": 1},
    "HunYuanMoEV1ForCausalLM": {"moe_topk": 2},
    "LagunaForCausalLM": _ALTERNATING,
    "Lfm2ForCausalLM": _layers("conv", "full_attention"),
    "Lfm3ForCausalLM": _layers("conv", "sliding_attention", "full_attention"),
    "Lfm2MoeForCausalLM": _layers("conv", "full_attention"),
    "LongcatFlashForCausalLM": {"num_layers": 1, "zero_expert_num": 4},
    "Mamba2ForCausalLM": {"head_dim": 32},
    "NemotronHForCausalLM": {"moe_latent_size": 128},
    "OlmoForCausalLM": {"clip_qkv": 2.0},
    "OlmoHybridForCausalLM": _GATED_DELTA,
    "PhiMoEForCausalLM": {
        "attention_bias": True,
        "lm_head_bias": True,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "original_max_position_embeddings": 256,
            "short_factor": [1 + i / 16 for i in range(32)],
            "long_factor": [1 + i for i in range(32)],
            "short_mscale": 1.25,
            "long_mscale": 1.25,
        },
    },
    "Qwen3NextForCausalLM": _GATED_DELTA,
    "Qwen3_5ForCausalLM": _GATED_DELTA,
    "Qwen3_5MoeForCausalLM": _GATED_DELTA,
    "Qwen4ExpForCausalLM": {
        **_GATED_DELTA,
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 64,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "StableLmForCausalLM": {"use_qkv_bias": True},
    "Starcoder2ForCausalLM": _SLIDING,
    "Zamba2ForCausalLM": _layers("linear_attention", "hybrid", name="layers_block_type")
    | {"num_key_value_heads": 4},
}


def _dory_as_released(name, tensor):
    """Released checkpoints number attention and MLP as two layers, which Transformers reads but
    does not write. Their embeddings have unit length, which vLLM relies on."""
    if name.endswith("embeddings.weight"):
        return name, tensor / tensor.norm(dim=1, keepdim=True)
    if not (found := re.fullmatch(r"(.*layers)\.(\d+)\.(\w+)(.*)", name)):
        return name, tensor
    before, layer, part, after = found.groups()
    second = part in ("mlp", "lambda_2")
    part = {"lambda_1": "attn_alpha", "lambda_2": "mlp_alpha"}.get(part, "mixer")
    return f"{before}.{2 * int(layer) + second}.{part}{after}", tensor


# Turns a tensor that Transformers has saved into that of an equivalent released checkpoint.
AS_RELEASED = {"DoryForCausalLM": _dory_as_released}
