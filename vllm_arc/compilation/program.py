"""Turns a graph, or a part of one, into a Python function with FX's code generator."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from vllm_arc.layers.layer_op import LayerOp


def function_of(node: fx.Node) -> Callable[..., Any]:
    """Returns a function that does to real arguments what `node` does to its own."""
    target: Any = node.target
    if node.op == "call_method":
        return lambda owner, *args, **kwargs: getattr(owner, target)(*args, **kwargs)
    return target.run if isinstance(target, LayerOp) else target


class Program:
    """Computes the tuple of `outputs` from the values of `inputs`, by running `nodes` in order.

    A placeholder that is not among `inputs` must have a constant in its meta. The generated code
    drops each value after its last use, so that activations do not pile up.
    """

    def __init__(
        self, nodes: Iterable[fx.Node], inputs: Sequence[fx.Node], outputs: Sequence[Any]
    ) -> None:
        graph = fx.Graph()
        nodes = [node for node in nodes if node not in inputs and node.op != "output"]
        # Ops and constants become leading arguments. FX cannot name an op in generated code, and
        # would fetch a constant through nn.Module's slow attribute look-up at every step.
        bound = {
            node: node.meta["constant"] if node.op == "placeholder" else node.target
            for node in nodes
            if node.op == "placeholder" or isinstance(node.target, LayerOp)
        }
        copies = {node: graph.placeholder(f"arg{i}") for i, node in enumerate([*bound, *inputs])}
        for node in nodes:
            if isinstance(node.target, LayerOp):
                args = fx.map_arg(node.args, copies.__getitem__)
                copies[node] = graph.call_method("run", (copies[node], *args))
            elif node.op != "placeholder":
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(fx.map_arg(tuple(outputs), copies.__getitem__))
        self._run = partial(fx.GraphModule(torch.nn.Module(), graph).forward, *bound.values())

    def __call__(self, *inputs: object) -> tuple[Any, ...]:
        return self._run(*inputs)
