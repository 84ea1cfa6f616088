"""The lines of vLLM and Transformers that make each patch take effect.

vllm_surface.txt shows that a patched name exists; these tests show that it is still looked up where
the patch expects. After a failure, search vllm_arc/patches/ for the name in the missing line.
"""

import importlib.util
import inspect
import re
from pathlib import Path

import vllm
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama

from vllm_arc.device.xpu import XpuDevice
from vllm_arc.layers import rotary
from vllm_arc.patches import failed_start, logs, refusals, stopping
from vllm_arc.patches.torch_api import torch_replacements

VLLM = Path(vllm.__file__).parent


def source(module):
    return (VLLM / module).read_text()


def test_the_runner_names_no_other_part_of_torch_cuda():
    files = ("model_runner", "structured_outputs", "async_utils", "buffer_utils", "input_batch")
    text = "".join(source(f"v1/worker/gpu/{name}.py") for name in files)
    replaced = {name for _, name, _ in torch_replacements(XpuDevice())}
    assert set(re.findall(r"torch\.cuda\.(\w+)", text)) <= replaced


def test_a_card_gets_every_replacement_that_vllms_own_xpu_runner_makes():
    theirs = set(re.findall(r"torch\.cuda\.(\w+) = ", source("v1/worker/xpu_model_runner.py")))
    ours = {name for _, name, _ in torch_replacements(XpuDevice())}
    assert "Event" in theirs and theirs <= ours


def test_patched_names_are_still_used():
    assert "if is_uva_available() else NonUvaBuffer" in source("v1/worker/gpu/buffer_utils.py")
    assert "return self._forward_method(*args, **kwargs)" in source("model_executor/custom_op.py")
    assert "current_platform.pre_register_and_update(parser)" in source("engine/arg_utils.py")
    assert "apply_rotary_pos_emb(" in inspect.getsource(modeling_llama.LlamaAttention.forward)


def test_only_the_neox_rotation_of_transformers_is_replaced():
    assert rotary._is_neox(modeling_llama.apply_rotary_pos_emb)
    assert not rotary._is_neox(modeling_cohere.apply_rotary_pos_emb)


def test_what_the_start_up_patches_replace():
    assert "= self.get_batch_defaults(world_size)" in " ".join(
        source("engine/arg_utils.py").split()
    )
    assert "= TurboQuantConfig.get_boundary_skip_layers(model_config)" in source(
        "engine/arg_utils.py"
    )
    assert "kv_caches = allocate_kv_cache(" in source("v1/worker/gpu/attn_utils.py")
    assert "cleanup_dist_env_and_memory()" in source("v1/engine/core.py")
    assert "server = NoSignalServer(" in source("entrypoints/launchers/launcher.py")
    assert "if self.do_not_compile or" in source("compilation/decorators.py")
    assert "request_errors = self.grammar_compile_error_reqs" in source(
        "v1/core/sched/scheduler.py"
    )


def test_what_the_patches_for_hybrids_drafts_and_images_replace():
    assert "mamba_hybrid import MambaHybridModelState" in " ".join(
        source("v1/worker/gpu/model_states/__init__.py").replace("(", "").split()
    )
    assert "ngram.speculator.NgramGPUSpeculator" in source(
        "v1/worker/gpu/spec_decode/ngram/config.py"
    )
    assert "self.draft_logits = DraftLogitsCache(" in source(
        "v1/worker/gpu/spec_decode/speculator.py"
    )
    assert "self._aux_hidden_states.clear()" in source("model_executor/models/transformers/base.py")
    assert "GDN prefill kernel" in source("model_executor/layers/mamba/gdn/qwen_gdn_linear_attn.py")
    vision = source("model_executor/models/qwen3_vl.py")
    assert (
        "def pos_embed_interpolate_native(" in vision
        and "triton_pos_embed_interpolate if HAS_TRITON" in vision
    )
    assert "self._clear_deepstack_input_embeds(inputs_embeds.size(0))" in vision


def test_what_the_patches_for_mamba_and_ungated_experts_replace():
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

    assert "  initialize_mamba_ssu_backend(" in source("v1/worker/gpu/model_runner.py")
    # The error that is dropped must be the method's only one of that type, and its last statement.
    method = inspect.getsource(FusedMoEConfig).partition("def __post_init__")[2].partition("@")[0]
    _, last = method.split("raise NotImplementedError(")
    assert re.fullmatch(r'\s*"is_act_and_mul=False [^"]*"\s*\)\s*', last)
    assert "layer.get_cache_checkpoint_alignment()" in source(
        "model_executor/layers/mamba/abstract.py"
    )


def test_what_the_patches_for_towers_and_modalities_rely_on():
    marks = source("model_executor/models/interfaces.py")
    assert "self._tower_model_names += " in marks and "self._language_model_names = " in marks
    assert "self._initialize_kv_caches(vllm_config)" in source("v1/engine/core.py")
    assert "self.validate_num_items(modality" in source("multimodal/processing/context.py")
    assert 'getattr(hf_text_config, "mm_prefix_clamp_sliding_window"' in source(
        "v1/worker/gpu/model_states/default.py"
    )
    # A whole graph has no launch for image spans, so it must not take a prefill of several tokens.
    assert "one_token_ext = (num_new_tokens == 1)" in source("v1/worker/gpu/model_runner.py")
    assert "torch.accelerator.get_memory_info()" in source("model_executor/models/gemma4_mm.py")


def test_what_the_patches_for_verification_and_the_drafts_head_replace():
    runner = " ".join(source("v1/worker/gpu/model_runner.py").split())
    assert "self.rejection_sampler = RejectionSampler(" in runner
    assert "head = quantized_lm_head_copy(target_lm_head, quantization)" in source(
        "v1/worker/gpu/spec_decode/eagle/utils.py"
    )
    # DraftGraphs takes a real step's arguments by position, and a dummy step's by name.
    assert "self.speculator.propose( input_batch, attn_metadata," in runner
    assert "self.speculator.propose( input_batch=input_batch," in runner


def test_what_the_sampler_replaces():
    assert "self.sampler = Sampler(**sampler_kwargs)" in source("v1/worker/gpu/model_runner.py")
    assert "[ logit_bias_state, self.penalties_state, bad_words_state, *custom" in " ".join(
        source("v1/worker/gpu/sample/sampler.py").split()
    )


def test_what_the_patches_for_loading_and_requests_replace():
    assert "self._validate_params(params, supported_tasks)" in source(
        "v1/engine/input_processor.py"
    )
    assert "self._register_lora(" in source("v1/engine/llm_engine.py")
    assert "def release_kv_cache_memory(" in source("v1/engine/core.py")
    guard = source("entrypoints/serve/middleware/authenticate.py")
    assert "def verify_token(self, headers" in guard and "get_route_path(scope)" in guard
    assert "self.track_weights_loading(" in source("model_executor/model_loader/default_loader.py")
    assert "inspecting model architecture" in source("model_executor/models/registry.py")
    assert "LRUCacheWorkerLoRAManager(" in source("v1/worker/lora_model_runner_mixin.py")


def test_what_the_patches_for_speech_and_pooling_replace():
    assert "sampling_params.update_from_generation_config(" in source(
        "v1/engine/input_processor.py"
    )
    audio = source("multimodal/media/audio.py")
    assert "return load_audio_pyav(" in audio and "if needs_resampling" in audio
    assert "attn_metadata.slot_mapping = slot_mapping" in source(
        "model_executor/layers/attention/cross_attention.py"
    )
    assert "skip_compiled=skip_compiled" in source("v1/worker/gpu/model_runner.py")
    assert "self.activation(logits)" in source("model_executor/layers/pooler/seqwise/heads.py")


def test_what_the_patches_for_lora_on_experts_replace():
    assert "for lora_cls in _all_lora_classes:" in source("lora/utils.py")
    manager = source("lora/model_manager.py")
    assert "= get_supported_lora_modules(self.model)" in manager
    assert "if module_name not in self.packed_modules:" in manager
    assert "expected_lora_lst.extend(packed_modules_mapping[module])" in source(
        "lora/worker_manager.py"
    )


def test_what_the_patches_for_several_cards_replace():
    for module in ("v1/executor/multiproc_executor.py", "v1/engine/utils.py"):
        assert "with numa_utils.configure_subprocess(" in source(module)
    assert "WorkerProc.wait_for_ready(unready_workers)" in source(
        "v1/executor/multiproc_executor.py"
    )
    assert "self.failed_proc_name = proc.name" in source("v1/engine/utils.py")
    assert "self.pp_handler = PPHandler(" in source("v1/worker/gpu/model_runner.py")
    assert "self._pp_transport.send(output.tensors" in source("v1/worker/gpu_worker.py")
    assert "executor.start_worker_monitor(inline=True)" in source("entrypoints/cli/serve.py")
    assert "def use_sequence_parallel_moe(" in source("config/parallel.py")


def test_what_the_patches_for_starting_and_stopping_replace():
    processes = source("v1/engine/utils.py")
    assert "target=EngineCoreProc.run_engine_core" in processes
    assert 'envs.is_set("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS")' in processes
    spawners = processes + source("v1/utils.py") + source("v1/executor/multiproc_executor.py")
    assert all(f'name=f"{name}' in spawners for name in stopping.CHILD_PROCESSES)
    for name in failed_start.CHILD_LOGGERS:
        assert re.search(r'logger\.exception\("\w+ failed to start', source_of_module(name))
    for name in failed_start.STARTING_A_CHILD:
        assert "." in name or f'"{name}"' in source("v1/executor/abstract.py")
    for name in refusals.CHECKING_MODULES:
        assert importlib.util.find_spec(name)
    assert "tqdm_class=DisabledTqdm" in source("model_executor/model_loader/weight_utils.py")
    assert "= _run_in_subprocess(" in source("model_executor/models/registry.py")
    assert "= _more_kv_cache_memory_hint(" in source("v1/core/kv_cache_planning.py")
    assert "    set_ulimit()" in source("entrypoints/launchers/launcher.py")


def source_of_module(name):
    return Path(importlib.util.find_spec(name).origin).read_text()


def test_the_corrected_lines_are_still_logged_there():
    for name, pattern, _ in logs.CORRECTIONS:
        words = re.match(r"\(?((%s)?[\w -]+)", pattern.replace(r"\w+", "%s"))[1].strip()
        assert f'"{words}' in source_of_module(name), (name, words)


def test_what_the_patches_for_sleep_offloading_and_metrics_replace():
    core, executor = source("v1/engine/core.py"), source("v1/executor/abstract.py")
    assert "self._process_input_queue()" in core and "self._notify_idle_state_callbacks()" in core
    assert "client_idx, call_id, method_name, args = request" in core
    assert 'self.collective_rpc("sleep",' in executor
    assert 'self.collective_rpc("wake_up",' in executor
    assert "set_offloader(create_offloader(" in source("v1/worker/gpu/model_runner.py")
    assert "model = self.create_model(" in source("model_executor/model_loader/base_loader.py")
    routes = source("entrypoints/serve/instrumentator/__init__.py")
    assert "    from .metrics import attach_router" in routes  # at the call, and so after our patch


def test_no_new_part_of_the_runner_keeps_addresses():
    """Sleep moves every tensor, so ArcModelRunner.resume() must renew each table of addresses."""
    files = (VLLM / "v1/worker/gpu").rglob("*.py")
    assert {file.name for file in files if ".data_ptr()" in file.read_text()} == {
        "block_table.py",
        "model_runner.py",  # which only compares them
        *("pcp_manager.py", "prompt_embeds.py"),  # which are refused
    }
