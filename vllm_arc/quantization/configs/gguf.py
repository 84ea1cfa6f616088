"""The config of a GGUF file's quantized weights."""

from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_arc.quantization.configs.base import ArcQuantizationConfig, Settings
from vllm_arc.quantization.table_method import TableMethod


class GgufConfig(ArcQuantizationConfig):
    """Each tensor arrives with its own type, so there is nothing to configure. Unlike other
    formats, this one quantizes the embedding too."""

    names = ("gguf",)

    @classmethod
    def from_config(cls, config: Settings) -> ArcQuantizationConfig:
        return cls()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if isinstance(layer, VocabParallelEmbedding):
            return TableMethod(prefix or "the embedding", self._layout)
        return super().get_quant_method(layer, prefix)
