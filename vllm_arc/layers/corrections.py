"""Corrects the layers of vLLM's models that fail, or differ from the model as it was trained."""

from typing import Any

import torch
from vllm.model_executor.layers.activation import XIELU

from vllm_arc.layers.rebinding import Rebinding


def _pass_per_layer_embeddings(model: Any) -> None:
    """Gives each layer of Gemma 3n its own embedding of the tokens.

    Only vLLM's multimodal class looks those up. Its text-only class loads them, and runs without.
    """
    original = model.forward

    def forward(input_ids: torch.Tensor | None, positions: torch.Tensor, **inputs: Any) -> Any:
        if input_ids is None:
            raise ValueError(
                "vllm-arc does not serve Gemma 3n on embeddings, because its layers need the "
                "tokens. Leave out --enable-prompt-embeds."
            )
        text = model.config
        embedded = model.model.get_per_layer_input_embeddings(input_ids)
        embedded = embedded.view(-1, text.num_hidden_layers, text.hidden_size_per_layer_input)
        return original(input_ids, positions, per_layer_inputs=embedded, **inputs)

    Rebinding.PER_LAYER_EMBEDDINGS.install(model, forward)


def _add_the_heads_bias(model: Any) -> None:
    """Adds the bias of Phi-3.5-MoE's LM head to the logits. vLLM loads it, and leaves it out."""
    Rebinding.BIASED_LOGITS.install(
        model, lambda hidden: model.logits_processor(model.lm_head, hidden, model.lm_head.bias)
    )


def apply(model: torch.nn.Module, dtype: torch.dtype) -> None:
    for layer in model.modules():
        # Its parameters are always in bf16, which would make an fp16 model's activations float32.
        if isinstance(layer, XIELU):
            layer.to(dtype)
        # The multimodal class calls the inner model itself, and so never reaches this forward.
        elif type(layer).__name__ == "Gemma3nForCausalLM":
            _pass_per_layer_embeddings(layer)
        elif type(layer).__name__ == "PhiMoEForCausalLM":
            _add_the_heads_bias(layer)
