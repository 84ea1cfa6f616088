"""Checks a model's recurrent layers, and readies them for loading, before any weight is read."""

from typing import Any

import torch

from vllm_arc.config import recurrent
from vllm_arc.quantization.linear_method import QuantizedLinearMethod


def _share_the_only_group(mixer: Any) -> None:
    """Gives every rank the B and C rows of a quantized projection, and its own part of the others.

    vLLM does that with a weight loader of its own, which knows only a plain weight and its scale.
    """
    projection = mixer.in_proj
    split, state = (mixer.intermediate_size, True), (mixer.ssm_state_size, False)
    parts = split, split, state, state, (mixer.num_heads, True)
    projection.quant_method.divide_rows(projection, parts)


def prepare(model: torch.nn.Module) -> None:
    """Raises ValueError if the model has a recurrent layer that is not served."""
    if names := recurrent.unserved_layers(map(type, model.modules())):
        raise ValueError(
            f"vllm-arc does not serve the recurrent layer {names}. {recurrent.WAY_OUT}"
        )
    mixers: list[Any] = [one for one in model.modules() if type(one).__name__ == "MambaMixer2"]
    for mixer in mixers:
        if mixer.activation not in ("silu", "swish"):
            raise ValueError(
                f"vllm-arc does not serve Mamba-2 layers with the activation {mixer.activation}. "
                "It takes SiLU."
            )
        is_quantized = isinstance(mixer.in_proj.quant_method, QuantizedLinearMethod)
        if is_quantized and mixer.norm.n_groups < mixer.tp_size:
            _share_the_only_group(mixer)
