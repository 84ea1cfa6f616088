"""Refuses the models, and the combinations of settings, that are not served.

These checks need the finished `VllmConfig`, and run before any weight is loaded. Options that are
never served are refused earlier, by `unsupported_options`.
"""

import json
import shlex
from collections.abc import Iterator
from itertools import chain

from vllm import envs as vllm_envs
from vllm.config import ModelConfig, VllmConfig
from vllm.platforms import current_platform

from vllm_arc.config import (
    additional_config,
    cuda_only_models,
    encoder_decoder,
    host_offload,
    recurrent,
)
from vllm_arc.ops import gated_delta, kv_cache_formats, mamba, short_conv
from vllm_arc.ops.state_pages import CONV_WIDTH, STATE_DTYPES
from vllm_arc.quantization import configs

# Whether the problem applies (by its truth value), what is not served, and what to do instead.
# The checks yield these lazily, so each may assume that no earlier one applied.
Problem = tuple[object, str, str]

_SPECULATORS = (
    "DFlash2Speculator",
    "DFlashSpeculator",
    "EagleSpeculator",
    "Gemma4Speculator",
    "MTPSpeculator",
    "NgramGPUSpeculator",
    "StandaloneARSpeculator",
)
# vLLM's other DFlash drafters change how the context is stored, which layers/drafters.py replaces.
_DFLASH_DRAFTERS = ("DFlashDraftModel", "DFlash2DraftModel")


def _short_conv_problems(config: VllmConfig) -> Iterator[Problem]:
    text = config.model_config.hf_text_config
    channels = text.hidden_size // config.parallel_config.tensor_parallel_size
    yield (
        text.conv_L_cache not in short_conv.TAPS or channels % short_conv.CHANNEL_MULTIPLE,
        f"short convolutions of {text.conv_L_cache} tokens with {channels} channels on a rank",
        f"It takes up to {short_conv.TAPS[-1]} tokens, and channels in multiples of "
        f"{short_conv.CHANNEL_MULTIPLE}.",
    )
    yield (
        config.speculative_config,
        "speculative decoding on a model with short convolutions",
        "Leave out --speculative-config.",
    )


def _hybrid_problems(config: VllmConfig) -> Iterator[Problem]:
    model, drafts = config.model_config, config.num_speculative_tokens
    name, layers = ", ".join(model.architectures), recurrent.unserved_layers_of(model)
    yield layers, f"{name}, which has the recurrent layer {layers}", recurrent.WAY_OUT
    yield vllm_envs.VLLM_SSM_CONV_STATE_LAYOUT == "DS", "VLLM_SSM_CONV_STATE_LAYOUT=DS", "Unset it."
    yield (
        config.cache_config.mamba_cache_dtype
        not in ("auto", str(model.dtype).removeprefix("torch.")),
        "a --mamba-cache-dtype other than the model's",
        "Use --mamba-ssm-cache-dtype, which sets the dtype of nearly all of a layer's state.",
    )
    if recurrent.kind(model) == "short_conv":
        yield from _short_conv_problems(config)
        return
    states = recurrent.states(config)
    yield not states, f"the recurrent layers of {name}", recurrent.WAY_OUT
    assert states
    (heads, head_size, key_size), width = states.shape, states.conv_shape[0] - drafts + 1
    if recurrent.kind(model) == "gdn":
        yield (
            not {key_size, head_size} <= {*gated_delta.HEAD_SIZES} or width != CONV_WIDTH,
            f"gated delta heads of {key_size, head_size} with a convolution of {width}",
            "It takes multiples of 8 up to 128, and a convolution of 4.",
        )
        max_drafts = gated_delta.MAX_SHORT_TOKENS - 1
    else:
        yield (
            head_size not in mamba.HEAD_SIZES
            or key_size not in mamba.STATE_SIZES
            or width != CONV_WIDTH,
            f"Mamba-2 heads of {head_size} with states of {key_size} and a convolution of {width}",
            "It takes multiples of 8 up to 128 and 256, and a convolution of 4.",
        )
        ranks = config.parallel_config.tensor_parallel_size
        yield (
            heads % ranks or (states.groups > 1 and states.groups % ranks),
            f"{heads} Mamba-2 heads in {states.groups} groups on {ranks} ranks",
            "Choose a --tensor-parallel-size that divides both, or use --pipeline-parallel-size.",
        )
        max_drafts = mamba.max_short_tokens(key_size) - 1
    yield (
        states.dtype not in STATE_DTYPES,
        f"--mamba-ssm-cache-dtype {config.cache_config.mamba_ssm_cache_dtype}",
        "Use float32, float16 or bfloat16.",
    )
    yield (
        drafts > max_drafts,
        f"more than {max_drafts} drafts on this hybrid model",
        "Lower num_speculative_tokens.",
    )


def _speculation_problems(config: VllmConfig) -> Iterator[Problem]:
    speculative = config.speculative_config
    if speculative is None:
        return
    additional_config.quantize_draft(config)  # raises for a value that is not a bool
    yield (
        getattr(config.model_config.hf_text_config, "prefix_lm", False),
        "speculative decoding on a prefix language model, whose drafts would attend to each other",
        "Leave out --speculative-config.",
    )
    drafter = (speculative.speculator_config.speculator_class or "").rpartition(".")[2]
    yield (
        drafter not in _SPECULATORS or speculative.method == "eagle",
        f"speculative decoding by {speculative.method} ({drafter})",
        "Use the method mtp, with one MTP layer or Gemma 4's assistant, or dflash, eagle3, "
        "draft_model or ngram.",
    )
    for option, default in (
        ("rejection_sample_method", "standard"),
        ("enable_adaptive_verification", False),
        ("parallel_drafting", speculative.speculator_config.parallel_drafting),
        ("prefill_context_kv_only", False),
    ):
        value = getattr(speculative, option)
        yield value and value != default, f"the speculative {option} {value}", "Leave it out."
    if speculative.draft_model_config is not config.model_config:
        yield from _drafter_problems(config)


def _drafter_problems(config: VllmConfig) -> Iterator[Problem]:
    speculative = config.speculative_config
    draft, is_separate = speculative.draft_model_config, speculative.method == "draft_model"
    yield (
        speculative.method == "dflash" and draft.architecture not in _DFLASH_DRAFTERS,
        f"the DFlash drafter {draft.architecture}",
        f"It takes {', '.join(_DFLASH_DRAFTERS)}.",
    )
    layer_types = getattr(draft.hf_text_config, "layer_types", None) or ()
    yield (
        config.model_config.is_hybrid
        and config.cache_config.enable_prefix_caching
        and config.cache_config.prefix_match_unit
        and "sliding_attention" in layer_types,
        "--prefix-match-unit with a drafter that has sliding windows, which vLLM matches by pages",
        "Leave it out.",
    )
    # A recurrent state cannot be taken back to the last accepted draft.
    yield (
        is_separate and recurrent.is_recurrent(draft),
        "a recurrent or hybrid model as the draft model",
        "Use a draft model with attention only, or the method mtp or dflash.",
    )
    yield (
        is_separate and draft.architecture in cuda_only_models.NEED_CUDA,
        f"{draft.architecture} as the draft model, because vLLM's code for it needs CUDA",
        "Use another draft model.",
    )
    yield (
        draft.quantization not in (None, *configs.SERVED),
        f"a drafter with {draft.quantization} quantization",
        'Use its 16-bit checkpoint, with "quantization": "sym_int4" in --speculative-config.',
    )
    name = speculative.kv_cache_dtype or config.cache_config.cache_dtype
    yield from _format_problems(draft, name, f"a drafter's KV cache in {name}")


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
    yield from _format_problems(model, name, f"--kv-cache-dtype {name}")


def _format_problems(model: ModelConfig, name: str, option: str) -> Iterator[Problem]:
    if name == "auto" or f"torch.{name}" == str(model.dtype):
        return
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
    kv_cache_formats.KVCacheFormat(name, model.get_head_size())  # raises for an unfit head size


def _model_problems(config: VllmConfig) -> Iterator[Problem]:
    model = config.model_config
    use_a_decoder = "Use a decoder model such as Llama, Qwen3, Gemma, gpt-oss or DeepSeek-V2."
    for name in model.architectures:
        needs = not model.using_transformers_backend() and cuda_only_models.NEED_CUDA.get(name)
        yield needs, f"{name}, because vLLM's code for it needs {needs} and CUDA", use_a_decoder
        # vLLM wraps a masked language model that its registry lacks as a causal decoder, even
        # with the pooling runner.
        encoder = {"architectures": [f"{name.rpartition('For')[0]}Model"]}
        yield (
            name.endswith(("ForMaskedLM", "ForPreTraining"))
            and (model.runner_type == "generate" or model.architecture.endswith("ForCausalLM")),
            f"{name}, because it is an encoder that fills in masked tokens",
            f"For its embeddings, add --hf-overrides {shlex.quote(json.dumps(encoder))}.",
        )
    if recurrent.is_recurrent(model):
        yield from _hybrid_problems(config)
    yield (
        model.use_mla and hasattr(model.hf_text_config, "index_topk"),
        f"{', '.join(model.architectures)}, which has sparse latent attention",
        "Use a model with dense latent attention, such as GLM-4.7-Flash.",
    )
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
    yield from encoder_decoder.problems(config)
    yield (
        model.is_mm_prefix_lm and model.hf_config.model_type == "paligemma",
        "PaliGemma, whose whole prompt is bidirectional, while vLLM makes only its images so",
        "Use Gemma 3 or Gemma 4.",
    )
    yield (
        model.is_mm_prefix_lm and model.use_mla,
        "bidirectional attention within images together with latent attention",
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
    # The ranks share the experts, but each gives its adapters other slots.
    yield (
        parallel.data_parallel_size > 1 and config.lora_config and config.model_config.is_moe,
        "LoRA adapters on a mixture of experts with data parallelism",
        "Use --tensor-parallel-size, or a server for each card.",
    )
    yield (
        parallel.distributed_executor_backend == "external_launcher",
        "--distributed-executor-backend external_launcher",
        "Use mp or ray.",
    )


def _engine_problems(config: VllmConfig) -> Iterator[Problem]:
    yield from host_offload.problems(config)
    yield (
        config.lora_config and config.model_config.runner_type == "pooling",
        "LoRA adapters on an embedding or reranking model",
        "Merge the adapter into the checkpoint.",
    )
    yield vllm_envs.VLLM_BATCH_INVARIANT, "VLLM_BATCH_INVARIANT", "Unset it."


def refuse_unsupported(config: VllmConfig) -> None:
    """Raises ValueError for the first part of `config` that is not served, with a way out."""
    # vLLM copies the config for a drafter, which has been checked along with its model.
    if config.model_config is None or config.model_config.runner_type == "draft":
        return
    current_platform.check_if_supports_dtype(config.model_config.dtype)
    checks = (
        _model_problems,
        _cache_problems,
        _speculation_problems,
        _parallel_problems,
        _engine_problems,
    )
    for applies, what, way_out in chain.from_iterable(check(config) for check in checks):
        if applies:
            raise ValueError(f"vllm-arc does not serve {what}. {way_out}")
