"""Prints the table of docs/manual/memory.md, which is what `vllm-arc fit` estimates for four models
on each size of card. VLLM_ARC_DEVICE=cpu python -m benchmarks.what_fits"""

import tempfile

from transformers import Qwen3Config

from vllm_arc.cli.fit import DESKTOP_GIB, plan
from vllm_arc.cli.fit.planned_card import planning_for
from vllm_arc.device.cards import Card

CARD_GIB = (8, 12, 16, 24, 32)
LONGEST = 32768
# Qwen3's shapes: hidden size, MLP width, layers and heads.
MODELS = {
    "4B": (2560, 9728, 36, 32),
    "8B": (4096, 12288, 36, 32),
    "14B": (5120, 17408, 40, 40),
    "32B": (5120, 25600, 64, 64),
}


def _rows(name: str) -> list[str]:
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
            max_position_embeddings=LONGEST,
            dtype="bfloat16",
        ).save_pretrained(directory)
        by_card = []
        for gib in CARD_GIB:
            with planning_for(Card("", "generic", 1, 1, memory=gib << 30), DESKTOP_GIB):
                by_card.append(plan.plan(directory, [], None, None)["formats"])
    rows = []
    for formats in zip(*by_card, strict=True):
        lengths = (one["longest_context"]["auto"] // 1024 for one in formats)
        cells = " | ".join(f"{length}k" if length else "-" for length in lengths)
        if (scheme := formats[0]["weights"]) != "fp8":  # which takes as much as sym_int8
            rows.append(f"| {name} | {scheme} | {formats[0]['weight_gib']} | {cells} |")
    return rows


if __name__ == "__main__":
    print(*[row for name in MODELS for row in _rows(name)], sep="\n")
