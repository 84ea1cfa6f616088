"""The base class of what a layer computes.

Called eagerly, an op runs its kernels. Under Dynamo it leaves a single node that names it, which
`vllm_arc.compilation` matches in its fusion passes and runs later.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from vllm.logger import init_logger

logger = init_logger(f"vllm.{__name__}")


class LayerOp:
    """A subclass holds a layer's weights and settings, and names the layer's inputs in `run`.

    Callers pass the inputs by position, and the fusion passes read them by those names.
    """

    name = ""  # the layer's name in the model
    fallback = ""  # the kind of input that it has left to torch, for the start-up log

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Returns one new tensor or a tuple of several, and changes none of its inputs."""
        raise NotImplementedError

    def empty_outputs(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        """Returns uninitialized tensors like the results of `run`, for the same inputs.

        By default there is one result like each input that is not None.
        """
        return [tensor.new_empty(tensor.shape) for tensor in args if tensor is not None]

    def note_fallback(self, inputs: str) -> None:
        """Records that the layer has run on torch's operations, for the `inputs` described."""
        if torch.compiler.is_compiling() or self.fallback == inputs:
            return  # Dynamo cannot trace a log call, and an eager step runs before it does
        self.fallback = inputs
        # The start-up log covers one text-only step, and a layer may first fall back after that.
        logger.info_once("Torch's own operations serve %s, in place of our kernel.", inputs)

    def __call__(self, *inputs: Tensor | None) -> Any:
        if not torch.compiler.is_compiling():
            return self.run(*inputs)
        outputs = torch.ops.vllm_arc.layer(self.name, list(inputs))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


_traced: dict[str, LayerOp] = {}

torch.library.define("vllm_arc::layer", "(str name, Tensor?[] inputs) -> Tensor[]")
torch.library.register_fake(
    "vllm_arc::layer", lambda name, inputs: _traced[name].empty_outputs(*inputs)
)


@contextlib.contextmanager
def tracing(ops: Mapping[str, LayerOp]) -> Iterator[None]:
    """Lets Dynamo find `ops` by name, to learn the shapes of their results."""
    _traced.update(ops)
    try:
        yield
    finally:
        _traced.clear()
