"""Graphs of the model's step: full for decode, and piecewise around attention for mixed batches.

vLLM's runner asks its graph manager how to pad a batch, and then has it run the step. StepGraphs
takes that manager's place.
"""

import contextlib
import gc
import time
from bisect import bisect_left
from collections.abc import Callable, Generator
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from tqdm import tqdm
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor

from vllm_arc.config.memory_footprint import unpacking_bytes
from vllm_arc.device import current_device
from vllm_arc.device.graphs import KINDS, Graph
from vllm_arc.parallel import communicator
from vllm_arc.parallel.communicator import ArcCommunicator, all_problems, first_problem
from vllm_arc.utils.messages import first_line
from vllm_arc.worker.graphs.draft_graphs import DraftGraphs
from vllm_arc.worker.graphs.dummy_step import DummyStep, output_tensors

logger = init_logger(f"vllm.{__name__}")

FULL, PIECEWISE = CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE
# A replay launches the same kernels as an eager step, but torch.matmul may add in another order.
_TOLERANCE = 0.01


def buckets(config: VllmConfig) -> dict[CUDAGraphMode, list[int]]:
    """Returns the batch sizes to capture, in tokens. A decoding request has 1 + drafts tokens."""
    settings, width = config.compilation_config, 1 + config.num_speculative_tokens
    return {
        FULL: [width * requests for requests in settings.decode_cudagraph_capture_request_sizes],
        PIECEWISE: settings.prefill_cudagraph_capture_token_sizes,
    }


def memory_estimate(config: VllmConfig, scratch_bytes: int) -> int:
    """Returns the bytes to reserve for the graphs' shared activations and their command lists."""
    sizes = [size for some in buckets(config).values() for size in some]
    if not sizes:
        return 0
    token_bytes = 64 * config.model_config.get_hidden_size()
    scratch_bytes += unpacking_bytes(config)
    return scratch_bytes + max(sizes) * token_bytes + len(sizes) * (4 << 20)


def _max_row_error(replayed: torch.Tensor, eager: torch.Tensor) -> float:
    """Returns the largest relative L2 error of a row. A NaN on one side only makes it large."""
    replayed, eager = (x.cpu().float().nan_to_num(1e9, 1e9, -1e9) for x in (replayed, eager))
    return float(((replayed - eager).norm(dim=-1) / eager.norm(dim=-1).clamp(min=1e-6)).max())


class StepGraphs:
    """Captures, checks and replays a graph for each bucket, in place of vLLM's graph manager."""

    def __init__(self) -> None:
        self._graphs: dict[tuple[CUDAGraphMode, int], tuple[Graph, torch.Tensor]] = {}
        self._sizes: dict[CUDAGraphMode, list[int]] = {FULL: [], PIECEWISE: []}
        self._decode_query_len = 1  # tokens of each request in a full graph
        self.drafts: DraftGraphs | None = None  # those that follow the whole graphs
        self.kind: str | None = None  # the key of KINDS that is in use
        self.problem: str | None = None  # why steps run eagerly, if they do
        self.seconds = 0.0
        self._checked_kind: str | None = None  # the kind whose replays have matched eager steps
        self.holds_collectives = False

    def capture(self, runner: Any) -> None:
        """Captures every bucket, and keeps the graphs only if all of them match an eager step.

        After release(), it captures the kind that has passed once, and does not check it again.
        """
        sizes, start = buckets(runner.vllm_config), time.perf_counter()
        # The largest bucket comes first, so that the others reuse its memory.
        wanted = sorted(
            ((mode, size) for mode in sizes for size in sizes[mode]), key=lambda b: -b[1]
        )
        if not wanted or (self.problem and not self._checked_kind):
            return
        self.holds_collectives = self._capture_with_collectives(runner, wanted)
        if not self.holds_collectives:
            with ArcCommunicator.alone():
                self.problem = first_problem(self._capture_the_best_kind(runner, wanted))
        if self.problem:
            self._discard()
            logger.warning(
                "Graphs cannot be used, so steps run eagerly, which is right but slower: %s. "
                "-cc.cudagraph_mode=NONE skips this attempt.",
                self.problem,
            )
            return
        if self.drafts:
            runner.speculator.propose = self.drafts.propose
        self._decode_query_len = runner.decode_query_len
        self._sizes, self.seconds = sizes, time.perf_counter() - start
        was_checked, self._checked_kind = self._checked_kind, self.kind
        logger.info(
            "Graphs captured %s in %.1f s, as %s: whole for %s decoding requests%s, "
            "piecewise for %s tokens%s",
            "again" if was_checked else "and checked",
            self.seconds,
            KINDS[str(self.kind)],
            [size // self._decode_query_len for size in sizes[FULL]],
            " and their drafts" if self.drafts else "",
            sizes[PIECEWISE],
            ", with the collectives inside" if self.holds_collectives else "",
        )

    def _capture_with_collectives(
        self, runner: Any, wanted: list[tuple[CUDAGraphMode, int]]
    ) -> bool:
        """Returns whether graphs that hold the collectives match eager steps on every rank."""
        has_failed_before = self._checked_kind and not self.holds_collectives
        if has_failed_before or not communicator.graphs_may_hold_collectives():
            return False
        # A rank that fails halfway may stall the others, so each first finds a kind that works.
        with ArcCommunicator.alone():
            self._capture_the_best_kind(runner, wanted[-1:])
        kind, *others = communicator.of_all_ranks(self.kind)
        self._discard()
        problem: str | None = "the ranks have no kind of graph in common"
        if kind and set(others) == {kind}:
            with ArcCommunicator.in_graphs():
                problem = self._capture_and_check(runner, wanted, kind, together=True)
        if not problem:
            self.kind = kind
            return True
        communicator.recover()
        self._discard()
        self._checked_kind = None  # the pieces have yet to be checked
        logger.warning(
            "Graphs cannot hold the collectives, so they end at each one, which is right but "
            "slower: %s. VLLM_ARC_COLLECTIVE_GRAPHS=off skips this attempt.",
            problem,
        )
        return False

    def _capture_the_best_kind(
        self, runner: Any, wanted: list[tuple[CUDAGraphMode, int]]
    ) -> str | None:
        """Tries each kind of graph until one works, and otherwise returns the last one's problem.

        Each rank chooses for its own card.
        """
        kinds = (self._checked_kind,) if self._checked_kind else current_device().graphs_to_try()
        for kind, following in zip_longest(kinds, kinds[1:]):
            if not (problem := self._capture_and_check(runner, wanted, kind)):
                self.kind = kind
                break
            if following:
                self._discard()
                logger.warning(
                    "Steps cannot be replayed from %s (%s), so %s are tried. "
                    "VLLM_ARC_GRAPHS=%s skips the first attempt.",
                    KINDS[kind],
                    problem,
                    KINDS[following],
                    following,
                )
        return problem

    def release(self, runner: Any) -> None:
        """Drops the graphs, since the tensors whose addresses they hold are about to move."""
        if self.drafts:
            del runner.speculator.propose
        self._sizes = {FULL: [], PIECEWISE: []}
        self._discard()

    def _discard(self) -> None:
        """Drops the graphs and frees their memory."""
        self._graphs.clear()
        self.kind = self.drafts = None
        gc.collect()
        torch.accelerator.empty_cache()

    def _capture_and_check(
        self,
        runner: Any,
        wanted: list[tuple[CUDAGraphMode, int]],
        kind: str,
        together: bool = False,
    ) -> str | None:
        """Returns the first problem. With `together`, all ranks stop at the same part."""
        with contextlib.closing(self._parts(runner, wanted, kind)) as parts:
            while True:
                problem, is_done = None, False
                try:
                    is_done = not next(parts, False)
                except Exception as error:
                    # Drivers and torch raise many types, and eager steps can still serve after any.
                    logger.debug("Graph capture failed", exc_info=True)
                    problem = first_line(error)
                    if together:
                        communicator.interrupt()
                if (problem := all_problems(problem) if together else problem) or is_done:
                    return problem

    def _parts(
        self, runner: Any, wanted: list[tuple[CUDAGraphMode, int]], kind: str
    ) -> Generator[bool, None, None]:
        """Captures and checks the buckets, and pauses wherever the ranks may have to agree."""
        self.drafts = DraftGraphs(runner) if DraftGraphs.suits(runner) else None
        is_quiet = bool(self._checked_kind) or not runner.load_config.use_tqdm_on_load
        with current_device().capturing(kind) as new_graph:
            for bucket in tqdm(wanted, "Capturing graphs", disable=is_quiet):
                self._capture(runner, new_graph, *bucket)
                yield True
        unchecked = () if self._checked_kind else wanted
        for mode, size in tqdm(unchecked, "Checking graphs", disable=is_quiet):
            step = self._check(runner, mode, size)
            yield True
            if self.drafts and mode == FULL:
                with step.context():
                    self.drafts.check(step, partial(self._replay, mode, size))
            yield True

    def _capture(
        self, runner: Any, new_graph: Callable[[bool], Graph], mode: CUDAGraphMode, size: int
    ) -> None:
        step, graph = DummyStep(runner, size, decode=mode == FULL), new_graph(mode == PIECEWISE)
        with step.context():
            step.forward()  # builds kernels and oneDNN's plans, which cannot happen in a capture
        # A piecewise graph must not depend on the batch, so it gets no attention metadata.
        with step.context(with_attention=mode == FULL):
            self._graphs[mode, size] = graph, (output := graph.capture(step.forward))
        if self.drafts and mode == FULL:
            self.drafts.capture(new_graph(False), step, output)

    def _check(self, runner: Any, mode: CUDAGraphMode, size: int) -> DummyStep:
        """Raises if a replay on new inputs differs from an eager step, and returns that step."""
        step = DummyStep(runner, size, decode=mode == FULL)
        step.randomize()
        with step.context():
            step.clear_pages()
            replayed = torch.cat(output_tensors(self._replay(mode, size)), -1)
            step.clear_pages()
            difference = _max_row_error(replayed, torch.cat(output_tensors(step.forward()), -1))
        communicator.raise_if_failed()  # both results would then be NaN
        if difference > _TOLERANCE:
            kind = "whole" if mode == FULL else "piecewise"
            raise RuntimeError(
                f"the {kind} replay of {size} tokens differs from an eager step by {difference:.0%}"
            )
        return step

    def _replay(self, mode: CUDAGraphMode, size: int) -> torch.Tensor:
        graph, hidden_states = self._graphs[mode, size]
        graph.replay()
        return hidden_states

    # vLLM's runner calls the methods below.

    def dispatch(
        self, num_reqs: int, num_tokens: int, uniform_token_count: int | None, **_: object
    ) -> BatchExecutionDescriptor:
        """Returns the smallest bucket that holds the batch, or mode NONE for an eager step."""
        for mode in (
            (FULL, PIECEWISE) if uniform_token_count == self._decode_query_len else (PIECEWISE,)
        ):
            sizes = self._sizes[mode]
            if sizes and 0 < num_tokens <= sizes[-1]:
                size = sizes[bisect_left(sizes, num_tokens)]
                if mode == FULL:
                    return BatchExecutionDescriptor(
                        mode,
                        size,
                        size // self._decode_query_len,
                        uniform_token_count=self._decode_query_len,
                    )
                return BatchExecutionDescriptor(mode, size, None)
        return BatchExecutionDescriptor(CUDAGraphMode.NONE, num_tokens, num_reqs)

    def run_fullgraph(self, desc: BatchExecutionDescriptor) -> torch.Tensor:
        return self._replay(FULL, desc.num_tokens)

    def run_pw_graph(self, model: torch.nn.Module, model_inputs: object) -> torch.Tensor:
        return self._replay(PIECEWISE, get_forward_context().batch_descriptor.num_tokens)
