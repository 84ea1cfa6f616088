"""Finds the parameters that a checkpoint has not filled.

vLLM's own check passes over every linear layer and embedding, and over all of a quantized model.
"""

import re
from collections.abc import Iterator, Set
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.transformers.pooling import EmbeddingMixin

from vllm_arc.quantization.configs import fused_parts

# This marker is written into the last two bytes of each row. It is a NaN in every float type, and
# one that no arithmetic produces, so a NaN that the checkpoint really holds is not taken for a gap.
_UNFILLED = 0xFFA5 - (1 << 16)


def _row_ends(parameter: Tensor) -> Tensor:
    """Returns a view of the last two bytes of each row, as int16."""
    rows = parameter.data if parameter.dim() > 1 else parameter.data.reshape(-1, 1)
    return rows.view(torch.int16)[..., -1]


def _filled_by_rows(layer: torch.nn.Module, parameter: Tensor) -> bool:
    """Returns whether a parameter is checked by markers in its rows, and not by its name.

    Several tensors may fill one parameter, as Q, K and V do, so a loaded name proves nothing.
    """
    plain = parameter.is_floating_point() and parameter.element_size() > 1
    return (
        isinstance(layer, LinearBase | VocabParallelEmbedding)
        and plain
        and parameter.is_contiguous()
    )


def _parameters(model: torch.nn.Module) -> Iterator[tuple[str, Any, Tensor]]:
    """Yields the name, layer and tensor of each parameter that holds data.

    A quantized layer's parameters are empty, and the layer checks its own tensors.
    """
    for name, parameter in model.named_parameters():
        if parameter.numel() and not parameter.is_meta:
            yield name, model.get_submodule(name.rpartition(".")[0]), parameter


def mark_unfilled(model: torch.nn.Module) -> None:
    """Writes the marker into every row that unfilled() checks. Call it before loading."""
    for _, layer, parameter in _parameters(model):
        if _filled_by_rows(layer, parameter):
            _row_ends(parameter).fill_(_UNFILLED)


def _gaps(name: str, layer: Any, parameter: Tensor, packed: dict[str, list[str]]) -> Iterator[str]:
    """Yields the names of the parts of a parameter whose rows still hold the marker."""
    unfilled = (_row_ends(parameter) == _UNFILLED).reshape(len(parameter), -1).any(1).cpu()
    if not unfilled.any():
        return
    prefix, _, leaf = name.rpartition(".")
    sizes, parts = getattr(layer, "output_partition_sizes", []), fused_parts(prefix, packed)
    if len(parts) == len(sizes) > 1 and sum(sizes) == len(unfilled):
        for part, rows in zip(parts, unfilled.split(sizes), strict=True):
            if rows.any():
                yield f"{part}.{leaf} (of {prefix.rpartition('.')[2]})"
    else:
        yield name if unfilled.all() else f"a part of {name}"


def unfilled(model: torch.nn.Module, loaded: Set[str] | None, is_draft: bool) -> Iterator[str]:
    """Yields the names of the parameters and buffers that the checkpoint has not filled.

    `loaded` holds the names that the model's loader reports, if it reports any.
    """
    packed = getattr(model, "packed_modules_mapping", {})
    # Layers may share a parameter, which is then loaded under any one of its names.
    names = model.named_parameters(remove_duplicate=False)
    filled = {id(parameter) for name, parameter in names if name in (loaded or ())}
    for name, layer, parameter in _parameters(model):
        if is_draft and isinstance(layer, VocabParallelEmbedding):
            continue  # It may take the target's embedding and head instead.
        if isinstance(model, EmbeddingMixin) and name.startswith("model.pooler."):
            continue  # vLLM pools the hidden states itself, and discards this layer's output.
        if _filled_by_rows(layer, parameter):
            yield from _gaps(name, layer, parameter, packed)
        elif isinstance(getattr(layer, "quant_method", None), BaseKVCacheMethod):
            continue  # A cache's scales default to one.
        elif loaded is not None and id(parameter) not in filled:
            yield name
    # A buffer may have a default, but one that some layers load must be there for all.
    stored = {re.sub(r"\d+", "", name) for name in loaded or ()}
    for name, _ in model.named_buffers():
        if loaded and name not in loaded and re.sub(r"\d+", "", name) in stored:
            yield name
