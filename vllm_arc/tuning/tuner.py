"""Tunes the problems of a model's steps, one at a time, and stores each result at once."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Literal

import torch

from vllm_arc.device import DeviceError, current_device, watchdog
from vllm_arc.ops.choices import LIBRARY, Choice, Problem
from vllm_arc.selftest import checks
from vllm_arc.selftest.problems import library
from vllm_arc.tuning import verification
from vllm_arc.tuning.candidates import candidates
from vllm_arc.tuning.contest import contest
from vllm_arc.tuning.recording import Call, choosing
from vllm_arc.tuning.store import Entry, Store
from vllm_arc.tuning.timing import Replays, Timer, cache_flusher
from vllm_arc.tuning.workloads import step_bytes, workloads

logger = logging.getLogger(f"vllm.{__name__}")

Form = Literal["short", "full"]
_FINAL_ROUNDS = {"short": 7, "full": 15}


class _OutOfTimeError(Exception):
    pass


def working_graphs(kinds: Sequence[str], dtype: torch.dtype) -> str:
    """Returns the first kind of graph whose replay passes its self-test."""
    for kind in kinds:
        check = checks.Check("graphs", kind, dtype, partial(library.graph_replay, dtype, kind))
        if not (problem := checks.run(check).problem):
            return kind
    raise DeviceError(f"no kind of graph can be replayed ({problem})")


class Tuner:
    """Times problems on the current device, from graphs of the given `kind`.

    It starts nothing after `deadline`, a time.monotonic(). With `again`, it also times what an
    earlier run has stored. `passes(kernel)` runs the self-test of an alternative tiling.
    """

    def __init__(
        self,
        store: Store,
        form: Form,
        kind: str,
        passes: Callable[[str], bool] = lambda kernel: True,
        deadline: float = math.inf,
        again: bool = False,
    ) -> None:
        self._store, self._form, self._kind, self._passes = store, form, kind, passes
        self._deadline, self._flush = deadline, cache_flusher()
        self._broken: set[str] = set()  # kernels that the driver cannot build
        stored = {} if again else store.read()
        self._done = {key: one for key, one in stored.items() if one.form in ("full", form)}
        self._seen: set[Problem] = set()

    def is_out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    def _check_time(self) -> None:
        if self.is_out_of_time():
            raise _OutOfTimeError

    def tune(self, recorded: Mapping[Problem, Sequence[Call]]) -> Iterator[Entry]:
        """Yields the entry of each new problem of a step, those that take longest first."""
        device = current_device()
        for problem in sorted(recorded, key=lambda one: -step_bytes(one, recorded[one])):
            if problem in self._seen or not candidates(device, problem):
                continue
            self._seen.add(problem)
            if not (entry := self._done.get(problem)):
                try:
                    with watchdog.deadline("the tuning of a plan", watchdog.START_UP_STEPS):
                        entry = self._time(problem, recorded[problem])
                except _OutOfTimeError:
                    return
                except torch.OutOfMemoryError:
                    logger.warning("There is no memory to tune %s, which keeps its plan.", problem)
                    continue
                finally:
                    if device.is_gpu:
                        torch.accelerator.empty_cache()
                self._store.add(entry)
            yield entry

    def _timer(self, problem: Problem, replays: Replays, choice: Choice | None) -> Timer | None:
        self._check_time()  # a kernel's first use builds it, which can take the driver seconds
        if choice and choice.kernel != LIBRARY:
            if choice.kernel in self._broken:
                return None
            try:
                current_device().kernels[choice.kernel]
            except DeviceError as error:
                logger.warning("The tuner leaves out a kernel. %s", error)
                self._broken.add(choice.kernel)
                return None
        with choosing({problem: choice}.get):
            timer = replays.capture()

        def sample() -> float:
            self._check_time()
            return timer()

        return sample

    def _time(self, problem: Problem, calls: Sequence[Call]) -> Entry:
        self._check_time()
        device, cases = current_device(), workloads(problem, calls)
        with choosing(lambda _: None), device.capturing(self._kind) as new_graph:
            replays = [Replays(case, new_graph, self._flush) for case in cases]
            seconds, winners = contest(
                lambda index, choice: self._timer(problem, replays[index], choice),
                len(cases),
                candidates(device, problem),
                _FINAL_ROUNDS[self._form],
            )
        chosen, share = None, 1.0
        for winner in winners:
            self._check_time()
            if not self._passes(winner.choice.kernel):
                continue
            if not (fault := verification.fault(problem, winner.choice, cases[0].calls[0])):
                chosen, share = winner
                break
            logger.warning(
                "%s is not used for %s, because it is wrong: %s. Please report this.",
                winner.choice,
                problem,
                fault,
            )
        return Entry(
            problem=problem,
            choice=chosen,
            form=self._form,
            default_us=round(1e6 * seconds, 2),
            chosen_us=round(1e6 * seconds * share, 2),
        )
