"""Finds a model's problems by watching the ops while it runs a step.

So they are those of the model as it is really built: quantized, sharded and fused.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from vllm_arc.device import current_device, pinned_memory
from vllm_arc.ops import choices
from vllm_arc.ops.choices import Choice, Problem
from vllm_arc.ops.deferred_norm import DeferredNorm

# The tunable ops' arguments that outlive a step. Their other tensors have a row for each token.
_WEIGHTS = ("weight", "side_weight", "bias")


@dataclass(frozen=True)
class Call:
    """One layer's call of an op. It has the layer's own weights, and meta tensors for the rest."""

    op: Callable[..., Any]
    arguments: Mapping[str, Any]

    @property
    def is_attention(self) -> bool:
        return "cache" in self.arguments


def map_tensors(change: Callable[[str, Tensor], Tensor], name: str, value: Any) -> Any:
    """Changes an argument that is a tensor, or each tensor of a deferred norm."""
    if isinstance(value, DeferredNorm):
        keys = "hidden", "scaled", "squares"
        parts: Any = {key: change(key, getattr(value, key)) for key in keys}
        return replace(value, **parts)
    return change(name, value) if isinstance(value, Tensor) and name not in _WEIGHTS else value


class _Answering(dict[Problem, Choice]):
    """Choices that a function makes as they are asked for."""

    def __init__(self, answer: Callable[[Problem], Choice | None]) -> None:
        self._answer = answer

    def __bool__(self) -> bool:
        return True

    def get(self, problem: Any, default: Any = None) -> Any:
        return self._answer(Problem(*problem))


@contextlib.contextmanager
def choosing(answer: Callable[[Problem], Choice | None]) -> Iterator[None]:
    """Lets `answer` choose every plan, in place of the device's own choices."""
    device = current_device()
    before, device.choices = device.choices, _Answering(answer)
    try:
        yield
    finally:
        device.choices = before


def _is_on_the_host(argument: Any) -> bool:
    """Returns whether an op's argument is a weight that --cpu-offload-gb has moved."""
    parts = (
        [getattr(argument, f.name) for f in fields(argument)]
        if is_dataclass(argument)
        else [argument]
    )
    return any(isinstance(part, Tensor) and pinned_memory.holds(part) for part in parts)


def record(step: Callable[[], object]) -> dict[Problem, list[Call]]:
    """Runs `step` on the planners' own plans, and returns the calls that have each problem."""
    found: dict[Problem, list[Call]] = {}
    running: list[Call] = []

    def as_meta(_: str, tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor, device="meta")

    @contextlib.contextmanager
    def observe(op: Callable[..., Any], args: Any, kwargs: Any) -> Iterator[None]:
        given = inspect.signature(op).bind(*args, **kwargs).arguments
        running.append(Call(op, {key: map_tensors(as_meta, key, given[key]) for key in given}))
        yield
        running.pop()

    def note(problem: Problem) -> None:
        call = running[-1]
        # The bus sets the time of offloaded experts, and a call changes which are resident.
        if "experts" in call.arguments and not torch.is_tensor(call.arguments["experts"].records):
            return
        if any(map(_is_on_the_host, call.arguments.values())):  # the bus sets their time too
            return
        if call.arguments.get("adapters"):
            return  # its gate and up projections run apart, on the plan for both
        calls = found.setdefault(problem, [])
        if not calls or calls[-1] is not call:
            calls.append(call)

    with choices.observed_by(observe), choosing(note):
        step()
    return found
