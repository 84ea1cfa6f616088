"""Single-stream decode speed of vllm-arc beside Transformers' `generate`, on the same device.

python -m benchmarks.decode [--model NAME] [--quantization sym_int4|none]
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.output import add_output_argument, write_json
from vllm_arc.device import current_device
from vllm_arc.device.timing import wall_seconds

PROMPT_TOKENS = 32


def _vllm(model: str, quantization: str | None, longest: int) -> Callable[[list[int], int], None]:
    from vllm import LLM, SamplingParams

    llm = LLM(model, quantization=quantization, max_model_len=longest, enable_prefix_caching=False)

    def generate(prompt: list[int], tokens: int) -> None:
        settings = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        llm.generate({"prompt_token_ids": prompt}, settings, use_tqdm=False)

    return generate


def _transformers(model: str, dtype: torch.dtype) -> Callable[[list[int], int], None]:
    from transformers import AutoModelForCausalLM

    device = current_device().torch_device
    network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)

    def generate(prompt: list[int], tokens: int) -> None:
        ids = torch.tensor([prompt], device=device)
        network.generate(ids, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens).cpu()

    return generate


def _rate(generate: Callable[[list[int], int], None], tokens: int) -> float:
    """Returns the tokens per second after the first token, so that prefill does not count."""
    run = partial(generate, list(range(100, 100 + PROMPT_TOKENS)))
    return tokens / (wall_seconds(partial(run, tokens + 1)) - wall_seconds(partial(run, 1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization", default="sym_int4")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=5)
    add_output_argument(parser)
    arguments = parser.parse_args()

    quantization = None if arguments.quantization == "none" else arguments.quantization
    ours = _vllm(arguments.model, quantization, PROMPT_TOKENS + arguments.tokens + 8)
    peers = {
        f"Transformers {str(dtype).removeprefix('torch.')}": _transformers(arguments.model, dtype)
        for dtype in (torch.bfloat16, torch.float32)
    }
    label = f"vllm-arc {quantization or '16-bit'}"
    rates: dict[str, list[float]] = {name: [] for name in (label, *peers)}
    # Rounds alternate between the engines, so that a slow spell of the machine hits them all.
    for _ in range(arguments.rounds + 1):
        for name, generate in {label: ours, **peers}.items():
            rates[name].append(_rate(generate, arguments.tokens))

    card = current_device().card
    medians = {name: statistics.median(values[1:]) for name, values in rates.items()}
    print(f"\n{arguments.model} on {card.name}, {card.cores} cores")
    for name, rate in medians.items():
        spread = f"{min(rates[name][1:]):.1f} to {max(rates[name][1:]):.1f}"
        print(f"{name:24}{rate:8.1f} tokens/s ({spread})")
    result = {"device": card.name, "model": arguments.model, "tokens_per_second": medians}
    write_json(arguments.output / "decode.json", result)


if __name__ == "__main__":
    main()
