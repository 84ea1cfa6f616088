"""Prints the table of docs/manual/memory.md: the longest context that each model is estimated to
have room for on each size of card. VLLM_ARC_DEVICE=cpu python -m benchmarks.what_fits"""

import tempfile

from transformers import Qwen3Config
from vllm import EngineArgs

from vllm_arc.config import sizing
from vllm_arc.device.cards import OFFERED_SHARE

CARD_GIB = (8, 12, 16, 24, 32)
LONGEST = 32768
# Qwen3's shapes: hidden size, MLP width, layers and heads.
MODELS = {
    "4B": (2560, 9728, 36, 32),
    "8B": (4096, 12288, 36, 32),
    "14B": (5120, 17408, 40, 40),
    "32B": (5120, 25600, 64, 64),
}


def _row(name: str, scheme: str | None) -> str:
    hidden, width, layers, heads = MODELS[name]
    with tempfile.TemporaryDirectory() as directory:
        Qwen3Config(
            architectures=["Qwen3ForCausalLM"],
            hidden_size=hidden,
            intermediate_size=width,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=8,
            tie_word_embeddings=name == "4B",
            dtype="bfloat16",
        ).save_pretrained(directory)
        config = EngineArgs(
            directory, quantization=scheme, skip_tokenizer_init=True
        ).create_engine_config()
    needs, share = sizing.footprint(config), config.cache_config.resolved_gpu_memory_utilization
    assert needs
    share *= OFFERED_SHARE
    lengths = (needs.longest_within(share * gib * sizing.GIB, LONGEST) // 1024 for gib in CARD_GIB)
    cells = " | ".join(f"{length}k" if length else "-" for length in lengths)
    return f"| {name} | {scheme or '16-bit'} | {needs.weight_bytes / sizing.GIB:.1f} | {cells} |"


if __name__ == "__main__":
    print(*[_row(name, s) for name in MODELS for s in (None, "sym_int8", "sym_int4")], sep="\n")
