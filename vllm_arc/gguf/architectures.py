"""Rebuilds a model's config.json from a GGUF file's metadata, for each architecture."""

import math
from collections.abc import Callable
from typing import Any

import torch

from vllm_arc.gguf.reader import GgufFile, GgufTensor

Config = dict[str, Any]
_ANOTHER_FORMAT = "Use the model's safetensors checkpoint."
# llama.cpp stores Llama 3's RoPE scaling as one divisor for each frequency. These made them.
_LLAMA3_ROPE = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def layer_count(file: GgufFile) -> int:
    """Returns the number of the model's own layers. The file's MTP layers come after them."""
    return file.get("block_count") - file.get("nextn_predict_layers", 0)


def head_size(file: GgufFile) -> int:
    default = file.get("embedding_length") // file.get("attention.head_count")
    return file.get("attention.key_length", default)


def _largest(value: int | list[int]) -> int:
    return max(value) if isinstance(value, list) else value


def _llama3_rope(file: GgufFile, base: float) -> Config:
    divisors = file.tensor("rope_freqs.weight").floats()
    factor = float(divisors.max())
    low, high, trained = _LLAMA3_ROPE.values()
    turns = trained / (2 * math.pi) * base ** -(torch.arange(len(divisors)) / len(divisors))
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    if not torch.allclose(1 / divisors, kept + (1 - kept) / factor, rtol=1e-3):
        raise file.refusal("its rope_freqs are not Llama 3's RoPE scaling", _ANOTHER_FORMAT)
    return {"rope_type": "llama3", "factor": factor, **_LLAMA3_ROPE}


def _yarn(file: GgufFile) -> Config:
    trained = file.get("rope.scaling.original_context_length", file.get("context_length"))
    rope = {
        "original_max_position_embeddings": trained,
        "beta_fast": file.get("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": file.get("rope.scaling.yarn_beta_slow", 1.0),
        # Files from before this key get what the model was trained with.
        "truncate": file.get("rope.scaling.yarn_truncate", file.architecture != "gpt-oss"),
    }
    if all_dimensions := file.get("rope.scaling.yarn_log_multiplier", 0):
        rope |= {"mscale": 1.0, "mscale_all_dim": all_dimensions}
    if attention := file.get("rope.scaling.yarn_attn_factor", 0):
        rope["attention_factor"] = attention
    return rope


def _rope(file: GgufFile, default_base: float = 1e4) -> Config:
    base = file.get("rope.freq_base", default_base)
    kind = file.get("rope.scaling.type", "linear")
    factor = file.get("rope.scaling.factor", file.get("rope.scale_linear", 0))
    if "rope_freqs.weight" in file.tensors:
        return {"rope_theta": base, **_llama3_rope(file, base)}
    if kind not in ("none", "linear", "yarn"):
        raise file.refusal(f"its RoPE scaling '{kind}' is not served from GGUF", _ANOTHER_FORMAT)
    if kind == "none" or factor in (0, 1):
        return {"rope_theta": base, "rope_type": "default"}
    scaled = {"rope_theta": base, "rope_type": kind, "factor": factor}
    return scaled | _yarn(file) if kind == "yarn" else scaled


def _decoder(file: GgufFile, model_type: str, name: str, **settings: Any) -> Config:
    """Returns what all architectures have, with `settings` on top."""
    heads = file.get("attention.head_count")
    config = {
        "model_type": model_type,
        "architectures": [f"{name}ForCausalLM"],
        "vocab_size": file.tensor("token_embd.weight").shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "max_position_embeddings": file.get("context_length"),
        "num_hidden_layers": layer_count(file),
        "hidden_size": file.get("embedding_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": _largest(file.get("attention.head_count_kv", heads)),
        "head_dim": head_size(file),
        "rms_norm_eps": file.get("attention.layer_norm_rms_epsilon", 1e-6),
        "attention_bias": "blk.0.attn_q.bias" in file.tensors,
    }
    if width := file.get("feed_forward_length", 0):
        config["intermediate_size"] = width[0] if isinstance(width, list) else width
    if "rope_parameters" not in settings:
        config["rope_parameters"] = _rope(file)
    return config | settings


def _in_last_block(file: GgufFile, module: str) -> GgufTensor:
    """A file that holds only an MTP layer has no other block."""
    return file.tensor(f"blk.{file.get('block_count') - 1}.{module}.weight")


def _expert_width(file: GgufFile) -> int:
    return _in_last_block(file, "ffn_gate_exps").shape[1]


def _experts(file: GgufFile) -> Config:
    return {
        "num_experts": file.get("expert_count"),
        "num_experts_per_tok": file.get("expert_used_count"),
        "moe_intermediate_size": _expert_width(file),
    }


def _local_experts(file: GgufFile) -> Config:
    return {
        "num_local_experts": file.get("expert_count"),
        "num_experts_per_tok": file.get("expert_used_count"),
        "intermediate_size": _expert_width(file),
    }


def _layer_types(file: GgufFile, period: int) -> list[str]:
    """By default, the last of every `period` layers has no sliding window."""
    pattern = file.get("attention.sliding_window_pattern", period)
    if not isinstance(pattern, list):
        pattern = [(layer + 1) % pattern for layer in range(layer_count(file))]
    return ["sliding_attention" if slides else "full_attention" for slides in pattern]


def _llama(file: GgufFile) -> Config:
    """Mistral and Mixtral files have this architecture too. They state no sliding window."""
    if file.get("expert_count", 0):
        return _decoder(file, "mixtral", "Mixtral", **_local_experts(file))
    if file.get("embedding_length") % file.get("attention.head_count"):  # Llama's config forbids it
        return _decoder(file, "mistral", "Mistral", sliding_window=None)
    return _decoder(file, "llama", "Llama", mlp_bias="blk.0.ffn_up.bias" in file.tensors)


def _mistral3(file: GgufFile) -> Config:
    if not (beta := file.get("attention.temperature_scale", 0)):
        return _decoder(file, "mistral", "Mistral", sliding_window=None)
    rope = {"mscale": 1.0, "mscale_all_dim": 1.0, **_rope(file), "llama_4_scaling_beta": beta}
    return _decoder(file, "ministral3", "Ministral3", sliding_window=None, rope_parameters=rope)


def _qwen3_moe(file: GgufFile) -> Config:
    return _decoder(file, "qwen3_moe", "Qwen3Moe", norm_topk_prob=True, **_experts(file))


def _qwen35(file: GgufFile) -> Config:
    value_heads = file.get("ssm.time_step_rank")
    settings = {
        "layer_types": [
            "linear_attention" if f"blk.{layer}.ssm_a" in file.tensors else "full_attention"
            for layer in range(layer_count(file))
        ],
        "linear_conv_kernel_dim": file.get("ssm.conv_kernel"),
        "linear_num_key_heads": file.get("ssm.group_count"),
        "linear_key_head_dim": file.get("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": file.get("ssm.inner_size") // value_heads,
        "mamba_ssm_dtype": "float32",
        # On text alone, M-RoPE's three positions are equal, so its sections do not matter.
        "rope_parameters": _rope(file)
        | {"partial_rotary_factor": file.get("rope.dimension_count") / head_size(file)},
    }
    if drafts := file.get("nextn_predict_layers", 0):
        settings["mtp_num_hidden_layers"] = drafts
    if file.architecture == "qwen35":
        return _decoder(file, "qwen3_5_text", "Qwen3_5", **settings)
    settings |= _experts(file)
    settings["shared_expert_intermediate_size"] = _in_last_block(file, "ffn_up_shexp").shape[0]
    return _decoder(file, "qwen3_5_moe_text", "Qwen3_5Moe", **settings)


def _gemma(file: GgufFile, global_rope: Config) -> Config:
    window = file.get("attention.sliding_window", 0)
    local_rope = {"rope_type": "default", "rope_theta": file.get("rope.freq_base_swa", 1e4)}
    return {
        "sliding_window": window or None,
        "layer_types": _layer_types(file, 6 if window else 1),
        "rope_parameters": {"full_attention": global_rope, "sliding_attention": local_rope},
        "final_logit_softcapping": file.get("final_logit_softcapping", 0) or None,
    }


def _gemma3(file: GgufFile) -> Config:
    # No key holds the queries' scale. Only the 27B model, with 62 layers, has one of its own.
    by_width = file.get("embedding_length") // file.get("attention.head_count")
    scalar = by_width if layer_count(file) == 62 else head_size(file)
    settings = _gemma(file, _rope(file, default_base=1e6))
    return _decoder(file, "gemma3_text", "Gemma3", query_pre_attn_scalar=scalar, **settings)


def _gemma4(file: GgufFile) -> Config:
    # The global layers rotate only some pairs. The file gives the others a huge divisor.
    rotated = float((file.tensor("rope_freqs.weight").floats() == 1).float().mean())
    rope = {"rope_type": "proportional", "partial_rotary_factor": rotated}
    settings = _gemma(file, rope | {"rope_theta": file.get("rope.freq_base", 1e6)})
    local, full = map(settings["layer_types"].index, ("sliding_attention", "full_attention"))
    local_size, widths = file.get("attention.key_length_swa"), file.get("feed_forward_length")
    keys = [file.tensor(f"blk.{layer}.attn_k.weight").shape[0] for layer in (local, full)]
    settings |= {
        "head_dim": local_size,
        "global_head_dim": head_size(file),
        "num_key_value_heads": keys[0] // local_size,
        "num_global_key_value_heads": keys[1] // head_size(file),
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in file.tensors,
        "num_kv_shared_layers": file.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": isinstance(widths, list) and widths[-1] == 2 * widths[0],
        "hidden_size_per_layer_input": file.get("embedding_length_per_layer_input", 0),
    }
    if table := file.tensors.get("per_layer_token_embd.weight"):
        settings["vocab_size_per_layer_input"] = table.shape[0]
    if file.get("expert_count", 0):
        settings |= _experts(file) | {"enable_moe_block": True}
        settings["top_k_experts"] = settings.pop("num_experts_per_tok")
    return _decoder(file, "gemma4_text", "Gemma4", **settings)


def _gpt_oss(file: GgufFile) -> Config:
    settings = _local_experts(file) | {"layer_types": _layer_types(file, 2)}
    window = file.get("attention.sliding_window")
    return _decoder(file, "gpt_oss", "GptOss", sliding_window=window, **settings)


# By the value of general.architecture.
ARCHITECTURES: dict[str, Callable[[GgufFile], Config]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen2": lambda file: _decoder(file, "qwen2", "Qwen2"),
    "qwen3": lambda file: _decoder(file, "qwen3", "Qwen3"),
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
}


def config_of(file: GgufFile) -> Config:
    """Returns the model's config. Raises GgufError if such a model is not served."""
    if file.architecture not in ARCHITECTURES:
        raise file.refusal(
            f"its architecture '{file.architecture}' is not served from GGUF",
            f"These are: {', '.join(ARCHITECTURES)}. {_ANOTHER_FORMAT}",
        )
    if not file.get("attention.causal", True):
        raise file.refusal("its attention is not causal", _ANOTHER_FORMAT)
    if any(".hadamard." in key for key in file.metadata):
        raise file.refusal("its weights need a Hadamard rotation", "Use another quantization.")
    return ARCHITECTURES[file.architecture](file)
