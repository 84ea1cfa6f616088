"""Refuses the engine options that are not served with any model."""

from vllm import EngineArgs

# These fields of EngineArgs need vLLM's own CUDA or Triton code. docs/manual/options.md lists them.
UNSERVED_OPTIONS = (
    "all2all_backend",
    "checkpoint_prepare_on_startup",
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
    "enable_moe_shared_loras",
    "enable_prompt_embeds",
    "enable_return_routed_experts",
    "enable_tower_connector_lora",
    "enable_trace_replay",
    "expert_placement_strategy",
    "fully_sharded_loras",
    "kv_offloading_backend",
    "kv_sharing_fast_prefill",
    "kv_transfer_config",
    "mm_encoder_attn_dtype",
    "mm_encoder_only",
    "mm_ipc_gpu_memory_gb",
    "monokernel",
    "prefill_context_parallel_size",
    "ray_workers_use_nsight",
    "return_sampling_mask",
    "sleep_mode_backend",
    "ubatch_size",
    "use_fp64_gumbel",
    "use_replayssm",
    "video_pruning_rate",
    "watermark_config",
    "weight_transfer_config",
)
# So do these fields of the options that take a whole config.
UNSERVED_FIELDS = {
    "attention-config": "hisparse_config",
    "aux-output-config": "enable_return_routed_experts",
}


def refuse_options(arguments: EngineArgs) -> None:
    """Raises ValueError if an unserved option or field is set, before vLLM acts on any of them."""
    for name in UNSERVED_OPTIONS:
        value, default = getattr(arguments, name), getattr(EngineArgs, name, None)
        if value and value != default:
            raise ValueError(f"vllm-arc does not serve --{name.replace('_', '-')}. Leave it out.")
    for flag, field in UNSERVED_FIELDS.items():
        if getattr(getattr(arguments, flag.replace("-", "_")), field):
            raise ValueError(f"vllm-arc does not serve {field} in --{flag}. Leave it out.")
