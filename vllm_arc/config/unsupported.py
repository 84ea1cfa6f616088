"""The settings of vLLM that are refused, before any weight is loaded."""

import json
import os
import re
import shlex
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

from vllm import AsyncEngineArgs, EngineArgs
from vllm import envs as vllm_envs
from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.triton_utils import HAS_TRITON

from vllm_arc.config import additional_config, cuda_only_models, hf_config
from vllm_arc.device import current_device
from vllm_arc.ops import gated_delta, kv_cache_formats
from vllm_arc.parallel import affinity
from vllm_arc.quantization import configs

logger = init_logger(f"vllm.{__name__}")

Problem = tuple[object, str, str]  # whether it applies, what is not served, and the way out
_HYBRIDS = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
_WITH_VISION = ("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")
# Those of vLLM's that need its own CUDA or Triton code. docs/manual/options.md lists them.
UNSERVED_OPTIONS = (
    "all2all_backend",
    "decode_context_parallel_size",
    "diffusion_config",
    "ec_transfer_config",
    "enable_batch_sharded_sampling",
    "enable_cumem_allocator",
    "enable_dbo",
    "enable_elastic_ep",
    "enable_eplb",
    "enable_extensible_kv_cache",
    "enable_fault_tolerance",
    "enable_hc_sp",
    "enable_layerwise_nvtx_tracing",
    "enable_mamba_cache_stochastic_rounding",
    "enable_prompt_embeds",
    "enable_return_routed_experts",
    "enable_sleep_mode",
    "enable_tower_connector_lora",
    "enable_trace_replay",
    "expert_placement_strategy",
    "fully_sharded_loras",
    "kv_offloading_size",
    "kv_sharing_fast_prefill",
    "kv_transfer_config",
    "mm_encoder_attn_dtype",
    "mm_encoder_only",
    "monokernel",
    "prefill_context_parallel_size",
    "return_sampling_mask",
    "ubatch_size",
    "use_fp64_gumbel",
    "use_replayssm",
    "video_pruning_rate",
    "watermark_config",
    "weight_transfer_config",
)


# These only choose among vLLM's kernels. Each has its value for "no choice".
KERNEL_OPTIONS = {
    "attention_backend": None,
    "gdn_prefill_backend": None,
    "linear_backend": "auto",
    "mm_encoder_attn_backend": None,
    "moe_backend": "auto",
}


def _is_ours_or_usable(attention_backend: str) -> bool:
    has_triton = HAS_TRITON and current_device().is_gpu
    return attention_backend == "CUSTOM" or (attention_backend == "TRITON_ATTN" and has_triton)


def drop_kernel_choices(arguments: EngineArgs) -> None:
    """Recipes for other Intel stacks name those stacks' kernels, which changes no result."""
    places = [(arguments, name, name) for name in KERNEL_OPTIONS]
    places.append((arguments.attention_config, "backend", "attention_backend"))
    places += [(arguments.kernel_config, name, name) for name in ("linear_backend", "moe_backend")]
    dropped = []
    for owner, field, option in places:
        value = getattr(owner, field)
        name = getattr(value, "name", str(value))
        if value in (None, "auto") or (
            option == "attention_backend" and _is_ours_or_usable(name.upper())
        ):
            continue
        setattr(owner, field, KERNEL_OPTIONS[option])
        dropped.append(f"--{option.replace('_', '-')} {name}")
    if dropped:
        logger.info("vllm-arc uses its own kernels, so it ignores %s.", ", ".join(dropped))


def _works_in_this_process(arguments: EngineArgs) -> bool:
    """Whether the engine's one worker will be the caller's process, as it is for LLM()."""
    sizes = (arguments.tensor_parallel_size, arguments.pipeline_parallel_size)
    return (
        max(*sizes, arguments.data_parallel_size, vllm_envs.VLLM_DP_SIZE) == 1
        and arguments.distributed_executor_backend in (None, "uni")
        and os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING", "0") == "0"
        and not isinstance(arguments, AsyncEngineArgs)
    )


def check_and_create_model_config(
    arguments: EngineArgs, create: Callable[[], ModelConfig]
) -> ModelConfig:
    refuse_options(arguments)
    drop_kernel_choices(arguments)
    # This is vLLM's last step before it asks about the card, which starts the runtime.
    chosen = (arguments.device_ids or [None])[0]
    if _works_in_this_process(arguments) and not isinstance(chosen, str):
        affinity.start_on_one_card(chosen)
    try:
        with cuda_only_models.refusing_what_cannot_be_imported():
            model = create()
    except (ValueError, OSError) as error:
        if unknown := re.search(r"Unknown quantization method: ([\w-]+)", str(error)):
            raise configs.refuse_method(unknown[1]) from None
        if "gguf" in Path(arguments.model).name.lower():
            raise configs.refuse("GGUF") from error
        raise
    if model.quantization not in (None, *configs.SERVED):
        raise configs.refuse_method(model.quantization)
    if model.quantization_config is not None:
        raise configs.refuse("--quantization-config")
    hf_config.apply(model)
    # vLLM would force its Triton attention on Gemma 4, for its two head sizes.
    if (
        model.hf_text_config.model_type.startswith("gemma4")
        and not arguments.attention_config.backend
    ):
        arguments.attention_backend = arguments.attention_backend or "CUSTOM"
    return model


def _hybrid_problems(config: VllmConfig) -> Iterator[Problem]:
    text, cache = config.model_config.hf_text_config, config.cache_config
    yield (
        text.model_type not in _HYBRIDS,
        "recurrent and hybrid models other than the Qwen3.5 family and Qwen3-Next",
        "Use one of those, or a model with attention only.",
    )
    sizes = text.linear_key_head_dim, text.linear_value_head_dim
    yield (
        any(size not in gated_delta.HEAD_SIZES for size in sizes)
        or text.linear_conv_kernel_dim != gated_delta.CONV_WIDTH,
        f"gated delta heads of {sizes} with a convolution of {text.linear_conv_kernel_dim}",
        "It takes multiples of 8 up to 128, and a convolution of 4.",
    )
    own = ("auto", str(config.model_config.dtype).removeprefix("torch."))
    yield (
        cache.mamba_cache_dtype not in own or cache.mamba_ssm_cache_dtype not in (*own, "float32"),
        "this --mamba-cache-dtype or --mamba-ssm-cache-dtype",
        "Leave out the first, and make the second float32 or the model's dtype.",
    )
    yield vllm_envs.VLLM_SSM_CONV_STATE_LAYOUT == "DS", "VLLM_SSM_CONV_STATE_LAYOUT=DS", "Unset it."
    most = gated_delta.MAX_SHORT_TOKENS - 1
    yield (
        config.num_speculative_tokens > most,
        f"more than {most} drafts on a hybrid model",
        "Lower num_speculative_tokens.",
    )
    yield (
        config.num_speculative_tokens and cache.prefix_match_unit,
        "--prefix-match-unit with speculative decoding on a hybrid model",
        "Leave one of them out.",
    )


def _speculation_problems(config: VllmConfig) -> Iterator[Problem]:
    chosen = config.speculative_config
    if chosen is None:
        return
    drafter = (chosen.speculator_config.speculator_class or "").rpartition(".")[2]
    yield (
        drafter not in ("MTPSpeculator", "NgramGPUSpeculator"),
        f"speculative decoding by {chosen.method} ({drafter})",
        "Use the method mtp, on a model with one MTP layer, or ngram.",
    )
    for option, default in (
        ("rejection_sample_method", "standard"),
        ("draft_sample_method", "greedy"),
        ("enable_adaptive_verification", False),
        ("draft_lm_head_quantization", None),
        ("parallel_drafting", None),
        ("prefill_context_kv_only", False),
    ):
        value = getattr(chosen, option)
        yield value and value != default, f"the speculative {option} {value}", "Leave it out."


def _cache_problems(config: VllmConfig) -> Iterator[Problem]:
    model, name = config.model_config, config.cache_config.cache_dtype
    boundary = additional_config.boundary_layers(config)
    yield (
        boundary is not None and not name.startswith("turboquant_"),
        f"turboquant_boundary_layers with --kv-cache-dtype {name}",
        "Leave it out, or use turboquant_4bit_nc.",
    )
    yield (
        boundary and model.is_hybrid,
        "turboquant_boundary_layers on a hybrid model",
        "Name the layers by --kv-cache-dtype-skip-layers.",
    )
    if name == "auto" or f"torch.{name}" == str(model.dtype):
        return
    option = f"--kv-cache-dtype {name}"
    yield (
        name not in kv_cache_formats.FORMATS,
        option,
        f"Use auto, {', '.join(kv_cache_formats.FORMATS)}.",
    )
    yield model.use_mla, f"{option} with latent attention", "Leave it at auto."
    stored = getattr(model.hf_config, "quantization_config", None) or {}
    yield (
        name in ("fp8", "fp8_e4m3")
        and (stored.get("kv_cache_scheme") or {}).get("strategy") == "attn_head",
        f"{option} with a checkpoint's scales for each head",
        "Use int8_per_token_head.",
    )
    kv_cache_formats.KVCacheFormat(name, model.get_head_size())  # refuses a head size


def _model_problems(config: VllmConfig) -> Iterator[Problem]:
    model = config.model_config
    kinds = getattr(model.hf_text_config, "layer_types", None) or ()
    dense = "Use a decoder model such as Llama, Qwen3, Gemma, gpt-oss or DeepSeek-V2."
    for name in model.architectures:
        needs = cuda_only_models.NEED_CUDA.get(name)
        yield needs, f"{name}, because vLLM's code for it needs {needs} and CUDA", dense
        # vLLM wraps a masked language model that its registry lacks as a causal decoder, even
        # with the pooling runner.
        encoder = {"architectures": [f"{name.rpartition('For')[0]}Model"]}
        yield (
            name.endswith(("ForMaskedLM", "ForPreTraining"))
            and (model.runner_type == "generate" or model.architecture.endswith("ForCausalLM")),
            f"{name}, because it is an encoder that fills in masked tokens",
            f"For its embeddings, add --hf-overrides {shlex.quote(json.dumps(encoder))}.",
        )
    if model.is_hybrid or model.is_attention_free or "linear_attention" in kinds:
        yield from _hybrid_problems(config)
    yield (
        model.use_mla and getattr(config.attention_config.backend, "name", "") == "TRITON_ATTN",
        "latent attention on TRITON_ATTN",
        "Leave out --attention-backend.",
    )
    yield (
        additional_config.offload(config).layers and not model.is_moe,
        "expert offload for a model without experts",
        "Leave out offload_expert_layers.",
    )
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    if model.use_mla and (kind := rope.get("rope_type", "default")) != "default":
        # vLLM's code for these models takes every scaled RoPE for DeepSeek's own YaRN.
        yield (
            not kind.endswith(("yarn", "llama_scaling"))
            or rope.get("attention_factor") is not None,
            f"latent attention with {kind} RoPE of these parameters",
            "It takes plain RoPE, or YaRN without an attention_factor.",
        )
    yield model.is_encoder_decoder, "encoder-decoder models", dense
    yield (
        model.supports_multimodal_inputs and model.hf_config.model_type not in _WITH_VISION,
        "image, audio and video input for models other than Qwen3.5 and Qwen3-VL",
        "Add --language-model-only.",
    )
    yield (
        additional_config.quantize_lm_head(config) and not model.quantization,
        "quantize_lm_head on an unquantized model",
        "Add --quantization sym_int4, sym_int8 or fp8.",
    )


def _parallel_problems(config: VllmConfig) -> Iterator[Problem]:
    parallel = config.parallel_config
    yield (
        parallel.pipeline_parallel_size > 1 and config.speculative_config,
        "speculative decoding with pipeline parallelism",
        "Use --tensor-parallel-size.",
    )
    yield (
        parallel.enable_expert_parallel and additional_config.offload(config).layers,
        "expert offload with --enable-expert-parallel",
        "Leave one of them out.",
    )
    yield (
        parallel.distributed_executor_backend == "external_launcher",
        "--distributed-executor-backend external_launcher",
        "Use mp or ray.",
    )


def _engine_problems(config: VllmConfig) -> Iterator[Problem]:
    offload = config.offload_config
    offloading = offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0
    yield offloading, "weight offloading", "Try --quantization sym_int4, or expert offload."
    yield (
        config.lora_config
        and (config.model_config.is_moe or config.model_config.runner_type == "pooling"),
        "LoRA adapters on a mixture of experts, or on an embedding or reranking model",
        "Merge the adapter into the checkpoint.",
    )
    yield (
        config.lora_config and config.speculative_config,
        "LoRA adapters with speculative decoding",
        "Leave one of them out.",
    )
    yield vllm_envs.VLLM_BATCH_INVARIANT, "VLLM_BATCH_INVARIANT", "Unset it."


def refuse_options(arguments: EngineArgs) -> None:
    """By the arguments themselves, before vLLM acts on any of them."""
    for name in UNSERVED_OPTIONS:
        value, default = getattr(arguments, name), getattr(EngineArgs, name, None)
        if value and value != default:
            raise ValueError(f"vllm-arc does not serve --{name.replace('_', '-')}. Leave it out.")


def refuse_unsupported(config: VllmConfig) -> None:
    if config.model_config is None:
        return
    current_platform.check_if_supports_dtype(config.model_config.dtype)
    kinds = (
        _model_problems,
        _cache_problems,
        _speculation_problems,
        _parallel_problems,
        _engine_problems,
    )
    for applies, what, way_out in chain.from_iterable(kind(config) for kind in kinds):
        if applies:
            raise ValueError(f"vllm-arc does not serve {what}. {way_out}")
