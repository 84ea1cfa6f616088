"""Measures what uses host RAM: offloaded prefixes, sleep mode and offloaded weights.

    python -m benchmarks.host_ram [--model 27b] [--tokens 32768] [--cpu-offload-gb 0]

The model has random int4 weights. It exits with 1 if a reply changes.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks import shapes, workloads
from benchmarks.devices import choose_device, inspect_models_in_this_process
from benchmarks.output import add_output_argument, write_json
from vllm_arc.device import current_device

_SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "vocab_size": 512}
_SMALL |= {"num_attention_heads": 4, "head_dim": 64, "linear_num_key_heads": 1}
MODELS = {
    "27b": shapes.QWEN_27B,
    "8b": shapes.LLAMA_8B,
    "small": shapes.QWEN_27B | _SMALL | {"linear_num_value_heads": 2},  # for the CPU device
}


def _first_token(llm: Any, prompt: list[int]) -> dict[str, Any]:
    from vllm import SamplingParams

    settings = SamplingParams(temperature=0, max_tokens=1, logprobs=5, detokenize=False)
    start = time.perf_counter()
    (output,) = llm.generate({"prompt_token_ids": prompt}, settings, use_tqdm=False)
    seconds = time.perf_counter() - start
    reply = {token: one.logprob for token, one in output.outputs[0].logprobs[0].items()}
    return {"seconds": seconds, "cached_tokens": output.num_cached_tokens, "reply": reply}


def _evict(llm: Any) -> None:
    """Empties the card's prefix cache, and fills its pages with NaN, so that a lost byte shows."""
    while not llm.reset_prefix_cache():  # a step that was scheduled ahead holds its pages
        llm.llm_engine.step()
    (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
    with torch.inference_mode():
        for cache in runner.kv_caches:
            cache.view(torch.uint8)[1:].fill_(255)
    current_device().synchronize()


def prefixes(llm: Any, tokens: int) -> dict[str, Any]:
    """Times a prompt when it is new, cached on the card, and cached only on the host."""
    vocabulary = range(llm.model_config.get_vocab_size())
    for seed, length in ((0, tokens // 4), (1, tokens)):  # the first round warms up
        prompt = random.Random(seed).choices(vocabulary, k=length)
        rows = {"computed": _first_token(llm, prompt), "on the card": _first_token(llm, prompt)}
        _evict(llm)
        rows["on the host"] = _first_token(llm, prompt)
    replies = {name: row.pop("reply") for name, row in rows.items()}
    return {
        **rows,
        "speed-up": rows["computed"]["seconds"] / rows["on the host"]["seconds"],
        "same reply": replies["on the host"] == replies["on the card"],
    }


def sleep(llm: Any, level: int) -> dict[str, Any]:
    """Times one sleep, and counts the freed memory both in torch and in the driver."""
    device, prompt = current_device(), list(range(3, 12))
    before = _first_token(llm, prompt)["reply"]
    device.release_cached_memory()
    held, free, start = device.reserved_memory(), device.free_memory(), time.perf_counter()
    llm.sleep(level)
    row = {
        "seconds to sleep": time.perf_counter() - start,
        "GiB held": held / 2**30,
        "share freed": 1 - device.reserved_memory() / held,
        "GiB freed by the driver": (device.free_memory() - free) / 2**30,
    }
    start = time.perf_counter()
    llm.wake_up()
    (graphs,) = llm.collective_rpc(lambda worker: worker.model_runner.cudagraph_manager.kind)
    return row | {
        "seconds to wake": time.perf_counter() - start,
        "graphs": graphs,
        "same reply": _first_token(llm, prompt)["reply"] == before,
    }


def decode_ms(llm: Any) -> float:
    with workloads.decoding(llm.llm_engine, 1, 16, workloads.SAMPLING["greedy"]):
        return 1e3 * workloads.step_seconds(llm.llm_engine, 1, 8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="27b")
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--levels", type=int, nargs="*", default=[1, 2], help="of sleep")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--kv-cache-gib", type=float, default=6)
    parser.add_argument("--kv-offloading-size", type=float, default=12)
    parser.add_argument("--cpu-offload-gb", type=float, default=0)
    add_output_argument(parser)
    args = parser.parse_args()
    choose_device(build=False)
    inspect_models_in_this_process()
    from vllm import LLM

    length = args.tokens + 256
    with tempfile.TemporaryDirectory() as directory:
        config = MODELS[args.model] | {"dtype": "bfloat16", "max_position_embeddings": length}
        Path(directory, "config.json").write_text(json.dumps(config))
        llm = LLM(
            directory,
            load_format="dummy",
            quantization="sym_int4",
            skip_tokenizer_init=True,
            max_model_len=length,
            max_num_seqs=8,
            enable_prefix_caching=True,
            kv_cache_dtype=args.kv_cache_dtype,
            kv_cache_memory_bytes=int(args.kv_cache_gib * 2**30),
            kv_offloading_size=args.kv_offloading_size,
            cpu_offload_gb=args.cpu_offload_gb,
        )
        checked = {"prefixes": prefixes(llm, args.tokens)}
        checked |= {f"sleep at level {level}": sleep(llm, level) for level in args.levels}
        result = {"device": current_device().card.name, "decode ms": decode_ms(llm), **checked}
    print(json.dumps(result, indent=2))
    write_json(args.output / f"host-ram-{args.model}-{args.cpu_offload_gb:g}.json", result)
    raise SystemExit(not all(row["same reply"] for row in checked.values()))


if __name__ == "__main__":
    main()
