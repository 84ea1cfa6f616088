"""Tunes a model's plans when that is due, and puts the stored ones to use before graphs are made.

Each rank times its own card and needs no other for that. The ranks only agree on which dummy steps
to run, since those may communicate.
"""

import functools
import hashlib
import time
from collections.abc import Callable, Sequence, Set
from typing import Any

import torch
from tqdm import tqdm
from vllm.config import CUDAGraphMode
from vllm.logger import init_logger

from vllm_arc import envs
from vllm_arc.device import current_device, watchdog
from vllm_arc.ops.choices import LIBRARY, Problem, bucket
from vllm_arc.parallel.communicator import ArcCommunicator, first_problem
from vllm_arc.selftest import startup_gate
from vllm_arc.tuning import tables
from vllm_arc.tuning.recording import Call, record
from vllm_arc.tuning.store import Entry, Store
from vllm_arc.tuning.tuner import Tuner, working_graphs
from vllm_arc.utils.messages import first_line
from vllm_arc.worker.graphs import step_graphs

logger = init_logger(f"vllm.{__name__}")

# The short form starts nothing after this. What is left of its 20 s is for the kernel that the
# driver may be building then.
SHORT_SECONDS = 16.0
_OUT_OF_TIME = "its time is up"

Step = tuple[int, bool]  # its tokens, and whether all its requests decode


def steps_of(runner: Any) -> list[Step]:
    """Returns a step for each bucket of rows that can be served, the smallest first.

    Smaller steps are the more frequent and the quicker to time, and depend more on their plans.
    """
    graphs, width = step_graphs.buckets(runner.vllm_config), runner.decode_query_len
    whole, piecewise = graphs[CUDAGraphMode.FULL], graphs[CUDAGraphMode.PIECEWISE]
    most = min(runner.max_num_tokens, runner.max_num_reqs * runner.max_model_len)
    requests = min(runner.max_num_reqs, most // width)
    # Past the graphs' sizes nothing is padded, so a step may be in any bucket.
    decodes = [*whole, *range(max(whole, default=0) + width, requests * width + 1, width)]
    mixed = [*piecewise, *range(max(piecewise, default=0) + 1, most + 1)]
    largest = {(bucket(tokens), False): tokens for tokens in mixed}
    if not runner.is_pooling_model:
        largest |= {(bucket(tokens), True): tokens for tokens in decodes}
    order = sorted(largest, key=lambda key: (not key[1] or largest[key] > width, key[0], -key[1]))
    return [(largest[key], key[1]) for key in order]


def record_step(runner: Any, step: Step) -> dict[Problem, list[Call]]:
    """Returns the problems of a dummy step, with those of its draft and its LM head."""
    tokens, decode = step

    def run() -> None:
        hidden, _ = runner._dummy_run(tokens, uniform_decode=decode)
        if decode and hidden is not None:
            runner.model.compute_logits(hidden[:tokens])

    with watchdog.deadline("a step to tune", watchdog.START_UP_STEPS), ArcCommunicator.alone():
        return record(run)


def _attempt(action: Callable[[], str | None]) -> str | None:
    """Returns why tuning must stop on some rank, which is what `action` returns or raises."""
    try:
        problem = action()
    except OSError as error:
        advice = "set VLLM_CACHE_ROOT to a writable directory"
        problem = f"its results cannot be kept ({error}); {advice}"
    except Exception as error:
        # Drivers and torch raise many types, and the planners' plans can serve after any of them.
        logger.debug("Tuning failed", exc_info=True)
        problem = first_line(error)
    return first_problem(problem)


class TunedPlans:
    """The tuning of one engine's start. `kernels` are those that its model can launch."""

    def __init__(self, runner: Any, kernels: Set[str]) -> None:
        self._runner, self._kernels, self._store = runner, kernels, Store()
        self._passes = functools.cache(self._self_test)
        self.entries: dict[Problem, Entry] = {}  # of the problems that this start has tuned
        self._steps: list[tables.Row] = []
        self.problem: str | None = None  # why it stopped early, if it did
        self.seconds = 0.0

    def _self_test(self, name: str) -> bool:
        """Default kernels have passed already, when the model was loaded."""
        if name == LIBRARY or name in self._kernels or not envs.selftest():
            return True
        config = self._runner.vllm_config
        dtype, cache = config.model_config.dtype, config.cache_config.cache_dtype
        return startup_gate.admit_alternative(name, dtype, cache)

    @torch.inference_mode()
    def prepare(self) -> None:
        """Does what VLLM_ARC_TUNE asks for. Every rank must call it."""
        mode, device = envs.tune(), current_device()
        if mode == "auto":
            mode = "short" if device.tunes_itself else "stored"
        device.choices = {}
        if mode == "off":
            return
        if mode != "stored":
            start = time.monotonic()
            self.problem = self._tune(mode, steps_of(self._runner), start)
            self.seconds = time.monotonic() - start
            self._log(mode)
            if device.is_gpu:
                torch.accelerator.empty_cache()  # a capture cannot free memory when it needs some
        self._use_stored()

    def _tune(self, mode: str, steps: Sequence[Step], start: float) -> str | None:
        runner = self._runner
        first: dict[Problem, list[Call]] = {}
        if problem := _attempt(lambda: first.update(record_step(runner, steps[0]))):
            return problem
        # Models whose first steps have the same problems are alike to the tuner.
        model = hashlib.sha256(repr(sorted(first)).encode()).hexdigest()[:16]
        if mode == "short" and not first_problem(None if self._store.has_started(model) else "new"):
            return None
        made = functools.cache(lambda: self._new_tuner(mode, model, start))

        def tune_step(step: Step) -> str | None:
            tuner, (tokens, decode) = made(), step
            recorded = first if step == steps[0] else record_step(runner, step)
            for entry in tuner.tune(recorded):
                self.entries[entry.problem] = entry
                # A server's log would get a line for each refresh.
                progress.set_postfix_str(f"{tokens} tokens, {self._counts()}", mode != "short")
            kind: tables.Row = {"Step": "decode" if decode else "mixed", "Tokens": tokens}
            self._steps.append(kind | tables.of_step(recorded, self.entries))
            return _OUT_OF_TIME if tuner.is_out_of_time() else None

        is_quiet = not runner.load_config.use_tqdm_on_load or runner.parallel_config.rank > 0
        with tqdm(steps, "Tuning", unit="step", disable=is_quiet) as progress:
            problems = (_attempt(functools.partial(tune_step, step)) for step in progress)
            return next(filter(None, problems), None)

    def _new_tuner(self, mode: str, model: str, start: float) -> Tuner:
        # This is noted first, so that a short form that hangs the card is not tried again.
        self._store.note_start(model)
        config = self._runner.vllm_config
        # Whoever turns graphs off may have a driver that fails on them.
        has_graphs = any(step_graphs.buckets(config).values())
        kinds = current_device().graphs_to_try() if has_graphs else ("list",)
        kind = working_graphs(kinds, config.model_config.dtype)
        if mode == "short":
            return Tuner(self._store, "short", kind, self._passes, start + SHORT_SECONDS)
        return Tuner(self._store, "full", kind, self._passes, again=mode == "again")

    def results(self) -> dict[str, Any]:
        return {
            "card": current_device().card.name,
            "file": str(self._store.path),
            "seconds": round(self.seconds, 1),
            "problem": self.problem,
            "changes": tables.changes(self.entries.values()),
            "steps": self._steps,
            "ops": tables.by_op(self.entries.values()),
        }

    def _counts(self) -> str:
        faster = sum(entry.choice is not None for entry in self.entries.values())
        return f"{faster} of {len(self.entries)} problems have a faster plan"

    def _log(self, mode: str) -> None:
        if self.problem and not self.problem.endswith(_OUT_OF_TIME):
            logger.warning("Tuning has stopped, and the rest keeps its plans: %s.", self.problem)
        elif self.entries and mode == "short":
            logger.info(
                "This first start tuned for %.0f s: %s. `vllm-arc tune` does %s, and "
                "VLLM_ARC_TUNE=stored skips this.",
                self.seconds,
                self._counts(),
                "the rest" if self.problem else "it more thoroughly",
            )
        elif self.entries:
            logger.info("Tuned for %.0f s: %s.", self.seconds, self._counts())

    def _use_stored(self) -> None:
        """Reads the file anew, so that ranks on like cards, and later starts, all choose alike."""
        device, chosen = current_device(), {}
        for problem, entry in self._store.read().items():
            if entry.choice and self._is_usable(problem, entry.choice.kernel):
                chosen[problem] = entry.choice
        device.choices = chosen
        if chosen:
            logger.info(
                "Tuned plans from %s replace the defaults, and may move the row counts at which "
                "torch's matrix product serves.",
                self._store.path,
            )

    def _is_usable(self, problem: Problem, name: str) -> bool:
        """Builds a chosen kernel and tests it, unless it is another model's."""
        device = current_device()
        if name == LIBRARY:
            return not self._kernels.isdisjoint(device.row_variants(problem.kernels))
        if (device.manifest.kernels[name].alternative_to or name) not in self._kernels:
            return False
        return self._passes(name) and bool(device.kernels[name])
