"""Settings that are not served are refused by name, before any weight is read."""

from pathlib import Path

import pytest
import torch
import transformers
from vllm import EngineArgs
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig

from vllm_arc.attention.selector import backend_path
from vllm_arc.compilation import settings
from vllm_arc.config import recurrent
from vllm_arc.config.unsupported_options import UNSERVED_OPTIONS, refuse_options
from vllm_arc.device import current_device
from vllm_arc.device.base import Device
from vllm_arc.worker.graphs import step_graphs


@pytest.fixture
def configure(tmp_path):
    def create(architecture="Qwen3", **options):
        config = getattr(transformers, f"{architecture}Config")(num_hidden_layers=4)
        config.architectures = [f"{architecture}ForCausalLM"]
        config.save_pretrained(tmp_path)
        return EngineArgs(str(tmp_path), skip_tokenizer_init=True, **options).create_engine_config()

    return create


BOUNDARY, TURBOQUANT = "turboquant_boundary_layers", {"kv_cache_dtype": "turboquant_4bit_nc"}
NGRAM = {"method": "ngram", "num_speculative_tokens": 2}
# For a hidden size of 4,096 and at most 128 requests.
GPU_DECODE = [1, 2, 4, *range(8, 129, 8)]
GPU_MIXED = [16, 32, 48, 64, 96, 128, 160, 192, 224, 256]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (True, GPU_DECODE, GPU_MIXED)),
        ({"enforce_eager": True}, (False, [], [])),
        ({"optimization_level": 0}, (False, [], [])),
        ({"max_num_seqs": 6, "max_num_batched_tokens": 40}, (True, [1, 2, 4, 6], [16, 32, 40])),
        ({"compilation_config": {"mode": 3, "backend": "inductor"}}, (True, GPU_DECODE, GPU_MIXED)),
        ({"compilation_config": {"mode": 0}}, (False, GPU_DECODE, GPU_MIXED)),
        ({"compilation_config": {"cudagraph_mode": "NONE"}}, (True, [], [])),
        ({"compilation_config": {"cudagraph_mode": "PIECEWISE"}}, (True, [], GPU_MIXED)),
        ({"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}, (True, GPU_DECODE, [])),
        ({"compilation_config": {"cudagraph_capture_sizes": [3, 9]}}, (True, [3, 9], [3, 9])),
        ({"compilation_config": {"max_cudagraph_capture_size": 3}}, (True, [1, 2, 3], [3])),
    ],
)
def test_fusion_and_graph_settings(configure, options, expected, monkeypatch):
    monkeypatch.setattr(settings, "_CPU_BUCKETS", settings._GPU_BUCKETS)
    monkeypatch.setattr(type(current_device()), "matmul_rate", Device.matmul_rate)
    config = configure(**{"max_num_seqs": 128, **options})
    for _ in range(2):
        chosen = config.compilation_config
        assert chosen.backend.startswith("vllm_arc.")
        assert (bool(chosen.mode), *step_graphs.buckets(config).values()) == expected
        settings.apply(config)


@pytest.mark.parametrize(
    ("options", "largest"),
    [
        ({"hf_overrides": {"hidden_size": 2048}}, [256, 1024]),
        ({"hf_overrides": {"hidden_size": 8192}}, [64, 128]),
        ({"speculative_config": NGRAM}, [3 * 80, 256]),
    ],
)
def test_graphs_end_where_the_card_binds(configure, options, largest, monkeypatch):
    monkeypatch.setattr(settings, "_CPU_BUCKETS", settings._GPU_BUCKETS)
    monkeypatch.setattr(type(current_device()), "matmul_rate", Device.matmul_rate)
    config = configure(max_num_seqs=256, max_num_batched_tokens=2048, **options)
    assert [sizes[-1] for sizes in step_graphs.buckets(config).values()] == largest


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"dtype": "float32"}, "float32"),
        ({"kv_cache_dtype": "int4_per_token_head"}, "--kv-cache-dtype int4_per_token_head"),
        ({"architecture": "DeepseekV2", "kv_cache_dtype": "fp8"}, "fp8 with latent attention"),
        ({"architecture": "Phi3", "kv_cache_dtype": "turboquant_4bit_nc"}, "heads of 96"),
        ({"additional_config": {BOUNDARY: 0}}, f"{BOUNDARY} with --kv-cache-dtype auto"),
        (
            {"architecture": "Qwen3Next", **TURBOQUANT, "additional_config": {BOUNDARY: 1}},
            f"{BOUNDARY} on a hybrid",
        ),
        ({"quantization": "torchao"}, "torchao quantization.*sym_int4"),
        ({"quantization": "bitsandbytes"}, "bitsandbytes quantization.*sym_int4"),
        ({"additional_config": {"quantize_lm_head": True}}, "quantize_lm_head"),
        (
            {"architecture": "Qwen3Moe", "enable_lora": True, "data_parallel_size": 2},
            "LoRA adapters on a mixture of experts with data parallelism",
        ),
        ({"pipeline_parallel_size": 2, "speculative_config": NGRAM}, "with pipeline parallelism"),
        ({"decode_context_parallel_size": 2}, "--decode-context-parallel-size"),
        (
            {"architecture": "Flint", "model_impl": "vllm"},
            "FlintForCausalLM, because .* needs FlashInfer",
        ),
        ({"architecture": "Beam"}, "BeamForCausalLM, because .* needs Triton's norms"),
        ({"offload_group_size": 2}, "offloading by prefetching. Use --cpu-offload-gb"),
        ({"cpu_offload_params": {"embed_tokens"}}, "--cpu-offload-params without a size"),
        ({"kv_offloading_size": -1}, "--kv-offloading-size -1"),
        ({"kv_offloading_size": 1, "enable_prefix_caching": False}, "without prefix caching"),
        (
            {
                "architecture": "Qwen3Moe",
                "data_parallel_size": 2,
                "additional_config": {"sleep_after_minutes": 5},
            },
            "sleep_after_minutes for a mixture",
        ),
        ({"use_fp64_gumbel": True}, "--use-fp64-gumbel"),
        ({"additional_config": {"offload_expert_layers": "all"}}, "without experts"),
        (
            {"speculative_config": {**NGRAM, "rejection_sample_method": "block"}},
            "rejection_sample_method",
        ),
        ({"architecture": "Mamba"}, "MambaForCausalLM"),
        (
            {
                "architecture": "Lfm2",
                "hf_overrides": {"layer_types": ["conv", "full_attention"] * 16},
                "speculative_config": NGRAM,
            },
            "speculative decoding on a model with short convolutions",
        ),
        ({"architecture": "HrmText", "speculative_config": NGRAM}, "on a prefix language model"),
        ({"architecture": "DeepseekV32"}, "DeepseekV32ForCausalLM, which has sparse latent"),
        ({"architecture": "OlmoHybrid"}, "the recurrent layer OlmoHybrid"),
        (
            {"architecture": "NemotronH", "tensor_parallel_size": 16},
            "128 Mamba-2 heads in 8 groups",
        ),
        (
            {"architecture": "NemotronH", "hf_overrides": {"ssm_state_size": 512}},
            "Mamba-2 heads of 64 with states of 512",
        ),
        (
            {
                "architecture": "FalconH1",
                "speculative_config": {**NGRAM, "num_speculative_tokens": 8},
            },
            "more than 7 drafts",
        ),
        ({"architecture": "Qwen3Next", "mamba_cache_dtype": "float32"}, "--mamba-cache-dtype"),
        (
            {
                "architecture": "Qwen3Next",
                "speculative_config": {**NGRAM, "num_speculative_tokens": 16},
            },
            "more than 15 drafts",
        ),
    ],
)
def test_refusals(configure, options, named):
    with pytest.raises(ValueError, match=f"vllm-arc does not serve .*{named}"):
        configure(**options)


@pytest.mark.parametrize("architecture", ["NemotronH", "Qwen3Next"])
def test_a_recipes_options_for_recurrent_layers(configure, architecture):
    kernels = {"mamba_backend": "flashinfer", "mamba_ssu_algorithm": "horizontal"}
    config = configure(architecture, dtype="bfloat16", mamba_ssm_cache_dtype="float16", **kernels)
    assert recurrent.states(config).dtype == torch.float16
    assert config.mamba_config.backend.name == "TRITON"  # the default, which nothing reads


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"sleep_after_minutes": x}, "must be a number") for x in (-1, "5m", True, float("nan"))),
        ({"sleep_after_minutes": 5, "sleep_level": 0}, "must be 1, for weights in RAM"),
        ({"sleep_level": 2}, "needs sleep_after_minutes"),
    ],
)
def test_a_wrong_idle_sleep_is_named(configure, settings, message):
    with pytest.raises(ValueError, match=message):
        configure(additional_config=settings)


def drafter(directory, kind, method="draft_model", **settings):
    config = getattr(transformers, f"{kind}Config")(num_hidden_layers=4, vocab_size=151936)
    config.architectures = [f"{kind}ForCausalLM"]
    config.save_pretrained(directory := directory / "drafter")
    return {"method": method, "model": str(directory), "num_speculative_tokens": 2, **settings}


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        ("Qwen3Next", {}, "hybrid model as the draft model"),
        ("Llama", {"method": "eagle"}, "by eagle .*eagle3"),
        ("Qwen3", {"quantization": "torchao"}, "a drafter with torchao quantization"),
        ("Qwen3", {"kv_cache_dtype": "fp8_inc"}, "a drafter's KV cache in fp8_inc"),
    ],
)
def test_refused_drafters(configure, tmp_path, kind, settings, named):
    with pytest.raises(ValueError, match=f"vllm-arc does not serve .*{named}"):
        configure(speculative_config=drafter(tmp_path, kind, **settings))


def test_a_windowed_drafter_is_matched_by_whole_pages(configure, tmp_path):
    with pytest.raises(ValueError, match="prefix-match-unit with a drafter that has sliding"):
        configure("Qwen3Next", speculative_config=drafter(tmp_path, "Gemma2"), prefix_match_unit=16)


def test_a_drafter_counts_towards_the_memory_and_uses_our_kernels(configure, tmp_path):
    from vllm_arc.config.memory_footprint import footprint

    config = configure(
        speculative_config=drafter(tmp_path, "Qwen3", attention_backend="FLASH_ATTN")
    )
    assert config.speculative_config.attention_backend is None
    alone, both = footprint(configure()), footprint(config)  # the drafter is a copy of the model
    assert both.kv_bytes(100) == 2 * alone.kv_bytes(100)
    assert both.weight_bytes == alone.weight_bytes + 2 * alone.linear


@pytest.mark.parametrize(
    "options",
    [
        {"attention_backend": "flash_attn", "linear_backend": "xpu", "moe_backend": "triton"},
        {"attention_config": {"backend": "FLASH_ATTN"}, "kernel_config": {"moe_backend": "triton"}},
        {"attention_backend": "TRITON_ATTN", "mm_encoder_attn_backend": "TORCH_SDPA"},
    ],
)
def test_a_choice_of_kernels_is_accepted_with_one_line(configure, options, monkeypatch):
    said = []
    monkeypatch.setattr(
        "vllm_arc.config.kernel_options.logger.info", lambda *a: said.append(a[0] % a[1:])
    )
    config = configure(**options)
    assert config.attention_config.backend is None
    assert config.kernel_config.moe_backend == config.kernel_config.linear_backend == "auto"
    (line,) = said
    assert "its own kernels" in line and line.count(" --") == len(options)


@pytest.mark.parametrize(
    ("stored", "flags", "method"),
    [
        ("auto-round", ["auto-round", "auto_round", "gptq", "awq", "inc", "moe_wna16"], "inc"),
        ("gptq", ["moe_wna16", "gptq_marlin"], "auto_gptq"),
        ("awq", ["moe_wna16"], "auto_awq"),
    ],
)
def test_a_checkpoint_keeps_its_method_under_another_name(configure, stored, flags, method):
    settings = {"quantization_config": {"quant_method": stored, "bits": 4, "group_size": 128}}
    for flag in flags:
        assert configure(quantization=flag, hf_overrides=settings).quant_config.get_name() == method


@pytest.mark.parametrize("flag", ["auto-round", "moe_wna16"])
def test_such_a_name_on_a_16_bit_checkpoint(configure, flag):
    with pytest.raises(ValueError, match=f"{flag} is for a checkpoint that its tool has quantized"):
        configure(quantization=flag)


@pytest.mark.parametrize(
    ("family", "architecture", "message"),
    [
        ("XLMRoberta", "XLMRobertaForMaskedLM", "--hf-overrides .*XLMRobertaModel"),
        ("Inkling2", "Inkling2ForConditionalGeneration", "cannot be imported here .AttributeError"),
    ],
)
def test_an_architecture_is_refused_by_name(family, architecture, message, tmp_path):
    getattr(transformers, f"{family}Config")(architectures=[architecture]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"does not serve {architecture}.*{message}") as refusal:
        EngineArgs(str(tmp_path), skip_tokenizer_init=True).create_engine_config()
    assert "driver" not in str(refusal.value)


def test_turboquants_boundary_layers(configure):
    def skipped(count, *named):
        config = configure(
            **TURBOQUANT,
            additional_config={BOUNDARY: count},
            kv_cache_dtype_skip_layers=list(named),
        )
        return set(map(int, config.cache_config.kv_cache_dtype_skip_layers))

    assert skipped(0) == set()
    assert skipped(0, "0") == {0}
    assert skipped(1, "1") == {0, 1, 3}
    assert skipped(None) == {0, 1, 2, 3}
    for bad in (-1, "0", True, 1.5):
        with pytest.raises(ValueError, match=f"{BOUNDARY} must be"):
            skipped(bad)


@pytest.mark.parametrize("name", UNSERVED_OPTIONS)
def test_an_unserved_option_is_vllms_and_is_documented(name, tmp_path):
    arguments, flag = EngineArgs(str(tmp_path)), f"--{name.replace('_', '-')}"
    assert hasattr(arguments, name)
    setattr(arguments, name, 3)
    with pytest.raises(ValueError, match=f"does not serve {flag}\\."):
        refuse_options(arguments)
    assert f"`{flag}`" in (Path(__file__).parents[2] / "docs/manual/options.md").read_text()


@pytest.mark.parametrize(
    ("option", "field", "value"),
    [
        ("aux_output_config", "enable_return_routed_experts", True),
        ("attention_config", "hisparse_config", {}),
    ],
)
def test_an_unserved_field_of_a_config_is_refused(configure, option, field, value):
    with pytest.raises(ValueError, match=f"does not serve {field} in --{option.replace('_', '-')}"):
        configure(**{option: {field: value}})


@pytest.mark.parametrize("length", [None, -1, 512])
def test_the_context_ends_where_yarn_does(configure, length):
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}
    overrides = {"rope_parameters": yarn | {"rope_theta": 1e4}, "max_position_embeddings": 1024}
    assert configure(hf_overrides=overrides, max_model_len=length).model_config.max_model_len == 512
    with pytest.raises(ValueError, match="YaRN covers 512 tokens"):
        configure(hf_overrides=overrides, max_model_len=513)


def test_gpt_oss_has_the_capture_sizes_of_any_other_model(configure):
    def sizes(*args, **options):
        return configure(*args, **options).compilation_config.prefill_cudagraph_capture_token_sizes

    assert sizes("GptOss") == sizes()
    chosen = {"prefill_cudagraph_capture_token_sizes": [24]}
    assert sizes("GptOss", compilation_config=chosen) == [24]


def test_encoders_stay_eager_whatever_the_compilation_config_asks(configure):
    asked = {"compile_mm_encoder": True, "cudagraph_mm_encoder": True}
    resolved = configure(compilation_config=asked).compilation_config
    assert not resolved.compile_mm_encoder and not resolved.cudagraph_mm_encoder


@pytest.mark.parametrize(
    ("backend", "changes", "message"),
    [
        (None, {"head_size": 20}, "head size 20"),
        (None, {"block_size": 8}, "block size 8"),
        (AttentionBackendEnum.FLASHINFER, {}, "FLASHINFER"),
        (AttentionBackendEnum.TRITON_ATTN, {}, "needs a GPU"),
    ],
)
def test_attention_refusals(backend, changes, message):
    layer = AttentionSelectorConfig(64, torch.float16, "auto", 16)._replace(**changes)
    with pytest.raises(ValueError, match=message):
        backend_path(backend, layer)
