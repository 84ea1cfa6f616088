"""Graphs of the drafter. Each holds all of a speculator's propose(), for one whole graph's batch.

vLLM's speculators capture parts of themselves, each in its own way, and run Python between the
passes. When every request verifies drafts, though, the work of any of them depends only on the
number of requests. So propose() itself is captured, on a batch whose spare rows are padding.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
from vllm.v1.worker.gpu.spec_decode.utils import get_drafter_hidden_states

from vllm_arc.device.graphs import Graph
from vllm_arc.worker.graphs.dummy_step import DummyStep, output_tensors

# torch.matmul may add in another order in a replay. That can turn a near tie, and with it the later
# drafts of a request, whereas a graph that has baked in an input gets nearly all of them wrong.
_MOST_DIFFERING = 0.5


class DraftGraphs:
    """Captures, checks and replays the drafts that follow each whole graph of the model."""

    @staticmethod
    def suits(runner: Any) -> bool:
        """Returns whether a model drafts, with no ranks that agree on each pass's size."""
        return isinstance(runner.speculator, DraftModelSpeculator) and runner.dp_size == 1

    def __init__(self, runner: Any) -> None:
        self._runner, self._speculator = runner, runner.speculator
        # By the batch's tokens: the graph, the model's hidden states that it reads, and its drafts.
        self._graphs: dict[int, tuple[Graph, Tensor, Tensor]] = {}
        self._idx_mapping = torch.full_like(self._speculator.idx_mapping, -1)
        self._sampled, self._rejected = torch.zeros(
            2, runner.max_num_reqs, dtype=torch.int32, device=runner.device
        )
        self._staged: InputBatch | None = None  # the batch whose requests the buffers describe

    def _call(self, step: DummyStep, model_output: Any) -> Callable[[], Tensor]:
        """Returns a call of propose() on `step` that reads only buffers of a fixed address."""
        runner, speculator, rows = self._runner, self._speculator, step.requests
        hidden_states, *aux_hidden_states = output_tensors(model_output)
        arguments = (
            step.as_batch(self._idx_mapping[:rows]),
            *step.attention,
            get_drafter_hidden_states(runner.model, hidden_states),
            aux_hidden_states or None,
            self._sampled[:rows],
            self._rejected[:rows],
            runner.req_states.last_sampled_tokens,
            runner.req_states.next_prefill_tokens,
            speculator.temperature,
            speculator.seeds,
        )

        def propose() -> Tensor:
            with runner.draft_context():
                return type(speculator).propose(speculator, *arguments)

        return propose

    def capture(self, graph: Graph, step: DummyStep, model_output: Any) -> None:
        """Captures the drafts that follow the model's graph of `step`, which fills that output."""
        self._stage_rows(self._idx_mapping[:0])
        for tensor in output_tensors(model_output):
            tensor.zero_()  # the capture has not computed them
        propose = self._call(step, model_output)
        propose()  # builds kernels and oneDNN's plans, which cannot happen in a capture
        graph.has_host_work = True
        self._graphs[step.tokens] = graph, output_tensors(model_output)[0], graph.capture(propose)

    def check(self, step: DummyStep, replay_model: Callable[[], Any]) -> None:
        """Raises if a replay on new inputs drafts other tokens than an eager call."""
        graph, _, drafts = self._graphs[step.tokens]
        results = []
        for is_replay in (True, False):
            live = step.randomize()  # the drafter overwrites the step's slots
            step.clear_pages()
            rows = torch.arange(live, device=drafts.device)
            self._stage_rows(rows)
            self._rejected[:live] = rows % self._runner.decode_query_len
            self._sampled[:live] = self._runner.decode_query_len - self._rejected[:live]
            model_output = replay_model()
            graph.replay() if is_replay else self._call(step, model_output)()
            results.append(drafts[:live].cpu().clone())
        differing = float((results[0] != results[1]).float().mean())
        if differing > _MOST_DIFFERING:
            raise RuntimeError(
                f"the replayed drafts of {step.requests} requests differ from eager ones "
                f"by {differing:.0%}"
            )

    def _stage_rows(self, idx_mapping: Tensor) -> None:
        rows, self._staged = len(idx_mapping), None
        self._idx_mapping[:rows] = idx_mapping
        self._idx_mapping[rows:] = -1
        self._sampled[rows:] = self._rejected[rows:] = 0

    def propose(self, *args: Any, **kwargs: Any) -> Tensor:
        """Stands for the speculator's propose(), which it calls if no graph fits."""
        speculator = self._speculator
        # The runner's dummy steps pass every argument by name, and have no drafts to verify.
        drafts = self._replay(*args, **kwargs) if args else None
        return type(speculator).propose(speculator, *args, **kwargs) if drafts is None else drafts

    def _replay(
        self,
        batch: InputBatch,
        attn_metadata: object,
        slot_mappings: object,
        hidden_states: Tensor,
        aux_hidden_states: object,
        sampled: Tensor,  # [num_reqs]
        rejected: Tensor,  # [num_reqs]
        last_sampled: Tensor,
        next_prefill_tokens: Tensor,
        temperatures: Tensor,  # [max_num_reqs]
        seeds: Tensor,  # [max_num_reqs]
        *,
        num_speculative_tokens: int,
        mm_inputs: tuple[list[Tensor], Tensor] | None,
        dp_sync_state: object,
    ) -> Tensor | None:
        """Returns the drafts [num_reqs, num_speculative_tokens], or None if no graph fits."""
        speculator, rows = self._speculator, batch.num_reqs
        graph, source, drafts = self._graphs.get(batch.num_tokens_after_padding, (None,) * 3)
        if (
            graph is None
            or drafts is None
            or hidden_states is not source  # the model did not run from its whole graph
            or num_speculative_tokens != speculator.num_speculative_steps
            or (mm_inputs and mm_inputs[0])
        ):
            return None
        if batch is not self._staged:  # a steady decode step repeats its batch
            self._stage_rows(batch.idx_mapping)
            speculator.temperature.copy_(temperatures)
            speculator.seeds.copy_(seeds)
            self._staged = batch
        self._sampled[:rows].copy_(sampled)
        self._rejected[:rows].copy_(rejected)
        graph.replay()
        return drafts[:rows]
