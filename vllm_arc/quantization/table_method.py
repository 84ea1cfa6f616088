"""The method of an embedding or an LM head that a checkpoint stores quantized."""

from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config

from vllm_arc.device import current_device
from vllm_arc.ops import quantized_linear
from vllm_arc.quantization import readers
from vllm_arc.quantization.linear_method import Progress, QuantizedLinearMethod
from vllm_arc.quantization.weights import Weight, pack_parts

_VALUES_IN_A_PIECE = 1 << 26
_TILE_ROWS = 64  # a multiple of every target's tile


def _stacked(pieces: list[Weight]) -> Weight:
    """Joins packed weights, all but the last of which are made of whole tiles of rows."""
    first, n = pieces[0], sum(piece.n for piece in pieces)
    joined: dict[str, Any] = {
        field.name: torch.cat([getattr(piece.stored, field.name) for piece in pieces])
        for field in fields(first.stored)
        if isinstance(getattr(first.stored, field.name), Tensor)
    }
    return replace(first, n=n, stored=replace(first.stored, n=n, **joined))


class TableMethod(QuantizedLinearMethod):
    """Packs a table [vocabulary, hidden] once, for both looking up rows and multiplying by them."""

    def __init__(self, name: str, layout: readers.CheckpointLayout) -> None:
        super().__init__(name, layout)
        self._embedding: TableMethod | None = None  # the table of a tied head
        self._unused = False
        # Some models have no layer for a tied head, and multiply by the embedding's own.
        tied = get_current_vllm_config().model_config.hf_text_config.tie_word_embeddings
        self.is_head_too = tied and not name.endswith("per_layer")

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        self._embedding = embed_tokens.quant_method
        embed_tokens.quant_method.is_head_too = False
        return layer

    def leave_empty(self) -> None:
        """Marks the table of a draft that will take the target's in its place."""
        self._unused = True

    def _packed(self) -> list[Weight]:
        """Packs a few rows at a time, since plain form would take up to three times the memory."""
        (tensors,) = self._tensors.values()
        if "weight_type" not in tensors:
            return super()._packed()
        self._tensors.clear()
        (first, count), (vocabulary,), blocks = self._rows[0], self._sizes, tensors["weight"]
        if len(blocks) != vocabulary:
            raise ValueError(f"it has {len(blocks)} rows, but the config implies {vocabulary}")
        own = (first + torch.arange(count, device=blocks.device)).clamp(max=vocabulary - 1)
        pieces = []
        for rows in own.split(max(_VALUES_IN_A_PIECE // self._k // _TILE_ROWS, 1) * _TILE_ROWS):
            piece = tensors | {"weight": blocks[rows].to(current_device().torch_device)}
            plain = readers.read(piece, self._layout, len(rows), self._k)
            pieces += pack_parts([plain], self._dtype)
        return [_stacked(pieces)]

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.weights or not (self._embedding or self._unused):
            return super().process_weights_after_loading(layer)
        if self._embedding:
            self.weights = self._embedding.weights
        Progress.advance(self._load_config.use_tqdm_on_load)

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        """Maps ids [...] to [..., hidden]."""
        if isinstance(table := self.weights[0].stored, Tensor):
            return torch.nn.functional.embedding(ids, table)
        return quantized_linear.look_up(ids, table)
