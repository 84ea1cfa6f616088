"""Rewrites what other writers of GGUF files do differently, so that the rest sees one layout.

Ollama's converter has keys and tensor names of its own, and puts the vision tower into the same
file. llama.cpp's converter may join the projections that share an input.
"""

import re
from dataclasses import replace
from pathlib import Path

from vllm_arc.gguf import reader
from vllm_arc.gguf.reader import GgufFile, GgufTensor

# Ollama's towers for images and sound, and its own layout of an MTP layer.
_NOT_TEXT = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")
_OLLAMA_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_OLLAMA_TENSORS = {
    r"attn_out\.": "attn_output.",
    r"attn_sinks$": "attn_sinks.weight",
    r"ssm_dt$": "ssm_dt.bias",
    r"ffn_gate_inp\.per_expert_scale$": "ffn_down_exps.scale",
}
_ONLY_IN_OLLAMAS_GEMMA3 = {
    "mm.tokens_per_image",
    "rope.local.freq_base",
    "tokenizer.ggml.add_padding_token",
}
# Ollama keeps Gemma 3's template outside the file, in Go's syntax. The model has no system turn.
_GEMMA3_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if loop.first or loop.previtem.role != 'system' %}"
    "<start_of_turn>{{ 'model' if message.role == 'assistant' else 'user' }}{{ '\\n' }}{% endif %}"
    "{{ message.content | trim }}"
    "{{ '\\n\\n' if message.role == 'system' else '<end_of_turn>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model{{ '\\n' }}{% endif %}"
)


def _renamed(name: str) -> str:
    for pattern, replacement in _OLLAMA_TENSORS.items():
        name = re.sub(pattern, replacement, name)
    return name


def _from_ollama(file: GgufFile) -> None:
    keys = file.metadata
    keys |= {new: keys[old] for old, new in _OLLAMA_KEYS.items() if old in keys}
    file.tensors = {
        _renamed(name): tensor
        for name, tensor in file.tensors.items()
        if not name.startswith(_NOT_TEXT)
    }
    match file.architecture:
        case "gptoss":
            keys |= {"general.architecture": "gpt-oss", "tokenizer.ggml.pre": "gpt-4o"}
            keys.setdefault("rope.scaling.type", "yarn")
        case "mistral3" if keys.get("tokenizer.ggml.pre", "default") == "default":
            keys["tokenizer.ggml.pre"] = "tekken"
        case "gemma3" if _ONLY_IN_OLLAMAS_GEMMA3 & keys.keys():
            keys.setdefault("tokenizer.chat_template", _GEMMA3_TEMPLATE)
            keys.setdefault("tokenizer.ggml.add_space_prefix", False)
            if file.get("context_length") >= 131072:  # the sizes from 4B up
                keys.setdefault("rope.scaling.factor", 8.0)
        case "gemma4":
            keys["tokenizer.ggml.model"] = "gemma4"


def _parts(file: GgufFile, block: str, module: str, tensor: GgufTensor) -> dict[str, GgufTensor]:
    """Returns the projections that a joined tensor holds, or any other tensor as it is."""
    rows = len(tensor.data)
    if module == "ffn_gate_up_exps":
        half = tensor.shape[1] // 2
        return {"ffn_gate_exps": tensor[:, :half], "ffn_up_exps": tensor[:, half:]}
    if module == "ssm_beta_alpha":
        return {"ssm_beta": tensor[: rows // 2], "ssm_alpha": tensor[rows // 2 :]}
    if module == "attn_qkv_gate":
        gate = rows - file.get("ssm.inner_size")
        return {"attn_qkv": tensor[:gate], "attn_gate": tensor[gate:]}
    if module == "attn_qkv" and (output := file.tensors.get(f"{block}.attn_output.weight")):
        # Qwen3.5's query projection also holds a gate of the same size.
        k = output.shape[1] * (2 if file.architecture.startswith("qwen35") else 1)
        v = (k + rows) // 2
        return {"attn_q": tensor[:k], "attn_k": tensor[k:v], "attn_v": tensor[v:]}
    return {module: tensor}


def _split_joined(file: GgufFile) -> None:
    for name in list(file.tensors):
        if match := re.fullmatch(r"(blk\.\d+)\.(\w+)\.(weight|bias)", name):
            block, module, leaf = match.groups()
            for part, tensor in _parts(file, block, module, file.tensors.pop(name)).items():
                file.tensors[f"{block}.{part}.{leaf}"] = tensor


def _attach_scales(file: GgufFile) -> None:
    """An NVFP4 weight has a scale beside it, and one for activations, which stay in 16 bits."""
    for name in [name for name, tensor in file.tensors.items() if tensor.type == "NVFP4"]:
        module = name.removesuffix(".weight")
        file.tensors.pop(f"{module}.input_scale", None)
        if scale := file.tensors.pop(f"{module}.scale", None):
            file.tensors[name] = replace(file.tensors[name], scale=scale.floats())


def read(path: Path) -> GgufFile:
    """Reads a file as reader.read() does, and brings it to llama.cpp's plain layout."""
    file = reader.read(path)
    _from_ollama(file)
    _attach_scales(file)
    _split_joined(file)
    return file
