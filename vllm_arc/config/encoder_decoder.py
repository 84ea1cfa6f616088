"""The defaults and the limits of a model whose decoder attends to an encoder, such as Whisper."""

from collections.abc import Iterator, Mapping
from typing import Any

from vllm import EngineArgs
from vllm.config import ModelConfig, VllmConfig
from vllm.exceptions import VLLMValidationError


def encoder_tokens(model: ModelConfig) -> int:
    """Returns the encoder's output length for one input, or 0 if the config does not give one."""
    return getattr(model.hf_config, "max_source_positions", 0) if model.is_encoder_decoder else 0


def fit_one_input_in_a_step(arguments: EngineArgs, model: ModelConfig) -> None:
    """Raises the default of max_num_batched_tokens to the encoder's length.

    An encoder's input cannot be split among steps, and vLLM would refuse its own default.
    """
    if arguments.max_num_batched_tokens is None and (least := encoder_tokens(model)):
        tokens, requests = (by_usage[None] for by_usage in arguments.get_batch_defaults(1))
        default = min(tokens, (arguments.max_num_seqs or requests) * model.max_model_len)
        arguments.max_num_batched_tokens = max(default, least, model.max_model_len)


def problems(config: VllmConfig) -> Iterator[tuple[object, str, str]]:
    """Yields what `unsupported` refuses of an encoder-decoder model."""
    model = config.model_config
    if not model.is_encoder_decoder:
        return
    yield (
        not model.is_multimodal_model,
        f"{model.architectures[0]}, because vLLM gives an encoder only audio or images, not text",
        "Use a decoder model such as Llama or Qwen3.",
    )
    # Our attention takes no more queries than keys.
    yield (
        encoder_tokens(model) < model.max_model_len,
        f"{model.architectures[0]}, because a prompt may be longer than its encoder's output",
        "Use a Whisper model.",
    )
    yield (
        not model.supports_multimodal_inputs,
        "an encoder-decoder model without its encoder's input",
        "Leave out --language-model-only and --limit-mm-per-prompt.",
    )
    yield (
        config.lora_config,
        "LoRA adapters on an encoder-decoder model",
        "Merge the adapter into the checkpoint.",
    )
    yield (
        config.speculative_config,
        "speculative decoding with an encoder-decoder model",
        "Leave out --speculative-config.",
    )


def check_request(inputs: Mapping[str, Any]) -> None:
    """Refuses a request that would leave cross-attention without keys."""
    if inputs["type"] == "enc_dec" and not any(
        inputs["decoder_prompt"].get("mm_placeholders", {}).values()
    ):
        raise VLLMValidationError(
            "This model transcribes audio, and the request has none. Put it in multi_modal_data."
        )
