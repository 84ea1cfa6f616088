"""The plans that the tuner has chosen, which replace the planners' own.

An op names its `Problem` and looks for a `Choice` at every call, so no trace or fused op holds one.
A graph does, and must be captured after the choices are made. vllm_arc/tuning/ makes them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, ParamSpec, TypeVar

from vllm_arc.device.base import Device

LIBRARY = "library"  # stands for a kernel in a Choice of torch's matrix product

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
# It is given an op and the op's arguments, and returns a context for the call.
Observer = Callable[[Callable[..., Any], Any, Any], contextlib.AbstractContextManager[None]]
_observer: Observer | None = None


class Problem(NamedTuple):
    """The calls of an op that share one plan. tuning/candidates.py names each op's sizes."""

    op: str
    kernels: str  # the default instance, or the row_family of a GEMM
    rows: int  # the end of their bucket
    sizes: tuple[int, ...]
    variant: str = ""  # a gated activation, or the format of a KV cache


class Choice(NamedTuple):
    """How to run a problem."""

    kernel: str
    splits: int = 0  # of K or of the keys; 0 leaves the grid to the planner
    more_blocks: int = 0  # the tiled GEMM's blocks of rows, beyond the fewest that hold them
    teams: int = 1  # of the tiled GEMM's work-groups


def bucket(rows: int) -> int:
    """Rounds up to 1, 2, 3, 4, 6, 8, 12, 16 and so on.

    From 32 to 512, where the best plan changes most often, there are four buckets to an octave.
    """
    step = 1 << max((rows - 1).bit_length() - (3 if 32 < rows <= 512 else 2), 0)
    return rows + -rows % step


def look_up(
    device: Device, op: str, kernels: str, rows: int, *sizes: int, variant: str | None = None
) -> Choice | None:
    """Returns the choice for a call, or None if the planner decides."""
    if not device.choices:
        return None
    return device.choices.get((op, kernels, bucket(rows), sizes, variant or ""))


def op_of(device: Device, choice: Choice) -> str:
    """Returns the catalog's op of the chosen kernel, or LIBRARY."""
    return LIBRARY if choice.kernel == LIBRARY else device.manifest.kernels[choice.kernel].op


def tunable(op: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Marks an op that calls look_up(), so that the tuner can see its calls and repeat them."""

    @functools.wraps(op)
    def observed(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if _observer is None:
            return op(*args, **kwargs)
        with _observer(op, args, kwargs):
            return op(*args, **kwargs)

    return observed


@contextlib.contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    global _observer
    _observer = observer
    try:
        yield
    finally:
        _observer = None
