"""What becomes of each of vLLM's engine options under vllm-arc.

A bare name is a field of `EngineArgs`, and also stands for the field of that name in a config
class. Other fields are written `Class.field`. The options that are always refused, and those that
are dropped with a line in the log, are in vllm_arc/config/ and are not repeated here.

"Served" means that the option keeps its meaning, mostly through vLLM's own code. It does not mean
that a test sets it, and config/unsupported.py refuses some values and combinations.
"""

CONFIG_CLASSES = (
    "AttentionConfig",
    "CacheConfig",
    "CompilationConfig",
    "KernelConfig",
    "LoadConfig",
    "LoRAConfig",
    "ModelConfig",
    "MultiModalConfig",
    "OffloadConfig",
    "ParallelConfig",
    "PrefetchOffloadConfig",
    "SchedulerConfig",
    "SpeculativeConfig",
    "UVAOffloadConfig",
)

# By area. A line that begins with `Class:` lists fields of that class.
SERVED = {
    "the model and its tokenizer": """
        model model_weights served_model_name tokenizer hf_config_path runner convert dtype seed
        skip_tokenizer_init tokenizer_mode trust_remote_code config_format max_model_len revision
        code_revision tokenizer_revision hf_token hf_overrides model_class_overrides model_impl
        quantization allow_deprecated_quantization disable_sliding_window generation_config
        override_generation_config pooler_config additional_config
    """,
    "loading": """
        load_format download_dir safetensors_load_strategy safetensors_prefetch_num_threads
        safetensors_prefetch_block_size shuffle_safetensors_files model_loader_extra_config
        ignore_patterns use_tqdm_on_load pt_load_map_location enable_ep_weight_filter
        LoadConfig: device
    """,
    "the KV cache": """
        kv_cache_dtype kv_cache_dtype_skip_layers block_size gpu_memory_utilization
        kv_cache_memory_bytes num_gpu_blocks_override enable_prefix_caching prefix_match_unit
        prefix_caching_hash_algo prefix_cache_retention_interval disable_hybrid_kv_cache_manager
        mamba_cache_dtype mamba_ssm_cache_dtype mamba_block_size kv_events_config
        enable_mamba_shared_prefix_checkpoint
        CacheConfig: cache_dtype
    """,
    "host memory": """
        enable_sleep_mode kv_offloading_size max_num_inflight_kv_loads max_async_kv_loads_per_step
        cpu_offload_gb cpu_offload_params
        OffloadConfig: uva
    """,
    "scheduling": """
        max_num_batched_tokens max_num_scheduled_tokens max_num_seqs max_num_active_seqs
        max_num_queued_reqs max_num_queued_tokens enable_chunked_prefill watermark
        long_prefill_token_threshold long_prefill_token_threshold_adaptive pp_microbatch_min_tokens
        scheduler_reserve_full_isl prefill_schedule_interval cache_aware_admission_window
        cache_aware_admission_threshold scheduling_policy scheduler_cls async_scheduling
        async_scheduling_depth stream_interval performance_mode
        SchedulerConfig: policy
    """,
    "sampling and output": """
        max_logprobs logprobs_mode logits_processors masked_token_ids structured_outputs_config
        reasoning_parser reasoning_parser_plugin reasoning_config tokens_only io_processor_plugin
        renderer_num_workers
    """,
    "speculative decoding": """
        speculative_config spec_method spec_model spec_tokens
        SpeculativeConfig: num_speculative_tokens method subfolder draft_tensor_parallel_size
        SpeculativeConfig: prompt_lookup_max prompt_lookup_min draft_load_config
        SpeculativeConfig: draft_lm_head_quantization draft_sample_method
        SpeculativeConfig: use_local_argmax_reduction num_speculative_tokens_per_batch_size
    """,
    "several cards": """
        tensor_parallel_size pipeline_parallel_size enable_expert_parallel device_ids
        distributed_executor_backend master_addr master_port nnodes node_rank
        distributed_timeout_seconds cpu_distributed_timeout_seconds numa_bind numa_bind_nodes
        numa_bind_cpus data_parallel_size data_parallel_rank data_parallel_start_rank
        data_parallel_size_local data_parallel_address data_parallel_rpc_port data_parallel_backend
        data_parallel_coordinator_startup_timeout_seconds data_parallel_hybrid_lb
        data_parallel_external_lb data_parallel_multi_port_external_lb dp_sync_interval
        disable_nccl_for_dp_synchronization enable_shm_tensor_arena worker_cls worker_extension_cls
    """,
    "images": """
        language_model_only limit_mm_per_prompt allowed_local_media_path allowed_media_domains
        enable_mm_embeds interleave_mm_strings media_io_kwargs mm_processor_kwargs
        mm_processor_cache_gb mm_processor_cache_type mm_hasher_algorithm mm_shm_cache_buffer_name
        mm_shm_cache_max_object_size_mb mm_encoder_tp_mode skip_mm_profiling mm_tensor_ipc
        mm_processor_device mm_device_do_normalize disable_chunked_mm_input encoder_cache_size
        ec_manager_config ec_events_config
        MultiModalConfig: limit_per_prompt
    """,
    "LoRA": """
        enable_lora max_loras max_lora_rank max_cpu_loras lora_dtype lora_target_modules
        enable_lora_embedding_modules default_mm_loras max_expert_lora_rank
        enable_mixed_moe_lora_format
        LoRAConfig: target_modules enable_embedding_modules
    """,
    "fusion and graphs": """
        enforce_eager optimization_level compilation_config cudagraph_capture_sizes
        max_cudagraph_capture_size attention_config kernel_config
        CompilationConfig: mode cudagraph_mode dynamic_shapes_config
        CompilationConfig: prefill_cudagraph_capture_token_sizes
        CompilationConfig: max_prefill_cudagraph_capture_tokens
        CompilationConfig: decode_cudagraph_capture_request_sizes
        CompilationConfig: max_decode_cudagraph_capture_requests
    """,
    "logs, metrics and supervision": """
        disable_log_stats aggregate_engine_logging enable_log_requests logging_config log_level
        show_hidden_metrics_for_version otlp_traces_endpoint collect_detailed_traces
        per_request_spec_decode_metrics kv_cache_metrics kv_cache_metrics_sample enable_mfu_metrics
        custom_histogram_buckets enable_logging_iteration_details enable_mm_processor_stats
        profiler_config shutdown_timeout watchdog_config fail_on_environ_validation
    """,
}

# By the code that refuses them.
REFUSED = {
    "config/model_config.py": "quantization_config",
    "config/unsupported_options.py": "aux_output_config\nAttentionConfig: hisparse_config",
    "config/unsupported.py": """
        SpeculativeConfig: rejection_sample_method enable_adaptive_verification
        SpeculativeConfig: parallel_drafting prefill_context_kv_only
    """,
    "attention/selector.py": "AttentionConfig: backend_per_kind",
    "config/host_offload.py": "offload_group_size offload_backend",
}

# By the reason why they have no effect.
IGNORED = {
    "They tune a feature that is refused.": """
        dcp_comm_backend dcp_q_replicate dcp_kv_cache_interleave_size cp_kv_cache_interleave_size
        elastic_ep_max_dp_size eplb_config dbo_decode_token_threshold dbo_prefill_token_threshold
        dbo_schedule fault_tolerance_config offload_num_in_group offload_prefetch_step
        offload_params mm_encoder_fp8_scale_path
        mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin video_pruning_method
        mamba_config replayssm_buffer_len
        mamba_cache_philox_rounds max_lora_cls_labels
        OffloadConfig: prefetch
        SpeculativeConfig: draft_decode_context_parallel_size draft_enable_eplb speculator_options
        SpeculativeConfig: suffix_decoding_max_tree_depth suffix_decoding_max_cached_requests
        SpeculativeConfig: suffix_decoding_corpus_tokens suffix_decoding_max_spec_factor
        SpeculativeConfig: suffix_decoding_min_token_prob synthetic_acceptance_rates
        SpeculativeConfig: synthetic_acceptance_length dspark_draft_topk xpress_topc
        SpeculativeConfig: fly_window_size fly_entropy_threshold fly_entropy_top_k
    """,
    "Our sleep keeps every weight, frees every graph, and uses no NCCL.": """
        sleep_preserve_parameter_names sleep_mode_offload_cudagraph enable_nccl_comm_suspend
    """,
    "They are for architectures that are not served.": """
        engram_config swa_bounded_replay sparse_indexer_topk_backend
        kda_prefill_backend kda_decode_backend
        AttentionConfig: minimax_m3_msa_decode_backend minimax_m3_indexer_cp indexer_kv_dtype
        AttentionConfig: indexer_decode_cp indexer_sparse_logits indexer_logits_dtype
        AttentionConfig: sparse_mla_shard_q sparse_mla_shard_q_mode sparse_mla_shard_q_min_tokens
        AttentionConfig: sparse_mla_force_mqa sparse_mla_prefill_workspace_factor
        CompilationConfig: cudagraph_decoder_replay decoder_replay_cudagraph_capture_sizes
        CompilationConfig: decoder_replay_trim_threshold
        SpeculativeConfig: index_share_for_mtp_iteration
    """,
    "They choose, tune or watch vLLM's own kernels, which do not run.": """
        ir_op_priority enable_flashinfer_autotune disable_custom_all_reduce lora_split_k_reduction
        specialize_active_lora jit_monitor_mode jit_monitor_verbose
        AttentionConfig: backend flash_attn_version flash_attn_max_num_splits_for_cuda_graph
        AttentionConfig: tokenspeed_mla_min_split_kv tq_max_kv_splits_for_cuda_graph
        AttentionConfig: use_trtllm_attention disable_flashinfer_q_quantization mla_prefill_backend
        AttentionConfig: use_prefill_query_quantization trtllm_ragged_backend flex_attn_block_m
        AttentionConfig: flex_attn_block_n flex_attn_q_block_size flex_attn_kv_block_size
        CompilationConfig: custom_ops ir_enable_torch_wrap fast_moe_cold_start
        KernelConfig: enable_flashinfer_mm_encoder_autotune enable_rocm_segmented_attn_autotune
        KernelConfig: enable_rocm_aiter_gemm_warmup enable_cutedsl_warmup enable_jit_warmup
        KernelConfig: step5_attention_backend flashinfer_sparse_mla_kernel linear_backend_per_quant
        KernelConfig: rdna_hybrid_w4a16_prefill_dequant b12x_moe_uncompressed_scales
        LoRAConfig: split_k_reduction
    """,
    "They are for Inductor and vLLM's compile backend, which ours replaces.": """
        CompilationConfig: backend debug_dump_path cache_dir compile_cache_save_format splitting_ops
        CompilationConfig: compile_sizes compile_ranges_endpoints inductor_compile_config
        CompilationConfig: inductor_passes use_inductor_graph_partition pass_config
    """,
    "They are for vLLM's CUDA graphs, which ours replace.": """
        cudagraph_metrics
        CompilationConfig: use_breakable_cudagraph cudagraph_num_of_warmups cudagraph_copy_inputs
        CompilationConfig: cudagraph_specialize_lora max_decode_cudagraph_capture_tokens
        CompilationConfig: encoder_cudagraph_token_budgets encoder_cudagraph_max_token_budget
        CompilationConfig: encoder_cudagraph_max_vision_items_per_batch
        CompilationConfig: encoder_cudagraph_max_frames_per_batch
        CompilationConfig: compile_mm_encoder cudagraph_mm_encoder
    """,
    "vLLM ignores it too, with a warning.": "max_parallel_loading_workers",
    "vLLM fills them in from other options or from the model.": """
        AttentionConfig: use_non_causal
        CacheConfig: is_attention_free sliding_window mamba_page_size_padded skip_page_size_padded
        ModelConfig: spec_target_max_model_len multimodal_config
        MultiModalConfig: allow_missing_mm_embeddings
        ParallelConfig: data_parallel_rank_local data_parallel_master_ip data_parallel_master_port
        ParallelConfig: is_moe_model mori_ep_v2 ray_runtime_env placement_group rank
        ParallelConfig: assigned_physical_gpu_ids
        SchedulerConfig: runner_type is_multimodal_model
        SpeculativeConfig: target_model_config target_parallel_config draft_model_config
        SpeculativeConfig: draft_parallel_config
    """,
}
