"""Measures the host's time for a step, on a model so thin that a GPU is never the limit."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import shapes, workloads
from benchmarks.devices import choose_device
from vllm_arc.device import current_device

# These keep the vocabularies and the KV cache groups, on which the host's work depends.
_THIN = {"num_hidden_layers": 4, "hidden_size": 256}
_MODELS = {
    "dense": shapes.LLAMA_8B | _THIN | {"intermediate_size": 512},
    "hybrid": shapes.QWEN_35B_A3B | _THIN | {"num_experts": 16},
}
_STREAMS = 1, 8, 32
_PROMPT_TOKENS, _STEPS = 256, 40


def start(config: dict[str, Any]) -> Any:
    from vllm import EngineArgs, LLMEngine

    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "config.json").write_text(json.dumps(config))
        settings = EngineArgs(
            directory,
            load_format="dummy",
            dtype="bfloat16",
            quantization="sym_int4",
            skip_tokenizer_init=True,
            max_model_len=1024,
            max_num_seqs=_STREAMS[-1],
            block_size=64,
            kv_cache_memory_bytes=1 << 30,
            enable_prefix_caching=False,
            disable_log_stats=True,
        )
        return LLMEngine.from_engine_args(settings)


def report(engine: Any) -> None:
    """Prints the time of a greedy step on vLLM's general path and on the steady one."""
    (runner,) = engine.collective_rpc(lambda worker: worker.model_runner)
    print(f"On the host of {current_device().card.name}:")
    for path, is_steady in (("general", False), ("steady", True)):
        runner.allows_steady_decode = is_steady
        for streams in _STREAMS:
            with workloads.decoding(engine, streams, _PROMPT_TOKENS, workloads.SAMPLING["greedy"]):
                seconds = workloads.step_seconds(engine, streams, _STEPS)
            print(f"{path} step of {streams} streams: {1e3 * seconds:.2f} ms")
    seconds = workloads.first_token_seconds(engine, _PROMPT_TOKENS)
    print(f"first token after {_PROMPT_TOKENS}: {1e3 * seconds:.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=_MODELS)
    config = _MODELS[parser.parse_args().model]
    choose_device(build=True)
    engine = start(config)
    report(engine)
    engine.engine_core.shutdown()


if __name__ == "__main__":
    main()
