"""The settings of vLLM that are refused, before any weight is loaded."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from vllm import EngineArgs
from vllm import envs as vllm_envs
from vllm.config import ModelConfig, VllmConfig
from vllm.platforms import current_platform

from vllm_arc import options
from vllm_arc.quantization import configs


def checking_the_format(arguments: EngineArgs, create: Callable[[], ModelConfig]) -> ModelConfig:
    try:
        model = create()
    except (ValueError, OSError) as error:
        if unknown := re.search(r"Unknown quantization method: ([\w-]+)", str(error)):
            raise configs.refuse(f"{unknown[1]} quantization") from None
        if "gguf" in Path(arguments.model).name.lower():
            raise configs.refuse("GGUF") from error
        raise
    if model.quantization not in (None, *configs.SERVED):
        raise configs.refuse(f"{model.quantization} quantization")
    if model.quantization_config is not None:
        raise configs.refuse("--quantization-config")
    # vLLM would force its Triton attention on Gemma 4, for its two head sizes.
    if (
        model.hf_text_config.model_type.startswith("gemma4")
        and not arguments.attention_config.backend
    ):
        arguments.attention_backend = arguments.attention_backend or "CUSTOM"
    return model


def _model_problems(config: VllmConfig) -> Iterator[tuple[object, str, str]]:
    model = config.model_config
    dense = "Use a decoder model such as Llama, Qwen3, Gemma, gpt-oss or DeepSeek-V2."
    yield model.is_hybrid or model.is_attention_free, "recurrent and hybrid models", dense
    yield (
        model.use_mla and getattr(config.attention_config.backend, "name", "") == "TRITON_ATTN",
        "latent attention on TRITON_ATTN",
        "Leave out --attention-backend.",
    )
    yield (
        options.offload(config).layers and not model.is_moe,
        "expert offload for a model without experts",
        "Leave out offload_expert_layers.",
    )
    yield model.is_encoder_decoder, "encoder-decoder models", dense
    yield model.runner_type != "generate", "embedding and reranking models", dense
    yield model.uses_mrope, "multimodal rotary embedding", dense
    yield (
        model.is_multimodal_model and not model.multimodal_config.language_model_only,
        "image, audio and video input",
        "Add --language-model-only.",
    )
    additional = config.additional_config if isinstance(config.additional_config, dict) else {}
    yield (
        additional.get("quantize_lm_head") and not model.quantization,
        "quantize_lm_head on an unquantized model",
        "Add --quantization sym_int4, sym_int8 or fp8.",
    )
    for option in (
        "enable_sleep_mode",
        "enable_prompt_embeds",
        "enable_trace_replay",
        "return_sampling_mask",
        "use_fp64_gumbel",
    ):
        yield getattr(model, option), f"--{option.replace('_', '-')}", "Leave it out."


def _engine_problems(config: VllmConfig) -> Iterator[tuple[object, str, str]]:
    parallel, offload = config.parallel_config, config.offload_config
    yield (
        parallel.world_size > 1 or parallel.data_parallel_size > 1,
        "tensor, pipeline or data parallelism",
        "Start one server per card, with ZE_AFFINITY_MASK.",
    )
    yield (
        config.cache_config.cache_dtype != "auto"
        and f"torch.{config.cache_config.cache_dtype}" != str(config.model_config.dtype),
        f"--kv-cache-dtype {config.cache_config.cache_dtype}",
        "Leave it at auto.",
    )
    offloading = offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0
    yield offloading, "weight offloading", "Try --quantization sym_int4, or expert offload."
    yield config.lora_config, "LoRA adapters", "Merge the adapter into the checkpoint."
    yield config.speculative_config, "speculative decoding", "Leave out --speculative-config."
    yield config.watermark_config, "watermarking", "Leave out --watermark-config."
    yield config.kv_transfer_config, "KV transfer", "Leave out --kv-transfer-config."
    yield vllm_envs.VLLM_BATCH_INVARIANT, "VLLM_BATCH_INVARIANT", "Unset it."


def refuse_unsupported(config: VllmConfig) -> None:
    if config.model_config is None:
        return
    current_platform.check_if_supports_dtype(config.model_config.dtype)
    for applies, what, way_out in (*_model_problems(config), *_engine_problems(config)):
        if applies:
            raise ValueError(f"vllm-arc does not serve {what}. {way_out}")
