"""The token look-up."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from vllm_arc.layers.kernel_report import LayerBinding
from vllm_arc.layers.layer_op import LayerOp


@dataclass(eq=False)
class EmbeddingOp(LayerOp):
    """Without the launch in which vLLM widens the ids to 64 bits."""

    weight: Tensor

    def run(self, *inputs: Tensor) -> Tensor:
        return torch.nn.functional.embedding(inputs[0], self.weight)

    def empty_outputs(self, *inputs: Tensor) -> list[Tensor]:
        return [
            inputs[0].new_empty((*inputs[0].shape, self.weight.shape[1]), dtype=self.weight.dtype)
        ]


def bind(layer: Any, dtype: torch.dtype) -> LayerBinding | None:
    if type(layer).forward is not VocabParallelEmbedding.forward or layer.tp_size > 1:
        return None
    if not isinstance(layer.quant_method, UnquantizedEmbeddingMethod):
        return None
    op = EmbeddingOp(layer.weight.data)
    layer.forward = lambda ids: op(ids)
    return LayerBinding("token look-up", [], "torch's own operation", op)
