"""Accuracy through lm-evaluation-harness's vLLM backend.

The default, GSM8K on a W8A8 Llama 3.1 8B, needs a 12 GB card and should score about 0.76.

    python -m benchmarks.accuracy
    python -m benchmarks.accuracy --model NAME --task benchmarks/tasks/sums.yaml
"""

import argparse
from pathlib import Path
from typing import Any

from benchmarks.output import add_output_argument, write_json
from vllm_arc.device import current_device

MODEL = "RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w8a8"
TASK = "gsm8k"
EXPECTED = 0.76
STANDARD_ERRORS = 3  # how far below the expected score a run may fall


def _arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--task", default=TASK, help="a task of the harness, or a task's YAML file")
    parser.add_argument("--quantization", help="a scheme to apply while loading")
    parser.add_argument("--limit", type=int, help="only the first so many problems")
    parser.add_argument("--max-model-len", type=int, default=4096)
    parser.add_argument("--expect", type=float, help="fail if the first score is clearly lower")
    add_output_argument(parser)
    arguments = parser.parse_args(words)
    if arguments.task.endswith((".yaml", ".yml")) and not Path(arguments.task).is_file():
        parser.error(f"--task: there is no file {arguments.task}")
    if arguments.expect is None and (arguments.model, arguments.task) == (MODEL, TASK):
        arguments.expect = EXPECTED
    return arguments


def _scores(results: dict[str, dict[str, Any]]) -> dict[str, tuple[float, float]]:
    """Returns each score and its standard error, from the harness's "metric,filter" keys."""
    scores = {}
    for task, figures in results.items():
        for key, value in figures.items():
            if "," in key and "_stderr," not in key:
                error = figures.get(key.replace(",", "_stderr,", 1))
                scores[f"{task} {key}"] = float(value), error if isinstance(error, float) else 0.0
    return scores


def main(words: list[str] | None = None) -> None:
    arguments = _arguments(words)
    card = current_device().card

    import lm_eval

    engine = {"pretrained": arguments.model, "max_model_len": arguments.max_model_len}
    evaluation = lm_eval.simple_evaluate(
        model="vllm",
        model_args={**engine, "quantization": arguments.quantization, "add_bos_token": True},
        tasks=[arguments.task],
        limit=arguments.limit,
        batch_size="auto",
        log_samples=False,
    )
    scores = _scores(evaluation["results"])
    print(f"\n{arguments.model} ({arguments.quantization or 'as stored'}) on {card.name}")
    for name, (value, error) in scores.items():
        print(f"{name:48}{value:.3f} +- {error:.3f}")
    result = {"device": card.name, "model": arguments.model, "quantization": arguments.quantization}
    write_json(arguments.output / "accuracy.json", {**result, **scores})

    value, error = next(iter(scores.values()))
    if arguments.expect is not None and value + STANDARD_ERRORS * error < arguments.expect:
        raise SystemExit(f"The score of {value:.3f} is clearly below {arguments.expect}.")


if __name__ == "__main__":
    main()
