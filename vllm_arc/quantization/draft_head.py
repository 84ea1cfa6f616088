"""A smaller copy of the model's LM head, for a drafter that shares it.

A drafter reads its head once for each draft, and the head is most of what it reads. The model
verifies with its own head, so the copy's rounding can change how many drafts are accepted, but no
reply.
"""

import copy
import gc
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_arc.config import additional_config
from vllm_arc.device import current_device
from vllm_arc.ops import quantize, quantized_linear
from vllm_arc.ops.quantized_linear import PackedWeight
from vllm_arc.quantization.linear_method import QuantizedLinearMethod
from vllm_arc.quantization.weights import Weight, multiply, pack_parts

logger = init_logger(f"vllm.{__name__}")

# By the value of draft_lm_head_quantization. Ours is the 4-bit format that the card reads fastest.
_SCHEMES = {"fp8": "fp8", "nvfp4": "sym_int4"}
_ATTRIBUTES = "lm_head", "head"  # under which drafters keep their heads


class _PackedHead(QuantizedLinearMethod):
    """The method of a head that is packed already, and loads nothing."""

    def __init__(self, weights: list[Weight]) -> None:
        self.weights = weights

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return multiply(x, self.weights, None if bias is None else bias[: self.weights[0].n])


class _UnpackedRows:
    """A packed weight, of which a slice gives those rows in 16 bits."""

    def __init__(self, weight: PackedWeight) -> None:
        self._weight, self.shape = weight, (weight.n, weight.k)

    def __getitem__(self, rows: slice) -> Tensor:
        return quantized_linear.dequantize(self._weight, slice(*rows.indices(self.shape[0])))


def _quantized_copy(head: Any, scheme: str, dtype: torch.dtype) -> Any:
    """Returns a copy of this rank's part of `head`, or `head` itself if that is no larger."""
    method = head.quant_method
    stored = method.weights[0].stored if hasattr(method, "weights") else head.weight.data
    if isinstance(stored, PackedWeight):
        if stored.format.bits <= 4 or scheme.endswith(stored.format.name):
            return head
        stored = _UnpackedRows(stored)
    elif not isinstance(stored, Tensor):  # W8A8, which has no dequantizer
        return head
    small = copy.copy(head)
    small._parameters = {name: p for name, p in head._parameters.items() if name == "bias"}
    rows = quantize.in_pieces(quantize.SCHEMES[scheme], stored, dtype)
    small.quant_method = _PackedHead(pack_parts([rows], dtype))
    (weight,) = small.quant_method.weights
    logger.info(
        "The drafter has its own %s copy of the LM head, of %.2f GiB",
        weight.label,
        weight.nbytes / 2**30,
    )
    return small


def is_making_a_sharing_draft() -> bool:
    """Returns whether the layers being made are those of a drafter that is sure to take the model's
    embedding and head. That is known of the hybrids' MTP heads; others decide after loading."""
    from vllm.compilation import backends

    if backends.model_tag != "eagle_head":
        return False
    config = get_current_vllm_config()
    return config.speculative_config.method == "mtp" and config.model_config.is_hybrid


def scheme_for(config: VllmConfig) -> str | None:
    """Returns the scheme of the drafter's copy of the head, or None if it is to share the head."""
    model, asked = config.model_config, config.speculative_config.draft_lm_head_quantization
    if asked:
        return _SCHEMES[asked]
    # vLLM reads the head as a plain tensor to compute logits in another dtype.
    is_default = model.quantization and model.head_dtype == model.dtype
    return "sym_int4" if is_default and additional_config.quantize_draft(config) else None


def quantize_shared_head(
    model: torch.nn.Module, draft: torch.nn.Module, config: VllmConfig
) -> None:
    """Gives `draft` a quantized copy of the head that it shares with `model`, if one is wanted."""
    if not (scheme := scheme_for(config)):
        return
    heads = {layer for layer in model.modules() if isinstance(layer, VocabParallelEmbedding)}
    places = [
        (parent, name)
        for parent in draft.modules()
        for name in _ATTRIBUTES
        if getattr(parent, name, None) in heads
    ]
    if places:
        gc.collect()  # frees the head and the embedding that the drafter has just given up
        current_device().release_cached_memory()  # or the copy would keep one of their segments
        small = _quantized_copy(getattr(*places[0]), scheme, config.model_config.dtype)
        for parent, name in places:
            setattr(parent, name, small)
        current_device().release_cached_memory()
