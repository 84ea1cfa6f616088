"""Our backend for torch.compile, and the one call of a model that goes through it."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves, tree_map
from transformers.utils import ModelOutput
from vllm.sequence import IntermediateTensors

from vllm_arc.compilation.trace_format import Trace, UntraceableError, record
from vllm_arc.layers.layer_op import LayerOp, tracing
from vllm_arc.patches import on_demand

_receiver: ContextVar[Callable[[fx.Graph, Sequence[object]], None]] = ContextVar("receiver")


def backend(module: fx.GraphModule, examples: Sequence[object], **_: object) -> Callable[..., Any]:
    """Hands Dynamo's graph to `trace_call`, and returns a function that does not compute it.

    The function returns the index of each result instead. It runs once, which shows `trace_call`
    where each result ends up in the module's return value.
    """
    _receiver.get()(module.graph, examples)
    results = module.graph.output_node().args[0]
    assert isinstance(results, Sequence)
    return lambda *inputs: tuple(torch.tensor(position) for position in range(len(results)))


def tensor_inputs(args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Tensor]:
    """Returns the tensors among a call's arguments, by keyword or by position as a string."""
    named = {str(position): value for position, value in enumerate(args)} | dict(kwargs)
    for name, value in list(named.items()):
        if isinstance(value, IntermediateTensors):
            named |= {f"{name}.{key}": tensor for key, tensor in value.items()}
    return {name: value for name, value in named.items() if isinstance(value, Tensor)}


def trace_call(
    module: torch.nn.Module,
    ops: Mapping[str, LayerOp],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    tokens: int,
    kept: list[Tensor] | None = None,
) -> Trace:
    """Traces module(*args, **kwargs), a step of `tokens` tokens.

    The module may append tensors to `kept`. Those become a second argument of the trace's output.
    """
    traces: list[Trace] = []
    kept = [] if kept is None else kept
    earlier = len(kept)
    inputs = tensor_inputs(args, kwargs)
    token = _receiver.set(
        lambda graph, examples: traces.append(record(graph, examples, module, inputs, tokens))
    )
    try:
        with tracing(ops):
            returned = on_demand.call_through_dynamo(module, args, kwargs)
    finally:
        _receiver.reset(token)
        appended, kept[earlier:] = kept[earlier:], []
    names = container = None
    if isinstance(returned, ModelOutput):  # as the text part of a multimodal model returns
        container = [type(returned).__module__, type(returned).__name__]
    if container or isinstance(returned, IntermediateTensors):
        named = dict(returned.items())
        names, returned = list(named), tuple(named.values())
    results = tree_leaves((returned, appended))  # the hidden states for a drafter come in a list
    if len(traces) != 1 or not all(isinstance(r, Tensor) and r.dim() == 0 for r in results):
        raise UntraceableError("it does not return just tensors, from one graph")
    output = traces[0][-1]
    computed = output["args"][0]["tuple"]
    if {int(position) for position in results} != set(range(len(computed))):
        raise UntraceableError("it keeps results elsewhere than in its return value")
    ordered, appended = tree_map(lambda position: computed[int(position)], (returned, appended))
    output["args"] = [{"tuple": list(ordered)} if type(returned) is tuple else ordered]
    output["args"] += [appended] if appended else []
    output["names"] = names  # the keys of a ModelOutput, or of a pipeline's IntermediateTensors
    output["container"] = container
    return traces[0]
