"""The token embedding."""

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
from vllm_arc.layers.rebinding import Rebinding


@dataclass(eq=False)
class EmbeddingOp(LayerOp):
    """Looks up ids as they are, which saves the launch in which vLLM widens them to 64 bits."""

    weight: Tensor  # [vocabulary, hidden]

    def run(self, ids: Tensor) -> Tensor:
        """Maps ids [...] to [..., hidden]."""
        return torch.nn.functional.embedding(ids, self.weight)

    def empty_outputs(self, ids: Tensor) -> list[Tensor]:
        return [ids.new_empty((*ids.shape, self.weight.shape[1]), dtype=self.weight.dtype)]


def bind(layer: Any, dtype: torch.dtype) -> LayerBinding | None:
    if type(layer).forward is not VocabParallelEmbedding.forward or layer.tp_size > 1:
        return None
    if not isinstance(layer.quant_method, UnquantizedEmbeddingMethod):
        return None
    op = EmbeddingOp(layer.weight.data)
    Rebinding.EMBEDDING.install(layer, lambda ids: op(ids))
    return LayerBinding("token look-up", [], "torch's own operation", op)
