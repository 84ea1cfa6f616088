"""Measures each KV cache format's memory, perplexity and pass-key recall at a model's full context.

python -m benchmarks.cache_quality [--model NAME] [--formats ...] [--boundary-layers N]
"""

import argparse
import gc
import math
import random
from pydoc_data.topics import topics
from typing import Any

from benchmarks.output import add_output_argument, write_json
from benchmarks.perplexity import prompt_logprobs
from vllm_arc.device import current_device
from vllm_arc.ops.kv_cache_formats import FORMATS

OWNERS = ("red door", "old garden", "music room", "blue boat", "stone tower")
ROOM = 64  # tokens for a question and its answer


def _haystack(tokenizer: Any, length: int, keys: list[int]) -> list[int]:
    """Returns Python's language reference as tokens, with pass keys from 10% to 90% of the way."""
    tokens = tokenizer.encode(" ".join(" ".join(topics.values()).split())[: 8 * length])[:length]
    for index, (owner, key) in enumerate(zip(OWNERS, keys, strict=True)):
        needle = tokenizer.encode(f"\n\nThe pass key of the {owner} is {key}. Remember it.\n\n")
        start = length * (2 * index + 1) // (2 * len(keys))
        tokens[start : start + len(needle)] = needle
    return tokens


def _token_bytes(worker: Any) -> float:
    """Returns the cache's bytes per token. It divides the allocated memory, so padding counts."""
    runner = worker.model_runner
    storages = {
        c.untyped_storage().data_ptr(): c.untyped_storage().nbytes() for c in runner.kv_caches
    }
    groups = runner.kv_cache_config.kv_cache_groups
    page_bytes = sum(storages.values()) / runner.kv_cache_config.num_blocks
    return sum(page_bytes / group.block_size for group in groups)


def _measure(model: str, name: str, length: int | None, boundary: int | None) -> dict[str, float]:
    from vllm import LLM, SamplingParams
    from vllm.distributed import cleanup_dist_env_and_memory

    settings = {"turboquant_boundary_layers": boundary} if name.startswith("turboquant_") else {}
    llm = LLM(
        model,
        kv_cache_dtype=name,
        max_model_len=length,
        enable_prefix_caching=True,
        additional_config=settings,
    )
    tokenizer = llm.get_tokenizer()
    keys = random.Random(0).sample(range(10000, 100000), len(OWNERS))
    text = _haystack(tokenizer, llm.model_config.max_model_len - ROOM, keys)
    outputs = llm.generate(
        {"prompt_token_ids": text},
        SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False),
    )
    logprobs = prompt_logprobs(outputs)
    questions = (
        tokenizer.encode(f"\n\nWhat is the pass key of the {o}? The pass key of the {o} is")
        for o in OWNERS
    )
    answers = llm.generate(
        [{"prompt_token_ids": text + q} for q in questions],
        SamplingParams(temperature=0, max_tokens=7),
    )
    row = {
        "bytes_per_token": llm.collective_rpc(_token_bytes)[0],
        "perplexity": math.exp(-sum(logprobs) / len(logprobs)),
        "keys_found": sum(
            str(key) in a.outputs[0].text for key, a in zip(keys, answers, strict=True)
        ),
        "tokens": len(text),
    }
    llm.llm_engine.engine_core.shutdown()
    del llm
    cleanup_dist_env_and_memory()
    gc.collect()
    return row


def main() -> None:
    names = ["auto", *(name for name in FORMATS if name != "fp8_e4m3")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, help="default: the model's full context")
    parser.add_argument("--formats", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--boundary-layers", type=int, help="layers at each end that TurboQuant leaves in 16 bits"
    )
    add_output_argument(parser)
    arguments = parser.parse_args()

    rows = {}
    for name in arguments.formats:
        rows[name] = _measure(arguments.model, name, arguments.length, arguments.boundary_layers)
        print(f"{name}: {rows[name]}", flush=True)
    result = {"device": current_device().card.name, "model": arguments.model, "formats": rows}
    write_json(arguments.output / "cache_quality.json", result)


if __name__ == "__main__":
    main()
