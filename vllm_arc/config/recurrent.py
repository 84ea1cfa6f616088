"""What a model's recurrent layers keep, and which kinds of them are served.

The sizes come from vLLM's class for the model, so no architecture's config is read by name.
"""

import copy
import inspect
import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import ModelConfig, VllmConfig

from vllm_arc.ops.state_pages import draft_pages

_SERVED_LAYERS = {"QwenGatedDeltaNetAttention", "MambaMixer2", "ShortConv"}
WAY_OUT = "Use a model with attention, gated delta net, Mamba-2 or short convolution layers."


@dataclass(frozen=True)
class States:
    """What one recurrent layer keeps of a request, on all ranks together."""

    conv_shape: tuple[int, int]  # rows, with one more for each draft, and channels
    shape: tuple[int, int, int]  # heads, the head size, and the key or state size
    dtype: torch.dtype  # of the second

    @property
    def groups(self) -> int:
        """Mamba-2's groups, or a gated delta net's key heads."""
        heads, head_size, key_size = self.shape
        return (self.conv_shape[1] - heads * head_size) // (2 * key_size)

    @property
    def nbytes(self) -> int:
        return 2 * math.prod(self.conv_shape) + self.dtype.itemsize * math.prod(self.shape)


def is_recurrent(model: ModelConfig) -> bool:
    layer_types = getattr(model.hf_text_config, "layer_types", None) or ()
    return model.is_hybrid or model.is_attention_free or "linear_attention" in layer_types


def kind(model: ModelConfig) -> str | None:
    """Returns the family of kernels that a served model's recurrent layers need, if it has any."""
    if not is_recurrent(model):
        return None
    if hasattr(model.hf_text_config, "conv_L_cache"):
        return "short_conv"
    return "gdn" if hasattr(model.hf_text_config, "linear_key_head_dim") else "mamba"


def _model_class(model: ModelConfig) -> Any:
    return model.registry.resolve_model_cls(model.architecture, model_config=model)[0]


def unserved_layers(classes: Iterable[object]) -> str:
    """Names those of the classes that are recurrent layers, and have no kernels here."""
    from vllm.model_executor.layers.mamba.abstract import MambaBase

    layers = (one for one in classes if isinstance(one, type) and issubclass(one, MambaBase))
    names = {layer.__name__ for layer in layers if not inspect.isabstract(layer)}
    return ", ".join(sorted(names - _SERVED_LAYERS))


def unserved_layers_of(model: ModelConfig) -> str:
    """Does the same for what the model's module imports. The loader checks the layers themselves,
    which a model that wraps another one does not import."""
    return unserved_layers(vars(sys.modules[_model_class(model).__module__]).values())


def states(config: VllmConfig) -> States | None:
    """Returns None unless the layers keep a conv state and a matrix for each head."""
    model_class = _model_class(config.model_config)
    if hasattr(model_class, "get_mamba_specs_from_config") or not hasattr(
        model_class, "get_mamba_state_shape_from_config"
    ):
        return None
    config = copy.copy(config)
    config.parallel_config = copy.copy(config.parallel_config)
    config.parallel_config.tensor_parallel_size = 1
    shapes = model_class.get_mamba_state_shape_from_config(config)
    if [len(shape) for shape in shapes] != [2, 3]:
        return None
    return States(shapes[0], shapes[1], model_class.get_mamba_state_dtype_from_config(config)[1])


def speculative_pages(config: VllmConfig) -> int:
    """Returns the pages that a request holds for drafts, where vLLM would reserve one for each."""
    drafts = config.num_speculative_tokens
    kept = states(config) if drafts else None
    return draft_pages(drafts, *kept.shape[1:], kept.dtype) if kept else 0
