"""Perplexity and weight memory of a 16-bit model under each load-time scheme, through the engine.

python -m benchmarks.perplexity [--model NAME] [--text FILE] [--schemes ...] [--untie]
"""

import argparse
import gc
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import torch

from benchmarks.output import add_output_argument, write_json
from vllm_arc.device import current_device
from vllm_arc.ops import quantize, reference
from vllm_arc.ops.weight_formats import QuantizedWeight

WINDOW = 1024
# Each row's scheme, and its quantize_lm_head if it gives one. "nearest" is sym_int4 that rounds to
# nearest and does not search for scales.
SCHEMES: dict[str, tuple[str | None, bool | None]] = {
    "16-bit": (None, False),
    "sym_int8": ("sym_int8", False),
    "fp8": ("fp8", False),
    "sym_int4": ("sym_int4", False),
    "nearest": ("sym_int4", False),
    "sym_int8+head": ("sym_int8", True),
    "fp8+head": ("fp8", True),
    "sym_int4+head": ("sym_int4", True),
    "sym_int8+default": ("sym_int8", None),
    "fp8+default": ("fp8", None),
    "sym_int4+default": ("sym_int4", None),
}


def _save_untied(model: str, directory: str) -> None:
    """Saves the model with an LM head of its own, which is a copy of a tied one."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    loaded = AutoModelForCausalLM.from_pretrained(model, dtype="auto")
    head = loaded.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.detach().clone())
    loaded.config.tie_word_embeddings = False
    loaded.save_pretrained(directory)
    AutoTokenizer.from_pretrained(model).save_pretrained(directory)


def _nearest(weight: torch.Tensor) -> QuantizedWeight:
    return reference.round_to_int4(weight, quantize.group_size_for(weight.shape[1]))


def _windows(tokens: list[int], count: int) -> list[list[int]]:
    """Returns up to `count` windows of tokens, spread over the whole text."""
    count = min(count, len(tokens) // WINDOW)
    if not count:
        raise SystemExit(f"The text has {len(tokens)} tokens; at least {WINDOW} are needed.")
    return [tokens[i * (len(tokens) // count) :][:WINDOW] for i in range(count)]


def _weight_bytes(worker: Any) -> int:
    """Returns the bytes of the weights, with a tied LM head counted once.

    Packed weights are not parameters, so they are collected from each layer's quantization method.
    """
    model = worker.get_model()
    tensors = list(model.parameters())
    for layer in model.modules():
        for weight in getattr(getattr(layer, "quant_method", None), "weights", ()):
            parts = [getattr(weight.stored, name, None) for name in ("words", "scales", "zeros")]
            tensors += [t for t in (weight.stored, *parts) if isinstance(t, torch.Tensor)]
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


def prompt_logprobs(outputs: Sequence[Any]) -> list[float]:
    """Returns the log-probabilities of the prompts' tokens, but for each prompt's first."""
    return [
        candidates[token].logprob
        for output in outputs
        for token, candidates in zip(
            output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True
        )
    ]


def _measure(model: str, scheme: str, text: str, windows: int) -> tuple[torch.Tensor, int]:
    """Returns each token's log-probability, and the bytes of the weights."""
    from vllm import LLM, SamplingParams
    from vllm.distributed import cleanup_dist_env_and_memory

    quantization, head = SCHEMES[scheme]
    with mock.patch.dict(quantize.SCHEMES, {"sym_int4": _nearest} if scheme == "nearest" else {}):
        llm = LLM(
            model,
            quantization=quantization,
            additional_config={} if head is None else {"quantize_lm_head": head},
            max_model_len=WINDOW + 1,
            enforce_eager=True,  # one step for each window would not repay recording graphs
        )
    prompts = _windows(llm.get_tokenizer().encode(text), windows)
    outputs = llm.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False),
    )
    logprobs = prompt_logprobs(outputs)
    weight_bytes = llm.collective_rpc(_weight_bytes)[0]
    llm.llm_engine.engine_core.shutdown()
    del llm
    cleanup_dist_env_and_memory()
    gc.collect()
    return torch.tensor(logprobs, dtype=torch.float64), weight_bytes


def _row(logprobs: torch.Tensor, weight_bytes: int, first: torch.Tensor) -> dict[str, float]:
    """Summarizes a scheme. Its loss is compared token by token with `first`, the first row's."""
    losses = first - logprobs
    return {
        "perplexity": math.exp(-logprobs.mean().item()),
        "weight_mib": weight_bytes / 2**20,
        "tokens": len(logprobs),
        "added_loss": losses.mean().item(),
        "standard_error": losses.std().item() / math.sqrt(len(losses)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="default: Python's own language reference")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens")
    parser.add_argument(
        "--schemes",
        nargs="+",
        choices=SCHEMES,
        help="the +default ones need --untie or an untied model",
    )
    parser.add_argument("--untie", action="store_true", help="give a tied LM head its own copy")
    add_output_argument(parser)
    arguments = parser.parse_args()

    # With a tied head, the default is the same as quantize_lm_head=false.
    schemes = arguments.schemes or [s for s in SCHEMES if arguments.untie or "default" not in s]
    text = arguments.text.read_text() if arguments.text else "\n".join(topics.values())
    card = current_device().card
    with tempfile.TemporaryDirectory() as directory:
        model = directory if arguments.untie else arguments.model
        if arguments.untie:
            _save_untied(arguments.model, directory)
        runs = {s: _measure(model, s, text, arguments.windows) for s in schemes}
    first, _ = runs[schemes[0]]
    rows = {scheme: _row(*run, first) for scheme, run in runs.items()}
    print(f"\n{arguments.model}{', untied,' * arguments.untie} on {card.name}")
    print(f"{'':18}{'perplexity':>12}{'weights':>14}   nats a token over the first row")
    for scheme, row in rows.items():
        print(
            f"{scheme:18}{row['perplexity']:12.3f}{row['weight_mib']:10.0f} MiB"
            f"   {row['added_loss']:+.4f} ± {row['standard_error']:.4f}"
        )
    result = {
        "device": card.name,
        "model": arguments.model,
        "untied": arguments.untie,
        "schemes": rows,
    }
    write_json(arguments.output / "perplexity.json", result)


if __name__ == "__main__":
    main()
