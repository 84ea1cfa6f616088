"""Generates the load's mix of requests, and checks their outcomes.

The canary is a fixed prompt whose log-probabilities must not drift, under load or after it.
"""

import random
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Protocol

KINDS = {"plain": 50, "streamed": 22, "abandoned": 12, "oversized": 6, "malformed": 6, "canary": 4}
MALFORMED: tuple[dict[str, Any], ...] = (
    {"temperature": -1},
    {"max_tokens": 0},
    {"top_p": 7},
    {"prompt": [1 << 30]},
    {"prompt": []},
    {"max_tokens": "many"},
)
CANARY = {"prompt": list(range(100, 124)), "max_tokens": 1, "prompt_logprobs": 0}
ROUNDS, WARM_ROUNDS = 10, 3
# A prompt that runs alone meets the same kernels every time. In a batch it meets others, which
# round differently, so it may drift further.
_QUIET_DRIFT, _LOADED_DRIFT = 1e-4, 0.1
_GROWTH, _REFUSAL_SECONDS = 0.02, 5.0


@dataclass(frozen=True)
class Request:
    kind: str
    body: dict[str, Any]  # of /v1/completions


@dataclass(frozen=True)
class Outcome:
    request: Request
    status: int
    seconds: float
    tokens: int = 0
    logprobs: list[float] = field(default_factory=list)


class Target(Protocol):
    """A server or an engine under load. `longest` is its max_model_len."""

    longest: int

    def run(self, requests: list[Request], clients: int) -> list[Outcome]: ...
    def memory(self) -> int: ...
    def preemptions(self) -> int: ...


def draw(rng: random.Random, longest: int) -> Request:
    """Returns a random request, of a kind that is drawn with the weights in KINDS."""
    (kind,) = rng.choices(list(KINDS), list(KINDS.values()))
    if kind == "canary":
        return Request(kind, CANARY)
    shared = list(range(200, 200 + rng.choice([0, 0, 40])))  # for the prefix cache
    own = longest + 1 if kind == "oversized" else rng.randint(1, longest // 8)
    body = {
        "prompt": shared + [rng.randrange(3, 500) for _ in range(own)],
        "max_tokens": longest // 4 if kind == "abandoned" else rng.randint(1, longest // 12),
        "ignore_eos": True,
        **rng.choice(
            [
                {"temperature": 0},
                {"top_p": 0.9, "seed": 1},
                {"top_k": 20, "frequency_penalty": 0.5},
                {"logprobs": 3},
            ]
        ),
    }
    return Request(kind, body | (rng.choice(MALFORMED) if kind == "malformed" else {}))


def _drift(ours: list[float], first: list[float]) -> float:
    return sum(abs(a - b) for a, b in zip(ours, first, strict=True)) / len(first)


def _fault(outcome: Outcome, canary: list[float]) -> str | None:
    kind = outcome.request.kind
    if kind in ("oversized", "malformed"):
        refused = 400 <= outcome.status < 500 and outcome.seconds < _REFUSAL_SECONDS
        return None if refused else f"a {kind} request got {outcome.status}, or got it late"
    if outcome.status != 200:
        return f"a {kind} request got {outcome.status}"
    if kind != "abandoned" and outcome.tokens != outcome.request.body["max_tokens"]:
        return f"a {kind} request did not complete"
    if kind == "canary" and not _drift(outcome.logprobs, canary) <= _LOADED_DRIFT:
        return "the canary drifted under load"
    return None


def run(
    target: Target, count: int, clients: int, seed: int, rounds: int = ROUNDS
) -> dict[str, Any]:
    """Sends `count` requests in rounds, and returns a summary whose `faults` is empty if all held.

    The canary and the memory are read between rounds.
    """
    rng, outcomes, memory, drifts = random.Random(seed), [], [], []

    def quiet_canary() -> list[float]:
        return target.run([Request("canary", CANARY)], 1)[0].logprobs

    canary = quiet_canary()
    for _ in range(rounds):
        outcomes += target.run([draw(rng, target.longest) for _ in range(count // rounds)], clients)
        drifts.append(_drift(quiet_canary(), canary))
        memory.append(target.memory())
    warm, preemptions = memory[WARM_ROUNDS - 1 :], target.preemptions()
    growth = max(warm) / warm[0] - 1 if len(warm) > 1 else None  # too few rounds tell nothing
    faults = Counter(filter(None, (_fault(outcome, canary) for outcome in outcomes)))
    faults["the canary drifted"] += not max(drifts) <= _QUIET_DRIFT
    faults["memory grew"] += growth is not None and growth > _GROWTH
    faults["nothing was preempted"] += not preemptions
    refusals = [o.seconds for o in outcomes if o.status >= 400]
    return {
        "requests": dict(Counter(outcome.request.kind for outcome in outcomes)),
        "tokens": sum(outcome.tokens for outcome in outcomes),
        "preemptions": preemptions,
        "slowest_refusal_seconds": max(refusals, default=0),
        "canary_drift": max(drifts),
        "memory_mib": [size >> 20 for size in memory],
        "memory_growth": growth,
        "faults": dict(+faults),
    }
