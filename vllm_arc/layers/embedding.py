"""The token embedding."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from vllm_arc.layers.kernel_report import LayerBinding
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.layers.rebinding import Rebinding
from vllm_arc.ops.quantized_linear import PackedWeight, look_up
from vllm_arc.quantization.table_method import TableMethod


@dataclass(eq=False)
class EmbeddingOp(LayerOp):
    """Looks up ids as they are, which saves the launch in which vLLM widens them to 64 bits."""

    weight: Tensor  # [vocabulary, hidden]

    def run(self, ids: Tensor) -> Tensor:
        """Maps ids [...] to [..., hidden]."""
        return torch.nn.functional.embedding(ids, self.weight)

    def empty_outputs(self, ids: Tensor) -> list[Tensor]:
        return [ids.new_empty((*ids.shape, self.weight.shape[1]), dtype=self.weight.dtype)]


@dataclass(eq=False)
class PackedEmbeddingOp(LayerOp):
    """Looks up ids in a quantized table."""

    weight: PackedWeight  # [vocabulary, hidden]

    def run(self, ids: Tensor) -> Tensor:
        """Maps ids [...] to [..., hidden]."""
        return look_up(ids, self.weight)

    def empty_outputs(self, ids: Tensor) -> list[Tensor]:
        return [ids.new_empty((*ids.shape, self.weight.k), dtype=self.weight.dtype)]


def bind_table(layer: Any, dtype: torch.dtype) -> LayerBinding | None:
    """Binds an embedding that a TableMethod has packed. Such an LM head is a linear layer."""
    method = getattr(layer, "quant_method", None)
    if not isinstance(method, TableMethod) or isinstance(layer, ParallelLMHead):
        return None
    (table,) = method.weights
    op: LayerOp
    if isinstance(table.stored, Tensor):
        op, kernels, note = EmbeddingOp(table.stored), [], "torch's own operation"
    else:
        op, kernels, note = PackedEmbeddingOp(table.stored), [table.stored.dequantizer], ""
    if type(layer).forward is VocabParallelEmbedding.forward and layer.tp_size == 1:
        Rebinding.EMBEDDING.install(layer, lambda ids: op(ids))
    else:
        Rebinding.EMBEDDING_METHOD.install(method, lambda layer, ids: op(ids))
    what = f"{table.label} token look-up"
    if not method.is_head_too:
        return LayerBinding(what, kernels, note, op, repacked=True)
    kernels += table.kernel_names
    return LayerBinding(f"{what} and head", kernels, note, op, table.nbytes, repacked=True)


def bind(layer: Any, dtype: torch.dtype) -> LayerBinding | None:
    if type(layer).forward is not VocabParallelEmbedding.forward or layer.tp_size > 1:
        return None
    if not isinstance(layer.quant_method, UnquantizedEmbeddingMethod):
        return None
    op = EmbeddingOp(layer.weight.data)
    Rebinding.EMBEDDING.install(layer, lambda ids: op(ids))
    return LayerBinding("token look-up", [], "torch's own operation", op)
