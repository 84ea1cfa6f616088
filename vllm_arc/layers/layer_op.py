"""What a layer computes, as one object. Called eagerly it runs; under Dynamo it leaves a single
node that names it, for `vllm_arc.compilation` to match and to run."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor


class LayerOp:
    name = ""  # of its layer in the model
    fallback = ""  # which inputs it has had to leave to torch, for the start-up log

    def run(self, *inputs: Any) -> Any:
        """Gives one new tensor or a tuple of several, and changes none of its inputs."""
        raise NotImplementedError

    def empty_outputs(self, *inputs: Tensor) -> list[Tensor]:
        return [tensor.new_empty(tensor.shape) for tensor in inputs]

    def note_fallback(self, inputs: str) -> None:
        if not torch.compiler.is_compiling():  # an eager step comes first, and has noted it
            self.fallback = inputs

    def __call__(self, *inputs: Tensor) -> Any:
        if not torch.compiler.is_compiling():
            return self.run(*inputs)
        outputs = torch.ops.vllm_arc.layer(self.name, list(inputs))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


_traced: dict[str, LayerOp] = {}

torch.library.define("vllm_arc::layer", "(str name, Tensor[] inputs) -> Tensor[]")
torch.library.register_fake(
    "vllm_arc::layer", lambda name, inputs: _traced[name].empty_outputs(*inputs)
)


@contextlib.contextmanager
def tracing(ops: Mapping[str, LayerOp]) -> Iterator[None]:
    _traced.update(ops)
    try:
        yield
    finally:
        _traced.clear()
