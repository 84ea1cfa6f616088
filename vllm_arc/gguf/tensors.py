"""Undoes what llama.cpp's converter does to a checkpoint's tensors: names, orders and offsets."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from vllm_arc.gguf.architectures import head_size, layer_count
from vllm_arc.gguf.reader import FLOATS, GgufFile, GgufTensor

# Each table maps a module, or else a whole tensor, to its name in Transformers.
_OUTSIDE_BLOCKS = {
    "token_embd": "model.embed_tokens",
    "output": "lm_head",
    "output_norm": "model.norm",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_IN_A_BLOCK = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sinks.weight": "self_attn.sinks",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
    # These hold all experts of a layer, and are numbered as ExpertsMethod numbers projections.
    "ffn_gate_exps": "experts.0",
    "ffn_up_exps": "experts.1",
    "ffn_down_exps": "experts.2",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_BY_ARCHITECTURE = {
    "llama": {"ffn_gate_inp": "block_sparse_moe.gate"},
    # vLLM's model would rename the embedding's weight, but not the type that comes with it.
    "gpt-oss": {"ffn_gate_inp": "mlp.router", "token_embd": "model.embedding"},
    "gemma3": _GEMMA,
    "gemma4": {
        **_GEMMA,
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
    },
}
_MTP = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
# The config holds RoPE's divisors, and an MTP layer uses the model's own embedding and head.
_SPARE = re.compile(r"^rope_freqs\.|\.nextn\.(embed_tokens|shared_head_head)\.")
# Small matrices that are served in 16 bits, whatever their type.
_SMALL = ("ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_alpha", "ssm_beta", "ssm_conv1d")
_ROTATES_NEIGHBOURS = ("llama", "mistral3")
_NORMS_PLUS_ONE = ("gemma3", "qwen35", "qwen35moe")
_NAME = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<module>.*?)(?P<leaf>\.weight|\.bias|)")
EXPERTS = re.compile(r"(?P<layer>.*)\.experts\.(?P<projection>\d)\.(?P<leaf>weight|bias)")


def _split(name: str) -> tuple[int | None, str, str]:
    """Returns a tensor's layer, its module, and the rest of its name."""
    match = _NAME.fullmatch(name)
    assert match
    return int(match["layer"]) if match["layer"] else None, match["module"], match["leaf"]


def _name_in_model(file: GgufFile, name: str) -> str:
    (layer, module, leaf), count = _split(name), layer_count(file)
    if layer is None:
        table, prefix = _OUTSIDE_BLOCKS, ""
    elif module in _MTP:
        table, prefix = _MTP, ""
    else:
        table = _IN_A_BLOCK
        prefix = f"model.layers.{layer}." if layer < count else f"mtp.layers.{layer - count}."
    table = table | _BY_ARCHITECTURE.get(file.architecture, {})
    if module + leaf in table:
        return prefix + table[module + leaf]
    if module in table:
        return prefix + table[module] + leaf
    raise file.refusal(f"the model has no place for its tensor {name}", "Use another file.")


def names(file: GgufFile, draft: bool = False) -> dict[str, str]:
    """Maps the tensors of the model, or of its MTP layer, to the names that vLLM's model takes."""
    every = {name: _name_in_model(file, name) for name in file.tensors if not _SPARE.search(name)}
    return {name: new for name, new in every.items() if new.startswith("mtp.") == draft}


def stays_in_blocks(name: str, tensor: GgufTensor) -> bool:
    """Returns whether the file's tensor `name` is quantized on the card too."""
    _, module, leaf = _split(name)
    is_matrix = leaf == ".weight" and len(tensor.shape) > 1 and module not in _SMALL
    return is_matrix and tensor.type not in FLOATS


def _transposed(count: int, *shape: int) -> Tensor:
    """Returns the indices 0..count, seen as [-1, *shape], with the axes 1 and 2 swapped."""
    return torch.arange(count, device="cpu").view(-1, *shape).transpose(1, 2).flatten()


def _with_grouped_heads(file: GgufFile, module: str, tensor: GgufTensor) -> GgufTensor:
    """Reorders a gated delta layer's value heads. The file cycles through the key heads, and the
    model has the value heads of each key head together."""
    key_heads, heads = file.get("ssm.group_count"), file.get("ssm.time_step_rank")
    width = file.get("ssm.inner_size")
    if heads == key_heads or not file.get("ssm.v_head_reordered", True):
        return tensor
    if module in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
        return tensor[_transposed(heads, heads // key_heads, key_heads)]
    order = _transposed(width, heads // key_heads, key_heads, width // heads)
    if module == "ssm_out":
        return replace(tensor, column_order=order)
    if module in ("attn_qkv", "ssm_conv1d", "attn_gate"):  # the values follow any queries and keys
        first = len(tensor.data) - width
        return tensor[torch.cat([torch.arange(first, device="cpu"), first + order])]
    return tensor


def _as_in_model(file: GgufFile, name: str) -> GgufTensor:
    tensor, (_, module, _) = file.tensors[name], _split(name)
    if file.architecture in _ROTATES_NEIGHBOURS and module in ("attn_q", "attn_k"):
        # The file's RoPE pairs are neighbours, and the model's are half a head apart.
        tensor = tensor[_transposed(len(tensor.data), head_size(file) // 2, 2)]
    if "ssm.group_count" in file.metadata:
        tensor = _with_grouped_heads(file, module, tensor)
    if stays_in_blocks(name, tensor):
        return tensor
    values = tensor.data if tensor.type in FLOATS else tensor.floats()
    if tensor.column_order is not None:
        values = values[:, tensor.column_order]
    if module.endswith("norm") and module != "ssm_norm" and file.architecture in _NORMS_PLUS_ONE:
        values = values.float() - 1
    elif module == "ssm_a":
        values = values.float().neg().log()
    elif module == "ssm_conv1d":
        values = values.reshape(len(values), 1, -1)
    elif module == "ffn_gate_inp_shexp":
        values = values.reshape(1, -1)
    return GgufTensor(next(name for name in FLOATS if FLOATS[name] == values.dtype), values)


def by_block(file: GgufFile, draft: bool = False) -> Iterator[dict[str, GgufTensor]]:
    """Yields the tensors of one layer after another, by their names in the model.

    The embeddings and the head are the largest, so they come first, while the card is empty.
    """
    blocks: dict[tuple[int, str], dict[str, str]] = defaultdict(dict)
    for name, new in names(file, draft).items():
        layer, module, _ = _split(name)
        blocks[(-1, module) if layer is None else (layer, "")][new] = name
    for _, block in sorted(blocks.items()):
        yield {new: _as_in_model(file, name) for new, name in block.items()}
