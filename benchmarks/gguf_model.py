"""Writes a GGUF file of a Llama with random blocks, in the types of llama-quantize's Q4_K_M."""

from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np

_Q4_K, _Q6_K = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K
# Where a block has its fp16 scales, and values for them that keep the weights small.
_SCALES = {_Q4_K: (slice(0, 4), [2e-5, 15e-5]), _Q6_K: (slice(208, 210), [2e-6])}


@cache
def _blocks(kind: gguf.GGMLQuantizationType, n: int, k: int) -> np.ndarray:
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (n, k // values, size), dtype=np.uint8)
    place, scales = _SCALES[kind]
    blocks[..., place] = np.array(scales, np.float16).view(np.uint8)
    return blocks.reshape(n, -1)


def write_q4_k_m(config: dict[str, Any], path: Path) -> None:
    """`config` is the content of a Llama's config.json. The file has no tokenizer."""
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    size, width = config.get("head_dim", hidden // heads), config["intermediate_size"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(width)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(size)
    vocabulary = config["vocab_size"]
    matrices = {"token_embd": (_Q4_K, vocabulary, hidden), "output": (_Q6_K, vocabulary, hidden)}
    norms = ["output_norm"]
    for i in range(layers):
        # The first and the last eighth of the layers get more bits, and every third in between.
        inner = i - layers // 8
        wider = _Q6_K if inner < 0 or i >= 7 * layers // 8 or inner % 3 == 2 else _Q4_K
        norms += [f"blk.{i}.attn_norm", f"blk.{i}.ffn_norm"]
        matrices |= {
            f"blk.{i}.attn_q": (_Q4_K, heads * size, hidden),
            f"blk.{i}.attn_k": (_Q4_K, kv_heads * size, hidden),
            f"blk.{i}.attn_v": (wider, kv_heads * size, hidden),
            f"blk.{i}.attn_output": (_Q4_K, hidden, heads * size),
            f"blk.{i}.ffn_gate": (_Q4_K, width, hidden),
            f"blk.{i}.ffn_up": (_Q4_K, width, hidden),
            f"blk.{i}.ffn_down": (wider, hidden, width),
        }
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(hidden, np.float32))
    for name, (kind, n, k) in matrices.items():
        writer.add_tensor(f"{name}.weight", _blocks(kind, n, k), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    _blocks.cache_clear()
