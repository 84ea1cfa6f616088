"""Engines in the test's own process, where they share imports and built kernels."""

import contextlib
import gc
import os
from unittest import mock

import torch
import transformers

from vllm_arc.device import current_device
from vllm_arc.ops import quantize, reference

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 512

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 192,
    "intermediate_size": 448,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "initializer_range": 0.08,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
TINY = {
    "llama": ("LlamaConfig", {}),
    "qwen2": ("Qwen2Config", {"hidden_size": 384, "tie_word_embeddings": True}),
    "qwen3": ("Qwen3Config", {}),
    "mistral": ("MistralConfig", {"sliding_window": 24}),
    "gemma3": (
        "Gemma3TextConfig",
        {
            "sliding_window": 24,
            "layer_types": ["sliding_attention", "full_attention"],
            "query_pre_attn_scalar": 48,
        },
    ),
}

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}
_ALTERNATING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
_DEEPSEEK = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_shared_experts": 2,
    "moe_intermediate_size": 88,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 6,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 48,
    "qk_rope_head_dim": 32,
    "v_head_dim": 40,
    "head_dim": 32,
    "rope_parameters": {**_YARN, "mscale": 0.707, "mscale_all_dim": 0.707},
}
MOE_MODELS = {
    "qwen3-moe": (
        "Qwen3MoeConfig",
        {
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 128,
            "norm_topk_prob": True,
        },
    ),
    "gpt-oss": (
        "GptOssConfig",
        {
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
            "intermediate_size": 160,
            "rope_parameters": {**_YARN, "truncate": False},
            **_ALTERNATING,
        },
    ),
    "gemma4": (
        "Gemma4TextConfig",
        {
            "enable_moe_block": True,
            "num_experts": 8,
            "top_k_experts": 2,
            "moe_intermediate_size": 704,
            "global_head_dim": 128,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
            "hidden_size_per_layer_input": 0,
            **_ALTERNATING,
        },
    ),
    "deepseek-v2": (
        "DeepseekV2Config",
        {**_DEEPSEEK, "q_lora_rank": None, "topk_method": "greedy", "n_group": 1, "topk_group": 1},
    ),
    "deepseek-v3": (
        "DeepseekV3Config",
        {
            **_DEEPSEEK,
            "q_lora_rank": 64,
            "n_group": 4,
            "topk_group": 2,
            "routed_scaling_factor": 2.5,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
        },
    ),
    "qwen2-moe": (
        "Qwen2MoeConfig",
        {
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 96,
            "shared_expert_intermediate_size": 128,
        },
    ),
}
_GATED_DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_attention_heads": 4,
}
# Where two experts nearly tie, rounding may choose the other, and a recurrent state remembers it.
# So the last one chosen has little weight: there are four, and the router is sharp.
_SHARED_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
HYBRIDS = {
    "qwen3.5": ("Qwen3_5TextConfig", _GATED_DELTA),
    "qwen3.5-moe": ("Qwen3_5MoeTextConfig", _GATED_DELTA | _SHARED_EXPERTS),
    "qwen3-next": ("Qwen3NextConfig", _GATED_DELTA | _SHARED_EXPERTS),
}

_NEMOTRON = {
    "layers_block_type": ["linear_attention", "mlp", "full_attention", "linear_attention"],
    "num_hidden_layers": 4,
    "mamba_num_heads": 8,
    "mamba_head_dim": 40,
    "ssm_state_size": 32,
    "n_groups": 2,
    "chunk_size": 32,
}
_NEMOTRON_EXPERTS = {
    "layers_block_type": ["linear_attention", "full_attention", "linear_attention", "moe"],
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 192,  # like the real 1,856, an odd multiple of 64
    "moe_shared_expert_intermediate_size": 384,
    "routed_scaling_factor": 2.5,
}
_GRANITE = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "mamba_n_heads": 6,
    "mamba_d_head": 64,
    "mamba_d_state": 32,
    "mamba_chunk_size": 32,
    "intermediate_size": 128,
    "shared_intermediate_size": 256,
    "num_local_experts": 4,
    "position_embedding_type": "nope",
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.125,
    "logits_scaling": 2.0,
}
MAMBA_MODELS = {
    "nemotron-h": ("NemotronHConfig", _NEMOTRON),
    "nemotron-moe": ("NemotronHConfig", _NEMOTRON | _NEMOTRON_EXPERTS),
    "granite4": ("GraniteMoeHybridConfig", _GRANITE),
    "falcon-h1": (
        "FalconH1Config",
        {
            "mamba_d_ssm": 128,
            "mamba_n_heads": 4,
            "mamba_d_head": 32,
            "mamba_d_state": 256,
            "mamba_chunk_size": 32,
            "mamba_rms_norm": True,
            "ssm_multipliers": [0.5, 1.0, 0.75, 0.5, 1.5],
        },
    ),
    "zamba2": (
        "Zamba2Config",
        {
            "layers_block_type": ["linear_attention", "hybrid"],
            "num_key_value_heads": 6,
            "mamba_d_state": 16,
            "chunk_size": 32,
        },
    ),
    "mamba2": (
        "Mamba2Config",
        {
            "intermediate_size": 384,
            "num_heads": 6,
            "state_size": 16,
            "n_groups": 2,
            "chunk_size": 32,
            "time_step_limit": (0.01, 0.1),
        },
    ),
}


def tiny_config(family, **changes):
    name, particulars = (TINY | MOE_MODELS | HYBRIDS | MAMBA_MODELS)[family]
    return getattr(transformers, name)(**{**SIZES, **particulars, **changes})


def tiny_model(family, directory, **changes):
    return random_model(tiny_config(family, **changes), directory)


def random_model(config, directory, kind=transformers.AutoModelForCausalLM):
    """Saves a random checkpoint and returns its model in float32. Norms and biases are perturbed,
    so that ignoring one shows."""
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        scalars = {
            n: b
            for n, b in model.named_buffers()
            if n.endswith(("layer_scalar", "correction_bias"))
        }
        for name, parameter in (dict(model.named_parameters()) | scalars).items():
            if parameter.dim() == 1 or name.endswith("_bias"):
                parameter += 0.2 * torch.randn_like(parameter)
            if name.endswith("mlp.gate.weight") and hasattr(config, "linear_key_head_dim"):
                parameter *= 3
            if name.endswith("A_log"):  # from a long memory to none
                parameter.copy_(torch.linspace(-6, 0, len(parameter)))
            parameter.copy_(parameter.bfloat16().half())  # exact in both 16-bit types
    model.save_pretrained(directory)
    return model.eval()


def quantized_like_the_engine(model, scheme, lm_head=None):
    """The model, with the weights that a load-time scheme leaves of its own in fp16.

    `lm_head` is the value of `quantize_lm_head`, or None if that is not given.
    """
    head = scheme if lm_head else None
    if lm_head is None and not getattr(model.config, "tie_word_embeddings", False):
        head = "sym_int8"
    has_tower = hasattr(getattr(model, "config", None), "vision_config")  # which stays in 16 bits
    decoder = set((model.get_decoder() if has_tower else model).modules())
    for name, layer in model.named_modules():
        is_linear = isinstance(layer, torch.nn.Linear) and layer in decoder
        own = head if name == "lm_head" else is_linear and scheme
        if own:
            if name.endswith(("in_proj_a", "in_proj_b", "in_proj_ba")):
                continue
            weight = layer.weight.data.to(current_device().torch_device, torch.float16)
            restored = reference.dequantize(quantize.SCHEMES[own](weight))
            layer.weight = torch.nn.Parameter(restored.cpu())  # unties a head
    return model


@contextlib.contextmanager
def engine(model, **options):
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    defaults = {
        "max_model_len": 512,
        "max_num_seqs": 8,
        "kv_cache_memory_bytes": 64 << 20,
        "skip_tokenizer_init": model != SMOL,
        "async_scheduling": True,
        "disable_log_stats": False,
    }
    # On the CPU device the default has no piecewise graphs.
    if not current_device().is_gpu:
        defaults["compilation_config"] = {"prefill_cudagraph_capture_token_sizes": [16]}
    elif current_device().total_memory() > 40 << 30:  # other tests share the rehearsal's GPU
        defaults["gpu_memory_utilization"] = 0.04
    # vLLM collects garbage a dozen times, which would be most of a test's time. Once is enough.
    with mock.patch("gc.collect"):
        llm = LLM(str(model), **{**defaults, **options})
    try:
        yield llm
    finally:
        with mock.patch("gc.collect"):
            llm.llm_engine.engine_core.shutdown()
            del llm
            cleanup_dist_env_and_memory()
        gc.collect()


@contextlib.contextmanager
def loaded(directory, **options):
    """Yields a model runner that has loaded the checkpoint in fp16, and has done nothing else:
    there is no self-test, trace, KV cache or scheduler."""
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.platforms import current_platform

    from vllm_arc.worker.worker import ArcWorker

    sizes = {"max_model_len": 512, "max_num_seqs": 8, "kv_cache_memory_bytes": 64 << 20}
    config = EngineArgs(
        str(directory),
        dtype="float16",
        skip_tokenizer_init=True,
        enforce_eager=True,
        **sizes | options,
    ).create_engine_config()
    current_platform.register_triton_kernel_overrides()
    with (
        mock.patch("gc.collect"),
        mock.patch.dict(os.environ, VLLM_ARC_SELFTEST="off"),
        set_current_vllm_config(config),
    ):
        worker = ArcWorker(config, 0, 0, f"file://{directory}/rendezvous")
        try:
            worker.init_device()
            worker.model_runner.load_model()
            yield worker.model_runner
        finally:
            worker.shutdown()
            cleanup_dist_env_and_memory()


def model_runner(llm):
    return llm.collective_rpc(lambda worker: worker.model_runner)[0]


def generate(llm, prompts, **settings):
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": p} if isinstance(p, list) else p for p in prompts]
    settings = SamplingParams(**{"temperature": 0, "ignore_eos": True, **settings})
    return llm.generate(prompts, settings, use_tqdm=False)


def random_prompts(*lengths, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, VOCABULARY, (n,), generator=generator).tolist() for n in lengths]


def assert_same_tokens(ours, theirs):
    """Compares outputs that have two log-probabilities. Batches of other shapes round differently,
    so two replies may part where the top two tokens are within that error of each other."""
    for one, other in zip(ours, theirs, strict=True):
        one, other = one.outputs[0], other.outputs[0]
        for mine, token, ranks in zip(one.token_ids, other.token_ids, other.logprobs, strict=True):
            if mine != token:
                assert ranks[token].logprob - ranks[mine].logprob < 0.02
                break
