"""The released orders of positional inputs, for the layer ops that now name their inputs.

A class learns its old order when its old name is first used, so a running engine pays nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

Method = Callable[..., Any]


def _rope(run: Method, op: Any, *inputs: Any) -> Any:
    """An absent key was left out."""
    return run(op, inputs[0], None, inputs[1]) if len(inputs) == 2 else run(op, *inputs)


def _moe(run: Method, op: Any, *inputs: Any) -> Any:
    """Without a routing, topk_ids and their weights took the place of the router's logits."""
    return run(op, *inputs) if op.routing else op._all_experts(*inputs)


def _fused_attention(attend: Method, op: Any, *inputs: Any) -> Any:
    """The inputs that the op does not use were left out."""
    given = [one for one in inputs if one is not None]
    gates = given.pop() if op.gated else None
    rope = (given[4], None, None) if op.rope else (None, *given[4:6])
    return attend(op, *given[:4], *rope, gates)


# For each old class name, its methods that need an adapter.
_ADAPTERS: dict[str, dict[str, Method]] = {
    "vllm_arc.compilation.passes.attention:EnterAndAttend": {"attend": _fused_attention},
    "vllm_arc.layers.moe:Mixture": {"run": _moe},
    "vllm_arc.layers.rotary:Rotary": {"run": _rope, "empty_outputs": _rope},
}


def _adapted(method: Method, adapter: Method) -> Method:
    @functools.wraps(method)
    def call(op: Any, *inputs: Any, **named: Any) -> Any:
        return method(op, *inputs, **named) if named else adapter(method, op, *inputs)

    return call


def restore(old_path: str, owner: Any) -> None:
    """Makes the class that `old_path` has resolved to accept its released calls as well."""
    for name, adapter in _ADAPTERS.pop(old_path, {}).items():
        setattr(owner, name, _adapted(getattr(owner, name), adapter))
