"""Writes a GGUF file's config and tokenizer into a cached model directory.

Every part of vLLM can read such a directory. The weights stay in the file, which the config names.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

from vllm_arc import envs
from vllm_arc.gguf import architectures, tensors, tokenizer
from vllm_arc.gguf.reader import GgufFile
from vllm_arc.utils.atomic_write import write_whole

# Raise this when the same file would give another tokenizer.json.
_VERSION = 1
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def _config(file: GgufFile) -> dict[str, Any]:
    config = architectures.config_of(file)
    in_blocks = any(tensors.stays_in_blocks(*item) for item in file.tensors.items())
    ids = tokenizer.special_ids(file)
    config |= {f"{role}_token_id": ids.get(role) for role in ("bos", "eos", "pad")}
    # Nearly all models are trained in bfloat16, and some overflow float16.
    config["dtype"] = "bfloat16"
    config["gguf_path"] = str(file.path)
    if in_blocks:
        config["quantization_config"] = {"quant_method": "gguf"}
    return config


def _generation_config(file: GgufFile) -> dict[str, Any]:
    config: dict[str, Any] = {"do_sample": True, "eos_token_id": tokenizer.stop_ids(file) or None}
    for key, name in _SAMPLING.items():
        if (value := file.get(f"general.sampling.{key}", None)) is not None:
            config[name] = round(value, 6)  # the file has float32
    return config


def directory_of(file: GgufFile, with_tokenizer: bool) -> Path:
    """Returns the directory, which is written on first use. A changed file gets a new one."""
    contents = {"config": _config(file), "generation_config": _generation_config(file)}
    status = file.path.stat()
    key = json.dumps([_VERSION, contents, status.st_size, status.st_mtime_ns])
    directory = envs.cache_directory() / "gguf" / hashlib.sha256(key.encode()).hexdigest()[:16]
    if with_tokenizer:
        contents["tokenizer_config"] = tokenizer.tokenizer_config_of(file)
        if not (path := directory / "tokenizer.json").exists():
            write_whole(path, tokenizer.tokenizer_of(file).to_str())
    for name, content in contents.items():
        write_whole(directory / f"{name}.json", json.dumps(content, indent=2))
    return directory
