"""Writes the sweep's results into the package, and the manual's page from them."""

import json
from collections import Counter
from pathlib import Path

from tests.sweep import registry
from tests.sweep.engine_tests import ENGINE_TESTS
from vllm_arc.config import architectures
from vllm_arc.config.architectures import Outcome, Result
from vllm_arc.config.cuda_only_models import NEED_CUDA

PAGE = Path(__file__).resolve().parents[2] / "docs" / "manual" / "architectures.md"
_NO_ORACLE = Result(Outcome.UNCONFIRMED, "Transformers has no text-only model of this name")
_INTRODUCTION = """\
# Architectures

<!-- `make sweep` writes this page from vllm_arc/config/architectures.json. -->

Look up the name that `architectures` gives in your model's `config.json`. [The
sweep](../contributing/testing.md#the-sweep) has tried a tiny random model of each text-generation
architecture that both vLLM and Transformers have, in fp16 on the CPU device. That checks an
architecture's mechanisms, and not each checkpoint's settings. [Models](models.md) gives the limits.

A model that is not confirmed here may still work. It starts with a warning that says so.
"""
# Each section's heading, its first sentence and the title of its second column.
_SECTIONS = {
    Outcome.MATCHES: (
        "Match Transformers",
        "These give Transformers' log-probabilities, with fusion and graphs unless a note says "
        "otherwise.",
        "Note",
    ),
    Outcome.TESTED: (
        "Confirmed by the engine tests",
        "The sweep leaves out multimodal and pooling models. Tests compare these with a reference.",
        "Test",
    ),
    Outcome.REFUSED: (
        "Refused",
        "These stop at start-up, with an error that says why.",
        "What is not served",
    ),
    Outcome.FAULT: ("Faults", "Do not use these.", "What happened"),
    Outcome.UNCONFIRMED: ("Not confirmed", "vLLM has these, but the sweep cannot run them.", "Why"),
}


def complete(tried):
    """Returns what `tried` says of the sweep's architectures, and the results of the others."""
    results = {name: Result(Outcome.TESTED, test) for name, test in ENGINE_TESTS.items()}
    for name in registry.text_generation_architectures():
        if registry.is_in_transformers(name):
            results |= {name: tried[name]} if name in tried else {}
        elif needs := NEED_CUDA.get(name):
            results[name] = Result(Outcome.REFUSED, f"{name}, because vLLM's code needs {needs}")
        else:
            results.setdefault(name, _NO_ORACLE)
    return {name: results[name] for name in sorted(results, key=registry.alphabetical)}


def as_json(results):
    """Gives each architecture a line of its own, so that a change is easy to read."""
    rows = (f'    "{n}": {json.dumps([r.outcome.value, r.detail])}' for n, r in results.items())
    body = ",\n".join(rows)
    return f'{{\n  "version": {architectures.VERSION},\n  "results": {{\n{body}\n  }}\n}}\n'


def _cell(text):
    for special in "\\|`*<[":
        text = text.replace(special, f"\\{special}")
    return text


def as_page(results):
    counts, lines = Counter(result.outcome for result in results.values()), [_INTRODUCTION]
    for outcome, (heading, sentence, column) in _SECTIONS.items():
        if not counts[outcome]:
            continue
        lines += [f"## {heading}\n", f"{sentence} There are {counts[outcome]}.\n"]
        lines += [f"| Architecture | {column} |", "|---|---|"]
        lines += [
            f"| `{name}` | {_cell(result.detail)} |"
            for name, result in results.items()
            if result.outcome is outcome
        ]
        lines.append("")
    return "\n".join(lines)


def store(new):
    results = complete(architectures.load() | new)
    architectures.PATH.write_text(as_json(results))
    PAGE.write_text(as_page(results))
