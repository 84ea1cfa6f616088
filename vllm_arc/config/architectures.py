"""What is known about each architecture: the results of `make sweep`, which ship in the package."""

import json
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from vllm.config import ModelConfig
from vllm.logger import init_logger

logger = init_logger(f"vllm.{__name__}")

PATH = Path(__file__).with_suffix(".json")
VERSION = 1


class Outcome(Enum):
    MATCHES = "matches"  # its tiny model gave Transformers' log-probabilities in the sweep
    TESTED = "tested"  # it is outside the sweep, and an engine test makes that comparison
    REFUSED = "refused"
    UNCONFIRMED = "unconfirmed"  # there was nothing to compare it with
    FAULT = "fault"  # a traceback or a wrong answer


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    detail: str = ""  # the reason, or what a model that matches runs without


def load() -> dict[str, Result]:
    stored = json.loads(PATH.read_text())
    if stored["version"] != VERSION:
        raise ValueError(f"{PATH} is of version {stored['version']}. Install vllm-arc again.")
    return {name: Result(Outcome(row[0]), row[1]) for name, row in stored["results"].items()}


def warn_if_unconfirmed(model: ModelConfig) -> None:
    """Logs that the model's answers have not been checked, unless its architecture's have."""
    results = load()
    found = [results[name] for name in model.architectures if name in results]
    if any(result.outcome in (Outcome.MATCHES, Outcome.TESTED) for result in found):
        return
    if not found:
        reason = "no test runs this architecture"
    elif found[0].outcome is Outcome.REFUSED:
        reason = f"the configuration that was tried was refused ({found[0].detail})"
    else:
        reason = found[0].detail
    logger.warning(
        "%s has not been confirmed to match Transformers on vllm-arc: %s. Check its answers before "
        "you rely on them. docs/manual/architectures.md lists the confirmed architectures.",
        ", ".join(model.architectures),
        reason,
    )
