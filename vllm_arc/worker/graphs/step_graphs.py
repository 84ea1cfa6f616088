"""Graphs of the model's step: whole for decode, and in pieces around attention for mixed batches.

vLLM's runner asks its graph manager how to pad a batch, and then has it run the step. This is ours.
"""

import gc
import time
from bisect import bisect_left
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import torch
from tqdm import tqdm
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor

from vllm_arc.device import current_device
from vllm_arc.device.graphs import KINDS, Graph
from vllm_arc.ops.packed_gemm import SCRATCH_BYTES
from vllm_arc.parallel.communicator import ArcCommunicator, first_problem
from vllm_arc.worker.graphs.dummy_step import DummyStep

logger = init_logger(f"vllm.{__name__}")

FULL, PIECEWISE = CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE
# A replay launches the same kernels as an eager step, but torch's library may add in another order.
_TOLERANCE = 0.01


def buckets(config: VllmConfig) -> dict[CUDAGraphMode, list[int]]:
    """In tokens. With speculation, a decoding request has several."""
    settings, width = config.compilation_config, 1 + config.num_speculative_tokens
    return {
        FULL: [width * requests for requests in settings.decode_cudagraph_capture_request_sizes],
        PIECEWISE: settings.prefill_cudagraph_capture_token_sizes,
    }


def memory_estimate(config: VllmConfig, scratch_bytes: int) -> int:
    """What to keep from the KV cache: the graphs' shared activations, and their command lists."""
    sizes = [size for some in buckets(config).values() for size in some]
    if not sizes:
        return 0
    token_bytes = 64 * config.model_config.get_hidden_size()
    return scratch_bytes + 2 * SCRATCH_BYTES + max(sizes) * token_bytes + len(sizes) * (4 << 20)


def _rows(output: Any) -> torch.Tensor:
    """A copy of the hidden states, or of what a pipeline stage hands on."""
    return torch.cat(list(getattr(output, "tensors", {"": output}).values()), -1)


def _difference(replayed: torch.Tensor, eager: torch.Tensor) -> float:
    """Of the worst row, relative to its length. NaN in one of the two counts as all."""
    replayed, eager = (x.cpu().float().nan_to_num(1e9, 1e9, -1e9) for x in (replayed, eager))
    return float(((replayed - eager).norm(dim=-1) / eager.norm(dim=-1).clamp(min=1e-6)).max())


class StepGraphs:
    def __init__(self) -> None:
        self._graphs: dict[tuple[CUDAGraphMode, int], tuple[Graph, torch.Tensor]] = {}
        self._sizes: dict[CUDAGraphMode, list[int]] = {FULL: [], PIECEWISE: []}
        self._width = 1  # tokens of a request in a whole graph
        self.kind: str | None = None  # of the graphs that are in use
        self.problem: str | None = None  # why steps run eagerly
        self.seconds = 0.0

    def capture(self, runner: Any) -> None:
        """Captures every bucket, and keeps them only if all replay what an eager step gives."""
        sizes, start = buckets(runner.vllm_config), time.perf_counter()
        # Largest first, so that the others fit into its memory.
        wanted = sorted(
            ((mode, size) for mode in sizes for size in sizes[mode]), key=lambda b: -b[1]
        )
        if not wanted:
            return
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
        self._width = runner.decode_query_len
        self._sizes, self.seconds = sizes, time.perf_counter() - start
        logger.info(
            "Graphs captured and checked in %.1f s, as %s: whole for %s decoding requests, "
            "piecewise for %s tokens",
            self.seconds,
            KINDS[str(self.kind)],
            [size // self._width for size in sizes[FULL]],
            sizes[PIECEWISE],
        )

    def _capture_the_best_kind(
        self, runner: Any, wanted: list[tuple[CUDAGraphMode, int]]
    ) -> str | None:
        """Returns the last kind's problem if none works. Each rank chooses for its own card."""
        kinds = current_device().graphs_to_try()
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

    def _discard(self) -> None:
        """Gives the memory of the graphs back."""
        self._graphs.clear()
        self.kind = None
        gc.collect()
        torch.accelerator.empty_cache()

    def _capture_and_check(
        self, runner: Any, wanted: list[tuple[CUDAGraphMode, int]], kind: str
    ) -> str | None:
        try:
            with current_device().capturing(kind) as new_graph:
                for bucket in tqdm(
                    wanted, "Capturing graphs", disable=not runner.load_config.use_tqdm_on_load
                ):
                    self._capture(runner, new_graph, *bucket)
            for bucket in wanted:
                self._check(runner, *bucket)
        except (
            Exception
        ) as error:  # drivers and torch raise many kinds, and eager steps need none of this
            logger.debug("Graph capture failed", exc_info=True)
            return str(error).partition("\n")[0].rstrip(".") or repr(error)
        return None

    def _capture(
        self, runner: Any, new_graph: Callable[[bool], Graph], mode: CUDAGraphMode, size: int
    ) -> None:
        step, graph = DummyStep(runner, size, decode=mode == FULL), new_graph(mode == PIECEWISE)
        with step.context():
            step.forward()  # builds kernels and the library's plans, which a capture cannot
        # A piece must not depend on the batch, so it is not shown one.
        with step.context(with_attention=mode == FULL):
            self._graphs[mode, size] = graph, graph.capture(step.forward)

    def _check(self, runner: Any, mode: CUDAGraphMode, size: int) -> None:
        step = DummyStep(runner, size, decode=mode == FULL)
        step.randomize()
        with step.context():
            step.clear_pages()
            replayed = _rows(self._replay(mode, size))
            step.clear_pages()
            difference = _difference(replayed, _rows(step.forward()))
        if difference > _TOLERANCE:
            kind = "whole" if mode == FULL else "piecewise"
            raise RuntimeError(
                f"the {kind} replay of {size} tokens differs from an eager step by {difference:.0%}"
            )

    def _replay(self, mode: CUDAGraphMode, size: int) -> torch.Tensor:
        graph, hidden_states = self._graphs[mode, size]
        graph.replay()
        return hidden_states

    # What follows is called by vLLM's runner.

    def dispatch(
        self, num_reqs: int, num_tokens: int, uniform_token_count: int | None, **_: object
    ) -> BatchExecutionDescriptor:
        for mode in (FULL, PIECEWISE) if uniform_token_count == self._width else (PIECEWISE,):
            sizes = self._sizes[mode]
            if sizes and 0 < num_tokens <= sizes[-1]:
                size = sizes[bisect_left(sizes, num_tokens)]
                if mode == FULL:
                    return BatchExecutionDescriptor(
                        mode, size, size // self._width, uniform_token_count=self._width
                    )
                return BatchExecutionDescriptor(mode, size, None)
        return BatchExecutionDescriptor(CUDAGraphMode.NONE, num_tokens, num_reqs)

    def run_fullgraph(self, desc: BatchExecutionDescriptor) -> torch.Tensor:
        return self._replay(FULL, desc.num_tokens)

    def run_pw_graph(self, model: torch.nn.Module, model_inputs: object) -> torch.Tensor:
        return self._replay(PIECEWISE, get_forward_context().batch_descriptor.num_tokens)
