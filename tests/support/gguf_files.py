"""Writes a Transformers model as a GGUF file, and runs llama.cpp's programs on such files.

Names come from the gguf package. tests/gguf/test_llama_cpp.py has llama.cpp itself run what is
written here, so that this writer and our reader cannot share a mistake.
"""

import copy
import json
import re
import subprocess

import gguf
import numpy as np
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.engines import SIZES, VOCABULARY, random_model, tiny_config
from tools import toolchain

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
)
_ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    "ministral3": "mistral3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
}

# The K types need rows of whole blocks of 256.
_WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "beta_fast": 16.0, "beta_slow": 1.0}
_YARN |= {"original_max_position_embeddings": 32}
_GATED_DELTA = {
    **_WIDE,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [6, 5, 5],
    },
}
_GEMMA3_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
    "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
}
_GEMMA4 = {**_WIDE, "final_logit_softcapping": 30.0}
_SMALL_GEMMA4 = {
    "enable_moe_block": False,
    "num_experts": None,
    "top_k_experts": None,
    "moe_intermediate_size": None,
    "attention_k_eq_v": False,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 64,
    "vocab_size_per_layer_input": VOCABULARY,
}
# An entry of tiny_config() or a class of Transformers, and the settings for it.
FAMILIES = {
    "llama": ("llama", {**_WIDE, "rope_parameters": _LLAMA3, "max_position_embeddings": 16384}),
    "mistral": ("mistral", {**_WIDE, "num_attention_heads": 12, "sliding_window": None}),
    "mixtral": ("MixtralConfig", _WIDE),
    "ministral3": (
        "Ministral3Config",
        {
            **_WIDE,
            "max_position_embeddings": 128,
            "rope_parameters": _YARN
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
        },
    ),
    "qwen2": ("qwen2", _WIDE),
    "qwen3": ("qwen3", {**_WIDE, "max_position_embeddings": 128, "rope_parameters": _YARN}),
    "qwen3-moe": ("qwen3-moe", {**_WIDE, "moe_intermediate_size": 256}),
    "qwen3.5": ("qwen3.5", {**_GATED_DELTA, "tie_word_embeddings": True}),
    "qwen3.5-moe": ("qwen3.5-moe", {**_GATED_DELTA, "moe_intermediate_size": 256}),
    "gemma3": ("gemma3", {**_WIDE, "query_pre_attn_scalar": 64, "rope_parameters": _GEMMA3_ROPE}),
    "gemma4-moe": ("gemma4", {**_GEMMA4, "moe_intermediate_size": 96}),
    "gemma4": ("gemma4", {**_GEMMA4, **_SMALL_GEMMA4}),
    "gpt-oss": ("gpt-oss", {"max_position_embeddings": 128, "rope_parameters": _YARN}),
}


def tiny_family(name, directory, **changes):
    family, settings = FAMILIES[name]
    settings = copy.deepcopy(settings) | changes
    if family.endswith("Config"):
        return random_model(getattr(transformers, family)(**SIZES | settings), directory)
    model = random_model(tiny_config(family, **settings), directory)
    if family == "gemma4":  # only this norm scales its scores, which would magnify all rounding
        for layer in model.model.layers:
            layer.self_attn.q_norm.weight.data /= 8
    return model


def run(program, *arguments):
    """Runs one of llama.cpp's programs, and returns its output and its log."""
    command = [toolchain.llama_cpp(program), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout, result.stderr


def _swapped(tensor, dim, *shape):
    """Sees the axis `dim` as [-1, *shape], and swaps the first two axes of `shape`."""
    return tensor.unflatten(dim, (-1, *shape)).transpose(dim + 1, dim + 2).reshape(tensor.shape)


def _tiled(config, name, tensor):
    """llama.cpp's order of a gated delta layer's value heads."""
    keys, size = config.linear_num_key_heads, config.linear_value_head_dim
    ratio = config.linear_num_value_heads // keys
    if "out_proj" in name:
        return _swapped(tensor, 1, keys, ratio, size)
    if re.search(r"in_proj_qkv|in_proj_z|conv1d", name):
        first = len(tensor) - keys * ratio * size
        return torch.cat([tensor[:first], _swapped(tensor[first:], 0, keys, ratio, size)])
    return tensor if "norm" in name else _swapped(tensor, 0, keys, ratio)


def _laid_out(config, name, tensor):
    """Yields the file's tensors that hold `tensor`, with the same values in llama.cpp's order."""
    architecture = _ARCHITECTURES[config.model_type]
    if match := re.fullmatch(r"mtp\.(?:layers\.0\.)?(.*)", name):
        own = {
            "fc.weight": "eh_proj.weight",
            "norm.weight": "shared_head.norm.weight",
            "pre_fc_norm_embedding.weight": "enorm.weight",
            "pre_fc_norm_hidden.weight": "hnorm.weight",
        }
        name = f"model.layers.{config.num_hidden_layers}.{own.get(match[1], match[1])}"
    block = "blk.{}.".format(*re.findall(r"layers\.(\d+)", name) or [0])
    if match := re.search(r"experts\.(gate_up|down)_proj(_bias)?$", name):
        leaf, is_oss = "bias" if match[2] else "weight", architecture == "gpt-oss"
        tensor = tensor.transpose(1, 2) if is_oss and leaf == "weight" else tensor
        if match[1] == "down":
            yield f"{block}ffn_down_exps.{leaf}", tensor
        elif architecture == "gemma4":
            yield f"{block}ffn_gate_up_exps.{leaf}", tensor
        else:
            gate, up = (tensor[:, ::2], tensor[:, 1::2]) if is_oss else tensor.chunk(2, 1)
            yield f"{block}ffn_gate_exps.{leaf}", gate
            yield f"{block}ffn_up_exps.{leaf}", up
        return
    if name.endswith(("router.scale", "per_expert_scale")):
        yield f"{block}{'ffn_down_exps' if 'expert' in name else 'ffn_gate_inp'}.scale", tensor
        return
    if architecture in ("llama", "mistral3") and re.search(r"[qk]_proj", name):
        tensor = _swapped(tensor, 0, 2, config.head_dim // 2)
    if "linear_attn" in name:
        tensor = _tiled(config, name, tensor)
    if re.search("conv1d|shared_expert_gate", name):
        tensor = tensor.squeeze()
    name = re.sub(r"(sinks|layer_scalar)$", r"\1.weight", name).replace("dt_bias", "dt_proj.bias")
    (kind,) = (kind for kind, text in gguf.MODEL_ARCH_NAMES.items() if text == architecture)
    if "layers" in name and (own := re.search(r"(eh_proj|enorm|hnorm|shared_head\.norm)\.", name)):
        yield f"{block}nextn.{own[1].replace('.', '_')}.weight", tensor
        return
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers + 1)
    yield names.get_name(name, try_suffixes=(".weight", ".bias")), tensor


def _stored_values(config, name, tensor):
    if name.endswith("A_log"):
        return -tensor.exp()
    centred = config.model_type.startswith(("gemma3", "qwen3_5"))
    return tensor + 1 if centred and "norm" in name and "linear_attn" not in name else tensor


def state_of(model, head):
    state = {**model.state_dict(), **(head.state_dict(prefix="mtp.") if head else {})}
    if model.config.tie_word_embeddings:
        del state["lm_head.weight"]
    return state


def _metadata(model, has_head):
    """Returns the model's keys without their architecture, and RoPE's divisors if it has any."""
    config, kind = model.config, _ARCHITECTURES[model.config.model_type]
    plain = config.to_dict()
    ropes = config.rope_parameters
    rope, size = ropes.get("full_attention", ropes), plain["head_dim"]
    keys = {
        "block_count": config.num_hidden_layers + has_head,
        "nextn_predict_layers": int(has_head) or None,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": plain.get("intermediate_size"),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": plain["num_key_value_heads"],
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.temperature_scale": rope.get("llama_4_scaling_beta"),
        "rope.dimension_count": int(size * rope.get("partial_rotary_factor", 1)),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.freq_base_swa": ropes.get("sliding_attention", {}).get("rope_theta"),
        "final_logit_softcapping": plain.get("final_logit_softcapping"),
        "expert_count": plain.get("num_local_experts", plain.get("num_experts")),
        "expert_used_count": plain.get("num_experts_per_tok", plain.get("top_k_experts")),
        "expert_feed_forward_length": plain.get("moe_intermediate_size"),
        "expert_shared_feed_forward_length": plain.get("shared_expert_intermediate_size"),
    }
    divisors = None
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {
            "rope.scaling.type": rope["rope_type"],
            "rope.scaling.factor": rope["factor"],
            "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
            "rope.scaling.yarn_beta_fast": rope.get("beta_fast"),
            "rope.scaling.yarn_log_multiplier": rope.get("mscale_all_dim"),
            "rope.scaling.yarn_truncate": rope["rope_type"] == "yarn" or None,
        }
    elif rope["rope_type"] == "llama3":
        unscaled = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        divisors = unscaled / model.model.rotary_emb.inv_freq
    if kind in ("gemma3", "gemma4", "gpt-oss"):
        keys["attention.sliding_window"] = config.sliding_window
        keys["attention.sliding_window_pattern"] = 2
    if kind == "gpt-oss":
        keys["expert_feed_forward_length"] = config.intermediate_size
    if kind.startswith("qwen35"):
        keys |= {
            "full_attention_interval": 2,
            "rope.dimension_sections": [*rope["mrope_section"], 0],
            "ssm.conv_kernel": config.linear_conv_kernel_dim,
            "ssm.state_size": config.linear_key_head_dim,
            "ssm.group_count": config.linear_num_key_heads,
            "ssm.time_step_rank": config.linear_num_value_heads,
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        }
    if kind == "gemma4":
        layers = model.model.layers
        full = layers[1].self_attn.head_dim
        heads = [config.num_attention_heads // one.self_attn.num_key_value_groups for one in layers]
        keys |= {
            **dict.fromkeys(("attention.key_length", "attention.value_length"), full),
            **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa"), size),
            "rope.dimension_count": full,
            "rope.dimension_count_swa": size,
            "attention.head_count_kv": heads,
            "attention.sliding_window_pattern": [one.self_attn.is_sliding for one in layers],
            "attention.shared_kv_layers": config.num_kv_shared_layers,
            "feed_forward_length": [one.mlp.intermediate_size for one in layers],
            "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        }
        divisors = torch.where(model.model.rotary_emb.full_attention_inv_freq > 0, 1.0, 1e30)
    return {key: value for key, value in keys.items() if value is not None}, divisors


def tiny_vocabulary():
    """Returns the keys of a byte-level vocabulary: three special tokens, the bytes, and pairs."""
    letters = "Ġetaoinshrdlucmw"
    pairs = [(a, b) for a in letters for b in letters][: VOCABULARY - 259]
    tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *sorted(ByteLevel.alphabet())]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": tokens + [a + b for a, b in pairs],
        "tokenizer.ggml.token_type": [3] * 3 + [1] * (VOCABULARY - 3),
        "tokenizer.ggml.merges": [f"{a} {b}" for a, b in pairs],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def vocabulary_of(tokenizer, pre):
    """Returns the keys of a Transformers tokenizer with a byte-level vocabulary."""
    added, count = tokenizer.added_tokens_decoder, len(tokenizer)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokenizer.convert_ids_to_tokens(list(range(count))),
        "tokenizer.ggml.token_type": [3 if i in added else 1 for i in range(count)],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def contents(model, head=None, vocabulary=None):
    """Returns the keys and the float32 tensors of the model's file. `head` is an MTP head."""
    config, architecture = model.config, _ARCHITECTURES[model.config.model_type]
    keys, divisors = _metadata(model, head is not None)
    keys = {f"{architecture}.{key}": value for key, value in keys.items()}
    tensors = {} if divisors is None else {"rope_freqs.weight": divisors}
    for name, tensor in state_of(model, head).items():
        tensors |= _laid_out(config, name, _stored_values(config, name, tensor.float()))
    return {
        "general.architecture": architecture,
        **keys,
        **(vocabulary or tiny_vocabulary()),
    }, tensors


def write(path, keys, tensors):
    """A tensor is a float32 one of torch's, or a pair of a numpy array of blocks and their type."""
    writer = gguf.GGUFWriter(path, keys["general.architecture"])
    for key, value in keys.items():
        kind = gguf.GGUFValueType.get_type(value)
        if key != "general.architecture":
            writer.add_key_value(key, value, kind.UINT32 if kind == kind.INT32 else kind)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor.contiguous().numpy(), None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantized(source, kind, *options):
    """Returns the path of llama-quantize's result."""
    target = source.with_name(f"model-{kind}.gguf")
    run("llama-quantize", *options, source, target, kind, 1)
    return target


def importances(path, tensors):
    """Writes an importance matrix that favours no column. The smallest types need one."""
    values = {}
    for name, tensor in tensors.items():
        values[f"{name}.in_sum2"] = torch.ones(tensor.shape[-1])
        values[f"{name}.counts"] = torch.ones(1)
    keys = {"imatrix.datasets": ["none"], "imatrix.chunk_count": 1, "imatrix.chunk_size": 1}
    return write(path, {"general.architecture": "imatrix", **keys}, values)


def stored(path):
    """Returns each tensor's type and values, as the gguf package reads them."""
    return {
        one.name: (
            one.tensor_type.name,
            torch.from_numpy(np.array(gguf.dequantize(one.data, one.tensor_type))),
        )
        for one in gguf.GGUFReader(path).tensors
    }


def with_weights(tensors, model, head=None):
    """Puts a file's quantized weights, as stored() gives them, into the model that it came from."""
    for name, tensor in state_of(model, head).items():
        places = torch.arange(tensor.numel()).view(tensor.shape)
        for own, where in _laid_out(model.config, name, places):
            kind, values = tensors[own]
            if kind != "F32":
                tensor.view(-1)[where.flatten()] = values.flatten()
    return model


def llama_cpp_logits(path, text):
    """Returns the tokens of `text`, and llama.cpp's logits [tokens, vocabulary] after each."""
    output = path.with_suffix(".logits")
    exact = "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"
    run("llama-results", "-m", path, "-p", text, "-o", output, "-c", 256, "-t", 1, *exact)
    found = {one.name: torch.tensor(one.data) for one in gguf.GGUFReader(output).tensors}
    return found["tokens"].tolist(), found["logits"].view(len(found["tokens"]), -1)
