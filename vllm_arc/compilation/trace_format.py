"""Converts Dynamo's graph to plain data that JSON can store, and that data to an FX graph.

A trace is a list of records, one for each node. It holds no tensor and no code: layers, buffers and
torch's functions appear by name. Its one variable size is the number of tokens.

torch's GraphPickler is not used. It is private, it would unpickle a file from the cache, and it
restores fake tensors and symbolic shapes that the passes do not need.
"""

import functools
import operator
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from vllm_arc.layers.layer_op import LayerOp

Trace = list[dict[str, Any]]

_MODULES = ("torch", "_operator", "math", "builtins")
_NAMED_IN_TORCH = (torch.dtype, torch.memory_format, torch.layout)


class UntraceableError(Exception):
    """The model does something that a trace cannot hold."""


def _resolve(name: str) -> Any:
    root, *path = name.split(".")
    if root not in _MODULES:
        raise AttributeError(name)
    return functools.reduce(getattr, path, sys.modules[root])


def _function_name(function: Any) -> str:
    name = f"{getattr(function, '__module__', '')}.{getattr(function, '__name__', '')}"
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        name = f"torch.ops.{function}"
    try:
        if _resolve(name) is function:
            return name
    except AttributeError:
        pass
    raise UntraceableError(f"it calls {function}")


def _encode(value: Any, indices: Mapping[fx.Node, int]) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, fx.Node):
        return {"node": indices[value]}
    if isinstance(value, list):
        return [_encode(item, indices) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _encode(list(value), indices)}
    if isinstance(value, slice):
        return {"slice": _encode([value.start, value.stop, value.step], indices)}
    if isinstance(value, _NAMED_IN_TORCH):
        return {"named": str(value)}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if value is Ellipsis:
        return {"named": "builtins.Ellipsis"}
    raise UntraceableError(f"it passes a {type(value).__name__} to an operation")


def _decode(value: Any, nodes: Sequence[fx.Node]) -> Any:
    if isinstance(value, list):
        return [_decode(item, nodes) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    content = _decode(content, nodes)
    if kind == "slice":
        return slice(*content)
    makers: dict[str, Any] = {
        "node": nodes.__getitem__,
        "tuple": tuple,
        "named": _resolve,
        "device": torch.device,
    }
    return makers[kind](content)


def module_tensors(module: torch.nn.Module) -> dict[str, Tensor]:
    """Returns the parameters, buffers and plain tensor attributes of all layers, by name."""
    return {
        f"{prefix}.{name}": value
        for prefix, layer in module.named_modules()
        for name, value in (vars(layer) | layer._parameters | layer._buffers).items()
        if isinstance(value, Tensor)
    }


def _is_token_count(value: object) -> bool:
    return isinstance(value, torch.SymInt) and value.node.expr.is_Symbol and value.node.has_hint()


def _hint(size: Any) -> int:
    return size if isinstance(size, int) else size.node.hint


def _source(
    fake: Tensor, real: object, inputs: Mapping[str, Tensor], owned: Mapping[int, str]
) -> dict[str, Any]:
    if name := next((name for name, tensor in inputs.items() if tensor is real), None):
        dims = [dim for dim, size in enumerate(fake.shape) if _is_token_count(size)]
        return {"kind": "input", "target": name, "token_dims": dims}
    if id(real) in owned:
        return {"kind": "constant", "target": owned[id(real)]}
    raise UntraceableError(f"it uses a {type(real).__name__} that is neither an input nor its own")


def _call(node: fx.Node, indices: Mapping[fx.Node, int]) -> dict[str, Any]:
    args, kwargs = list(node.args), {k: _encode(v, indices) for k, v in node.kwargs.items()}
    if node.target is torch.ops.vllm_arc.layer:
        return {"kind": "layer", "target": args[0], "args": _encode(args[1], indices), "kwargs": {}}
    if node.op not in ("call_function", "call_method", "output"):
        raise UntraceableError(f"it has a subgraph, {node.target}")
    target = _function_name(node.target) if node.op == "call_function" else node.target
    return {"kind": node.op, "target": target, "args": _encode(args, indices), "kwargs": kwargs}


def _only_result_of(node: fx.Node) -> fx.Node | None:
    """Returns the layer whose single result `node` takes out of the list that Dynamo sees."""
    layer: Any = node.args[0] if node.target is operator.getitem else None
    if getattr(layer, "target", None) is torch.ops.vllm_arc.layer:
        return layer if len(layer.meta["example_value"]) == 1 else None
    return None


def record(
    graph: fx.Graph,
    examples: Sequence[object],
    module: torch.nn.Module,
    inputs: Mapping[str, Tensor],
    tokens: int,
) -> Trace:
    """Converts Dynamo's graph of module(**inputs). `examples` are its placeholders' values."""
    owned = {id(tensor): name for name, tensor in module_tensors(module).items()}
    real = dict(zip((n for n in graph.nodes if n.op == "placeholder"), examples, strict=True))
    trace: Trace = [{"kind": "tokens", "count": tokens}]
    indices: dict[fx.Node, int] = {}
    for node in graph.nodes:
        value = node.meta.get("example_value")
        if _is_token_count(value):
            if not node.users:  # such as the stride of an input that is a slice of a buffer
                continue
            if _hint(value) != tokens:
                raise UntraceableError("it has a variable size other than the number of tokens")
            indices[node] = 0
            continue
        if layer := _only_result_of(node):
            indices[node] = indices[layer]
        else:
            indices[node] = len(trace)
            trace.append(
                _source(value, real[node], inputs, owned) if node in real else _call(node, indices)
            )
        if isinstance(value, Tensor):
            trace[indices[node]] |= {
                "shape": list(map(_hint, value.shape)),
                "dtype": str(value.dtype),
            }
    if not any(entry.get("token_dims") for entry in trace):
        raise UntraceableError("it is specialised to one number of tokens")
    return trace


def to_graph(trace: Trace, module: torch.nn.Module, ops: Mapping[str, LayerOp]) -> fx.Graph:
    """Builds the graph that the passes rewrite, in which a layer's node has its op as target.

    A tensor's node has the traced step's `shape` and `dtype` in its meta. The first node is the
    number of tokens, and has the traced step's as its `example`.
    """
    graph, tensors = fx.Graph(), module_tensors(module)
    nodes: list[fx.Node] = []
    for index, entry in enumerate(trace):
        kind, target, name = entry["kind"], entry.get("target", ""), f"n{index}"
        if kind == "tokens":
            node = graph.placeholder("tokens")
            node.meta["example"] = entry["count"]
        elif kind in ("input", "constant"):
            node = graph.placeholder(name)
            node.meta |= (
                {"input": target, "token_dims": entry["token_dims"]}
                if kind == "input"
                else {"constant": tensors[entry["target"]].data}
            )
        else:
            if kind == "layer":
                kind, target = "call_function", ops[entry["target"]]
            elif kind == "call_function":
                target = _resolve(entry["target"])
            kwargs = {key: _decode(value, nodes) for key, value in entry["kwargs"].items()}
            # FX writes keywords and method names into the source code that it generates.
            words = [*kwargs, target] if kind == "call_method" else kwargs
            if not all(word.isidentifier() for word in words):
                raise UntraceableError(
                    f"it has a keyword or a method that is no identifier: {words}"
                )
            node = graph.create_node(
                kind, target, tuple(_decode(entry["args"], nodes)), kwargs, name
            )
        if entry.get("names"):
            node.meta |= {"names": entry["names"], "container": entry["container"]}
        if "shape" in entry:
            node.meta |= {"shape": tuple(entry["shape"]), "dtype": _resolve(entry["dtype"])}
        nodes.append(node)
    for node in reversed(nodes):
        asks_for_a_size = node.target == "size" or node.target is getattr
        if asks_for_a_size and not node.users:
            graph.erase_node(node)
    return graph
