"""Runs the load on an engine in this process, for a device that no server can select."""

import itertools
import time
from typing import Any

import psutil
import torch

from benchmarks.load.mix import Outcome, Request
from vllm_arc.device import current_device


class Engine:
    """A target of the load that steps a vLLM `LLM` directly."""

    def __init__(self, llm: Any) -> None:
        self._llm, self._names = llm, map(str, itertools.count())
        self.longest = llm.model_config.max_model_len

    def _add(self, name: str, request: Request) -> bool:
        """Adds a request to the engine, and returns whether it was accepted."""
        from vllm import SamplingParams
        from vllm.exceptions import VLLMValidationError

        settings = dict(request.body)
        try:
            prompt = {"prompt_token_ids": settings.pop("prompt")}
            self._llm.llm_engine.add_request(name, prompt, SamplingParams(**settings))
        except (VLLMValidationError, ValueError, TypeError):
            return False
        return True

    def run(self, requests: list[Request], clients: int) -> list[Outcome]:
        engine, waiting, outcomes = self._llm.llm_engine, requests[::-1], []
        active: dict[str, tuple[Request, float]] = {}
        while waiting or active:
            while waiting and len(active) < clients:
                name, request, start = next(self._names), waiting.pop(), time.monotonic()
                if self._add(name, request):
                    active[name] = request, start
                else:
                    outcomes.append(Outcome(request, 400, time.monotonic() - start))
            for output in engine.step() if active else ():
                request, start = active[output.request_id]
                if output.finished or request.kind == "abandoned":
                    engine.abort_request([output.request_id])
                    del active[output.request_id]
                    positions = (output.prompt_logprobs or [])[1:]
                    logprobs = [next(iter(position.values())).logprob for position in positions]
                    tokens = len(output.outputs[0].token_ids)
                    outcomes.append(
                        Outcome(request, 200, time.monotonic() - start, tokens, logprobs)
                    )
        while engine.has_unfinished_requests():
            engine.step()
        return outcomes

    def memory(self) -> int:
        device = current_device()
        reserved = getattr(torch, device.torch_type).memory_reserved() if device.is_gpu else 0
        return reserved + psutil.Process().memory_info().rss

    def preemptions(self) -> int:
        return next(m.value for m in self._llm.get_metrics() if m.name == "vllm:num_preemptions")
