"""Perplexity and weight memory of a 16-bit model under each load-time scheme, through the engine.

python -m benchmarks.perplexity [--model NAME] [--text FILE] [--schemes ...]
"""

import argparse
import gc
import math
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
# Each row's scheme, and whether the LM head is quantized too. "nearest" is sym_int4 that rounds to
# nearest and does not search for scales.
SCHEMES = {
    "16-bit": (None, False),
    "sym_int8": ("sym_int8", False),
    "fp8": ("fp8", False),
    "sym_int4": ("sym_int4", False),
    "nearest": ("sym_int4", False),
    "sym_int8+head": ("sym_int8", True),
    "fp8+head": ("fp8", True),
    "sym_int4+head": ("sym_int4", True),
}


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


def _measure(model: str, scheme: str, text: str, windows: int) -> dict[str, float]:
    from vllm import LLM, SamplingParams
    from vllm.distributed import cleanup_dist_env_and_memory

    quantization, head = SCHEMES[scheme]
    with mock.patch.dict(quantize.SCHEMES, {"sym_int4": _nearest} if scheme == "nearest" else {}):
        llm = LLM(
            model,
            quantization=quantization,
            additional_config={"quantize_lm_head": head},
            max_model_len=WINDOW + 1,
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
    perplexity = math.exp(-sum(logprobs) / len(logprobs))
    return {"perplexity": perplexity, "weight_mib": weight_bytes / 2**20, "tokens": len(logprobs)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="default: Python's own language reference")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens")
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    add_output_argument(parser)
    arguments = parser.parse_args()

    text = arguments.text.read_text() if arguments.text else "\n".join(topics.values())
    card = current_device().card
    rows = {s: _measure(arguments.model, s, text, arguments.windows) for s in arguments.schemes}
    print(f"\n{arguments.model} on {card.name}\n{'':16}{'perplexity':>12}{'weights':>14}")
    for scheme, row in rows.items():
        print(f"{scheme:16}{row['perplexity']:12.2f}{row['weight_mib']:10.0f} MiB")
    result = {"device": card.name, "model": arguments.model, "schemes": rows}
    write_json(arguments.output / "perplexity.json", result)


if __name__ == "__main__":
    main()
