"""Replaces the forward pass of a loaded model with its fused program."""

import inspect
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import fx
from transformers.utils import ModelOutput
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.sequence import IntermediateTensors

from vllm_arc.compilation import passes, torch_operations, trace_cache
from vllm_arc.compilation.dynamo_backend import tensor_inputs, trace_call
from vllm_arc.compilation.program import Program
from vllm_arc.compilation.trace_format import UntraceableError, to_graph
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.patches import on_demand

logger = init_logger(f"vllm.{__name__}")

# Dynamo would treat a size of 1 as a constant. A prime is unlikely to equal another of the sizes.
_TRACED_TOKENS = 11


@dataclass
class FusionReport:
    fused: Counter[str] = field(default_factory=Counter)  # how often each pass fired
    cached: bool = False  # whether the trace came from the cache
    problem: str | None = None  # why the model is served unfused
    seconds: float = 0.0
    on_torch: Counter[str] = field(default_factory=Counter)  # the operations between our kernels


def as_forward(graph: fx.Graph, kept: list[torch.Tensor] | None = None) -> Callable[..., Any]:
    """Returns a function that runs `graph`, and is called like the traced module's forward.

    It appends to `kept` what the module did when it was traced.
    """
    tokens, *_ = graph.nodes
    inputs = [node for node in graph.nodes if "input" in node.meta]
    program = Program(graph.nodes, [tokens, *inputs], graph.output_node().args)
    names = [node.meta["input"] for node in inputs]
    name, dim = next((n.meta["input"], dim) for n in inputs for dim in n.meta["token_dims"])
    handed_on = graph.output_node().meta.get("names")
    container = graph.output_node().meta.get("container")
    output_class: Any = container and getattr(sys.modules[container[0]], container[1])
    if container and not issubclass(output_class, ModelOutput):
        raise UntraceableError(f"its trace returns a {container[1]}")

    def forward(*args: object, **kwargs: object) -> Any:
        given = tensor_inputs(args, kwargs)
        result, *appended = program(given[name].shape[dim], *map(given.__getitem__, names))
        if appended and kept is not None:
            kept.extend(appended[0])
        if not handed_on:
            return result
        named = dict(zip(handed_on, result, strict=True))
        return output_class(**named) if output_class else IntermediateTensors(named)

    return forward


def _unless_encoding(
    fused: Callable[..., Any], plain: Callable[..., Any], /, *args: object, **kwargs: object
) -> Any:
    """Runs `plain` in a step that has an encoder's outputs, since the traced step had none."""
    return (plain if get_forward_context().skip_compiled else fused)(*args, **kwargs)


def _reason(error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)
    return str(cause) if isinstance(cause, UntraceableError) else repr(cause)[:300]


def fuse(
    model: torch.nn.Module,
    ops: Mapping[str, LayerOp],
    config: VllmConfig,
    run_step: Callable[[int], object],
    modules: list[Any] | None = None,
) -> FusionReport:
    """Traces and fuses the modules of `model` that vLLM marks for torch.compile.

    `run_step(tokens)` must call the model as the runner will. Pass `modules` if they have already
    been taken from vLLM's compiler. A module that cannot be traced keeps its forward.
    """
    report, start = FusionReport(), time.perf_counter()
    longest = config.model_config.max_model_len
    scheduler = config.scheduler_config
    tokens = min(_TRACED_TOKENS, scheduler.max_num_batched_tokens, scheduler.max_num_seqs * longest)
    kept = on_demand.hidden_states_for_drafter(model)

    def first_call(module: Any, *args: object, **kwargs: object) -> Any:
        del module.forward
        try:
            entry = trace_cache.key(
                config, module, {**{str(i): v for i, v in enumerate(args)}, **kwargs}
            )
            trace = trace_cache.load(entry)
            report.cached = trace is not None
            if trace is None:
                # A drafter of blocks has its own number of tokens.
                named = inspect.signature(module.forward).bind(*args, **kwargs).arguments
                count = named["positions"].shape[-1] if "positions" in named else tokens
                trace = trace_call(module, ops, args, kwargs, count, kept)
                trace_cache.store(entry, trace, config.compilation_config.traced_files)
            graph = to_graph(trace, module, ops)
            fused = passes.run(graph, longest)
            forward = as_forward(graph, kept)
            if config.model_config.is_encoder_decoder:
                forward = partial(_unless_encoding, forward, module.forward)
            module.forward = forward
            report.fused += fused
            report.on_torch += torch_operations.count(graph)
        except Exception as error:  # Dynamo raises many types; _log() reports the fallback
            logger.debug("Tracing failed", exc_info=True)
            report.problem = _reason(error)
        report.seconds = time.perf_counter() - start
        return module.forward(*args, **kwargs)

    modules = on_demand.take_compiled_modules(model) if modules is None else modules
    for module in modules:
        module.forward = partial(first_call, module)
    if modules:
        run_step(tokens)
    else:
        report.problem = "vLLM does not mark it as traceable"
    for module in modules:
        if getattr(module.forward, "func", None) is first_call:  # the step never called it
            del module.forward
    _log(report)
    return report


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{what} x{count}" for what, count in counts.items()) or "nothing"


def _log(report: FusionReport) -> None:
    if report.problem:
        logger.warning(
            "The model is served unfused, which is right but slower: %s.", report.problem
        )
        return
    origin = "a cached" if report.cached else "a new"
    logger.info("Fused in %.1f s, from %s trace: %s", report.seconds, origin, _listed(report.fused))
    if report.on_torch:
        logger.info("A fused step leaves these to torch: %s", _listed(report.on_torch))
