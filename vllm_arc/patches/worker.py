"""Patches a worker's process before vLLM makes its model runner."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from vllm_arc.device.base import Device
from vllm_arc.patches.torch_api import torch_replacements


def set_experts_method(choose: Callable[..., Any]) -> None:
    """Makes `choose` pick the quantization method of every MoE (mixture of experts) layer.

    vLLM has no hook for the method of unquantized experts, and registering our own layer class
    would miss the models that subclass vLLM's.
    """
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    RoutedExperts._get_quant_method = choose


def allow_ungated_experts() -> None:
    """Drops the last check of vLLM's MoE config, which admits them only on its own platforms."""
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

    finish = FusedMoEConfig.__post_init__

    def finish_any(config: Any) -> None:
        with contextlib.suppress(NotImplementedError):
            finish(config)

    FusedMoEConfig.__post_init__ = finish_any


@functools.cache
def load_router_bias_among_experts() -> None:
    """Loads a router's correction bias that the checkpoint keeps with the experts, as in Laguna.

    vLLM hands every tensor under that prefix to the experts' loader, which passes over this one.
    """
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    original = RoutedExperts.load_weights

    def load_weights(layer: Any, weights: Iterable[tuple[str, Any]]) -> Iterator[str]:
        taken = []

        def others() -> Iterator[tuple[str, Any]]:
            for name, tensor in weights:
                if name == "e_score_correction_bias" and layer.e_score_correction_bias is not None:
                    layer.e_score_correction_bias.data.copy_(tensor)
                    taken.append(name)
                else:
                    yield name, tensor

        yield from original(layer, others())
        yield from taken

    RoutedExperts.load_weights = load_weights


def set_default_loader(loader: type) -> None:
    """Puts `loader` in place of vLLM's default one, for every load format that uses that.

    vLLM's register_model_loader() would log a warning for each of those formats.
    """
    from vllm.model_executor import model_loader

    loaders = model_loader._LOAD_FORMAT_TO_MODEL_LOADER
    for name, original in loaders.items():
        if original is model_loader.DefaultModelLoader:
            loaders[name] = loader


@functools.cache
def _pool_in_float32() -> None:
    """Widens the input of a pooler's sigmoid, softmax or normalization.

    vLLM does so only on a platform that serves whole models in float32. In bfloat16, the sigmoid
    of every logit above 6.3 is 1, so a reranker's best documents would all tie.
    """
    from vllm.model_executor.layers.pooler.activations import PoolerActivation

    original = PoolerActivation.forward
    PoolerActivation.forward = lambda layer, x: original(
        layer, [one.float() for one in x] if isinstance(x, list) else x.float()
    )


@functools.cache
def _wrap_experts_for_lora() -> None:
    """Puts our LoRA layer for experts ahead of vLLM's, and lets the shared experts' gate have one.

    In the Transformers backend that gate has a second name, and vLLM looks only at the first.
    """
    from vllm.lora import model_manager, utils

    from vllm_arc.loading.expert_lora import ExpertsWithLoRA

    utils._all_lora_classes = ExpertsWithLoRA, *utils._all_lora_classes
    original = model_manager.get_supported_lora_modules
    model_manager.get_supported_lora_modules = lambda model: [
        *original(model),
        "shared_expert_gate",
    ]


@functools.cache
def prepare_worker(device: Device) -> None:
    """Replaces all that vLLM's model runner would take from CUDA or Triton, once per device."""
    from vllm.model_executor.layers.mamba import abstract as mamba
    from vllm.triton_utils import triton
    from vllm.triton_utils.dispatcher import register_kernels
    from vllm.utils.math_utils import next_power_of_2
    from vllm.v1.worker.gpu import buffer_utils, model_runner
    from vllm.v1.worker.gpu.model_states import mamba_hybrid
    from vllm.v1.worker.gpu.spec_decode import speculator
    from vllm.v1.worker.gpu.spec_decode.dflash2 import speculator as dflash2
    from vllm.v1.worker.gpu.spec_decode.eagle import utils as eagle
    from vllm.v1.worker.gpu.spec_decode.ngram import speculator as ngram

    from vllm_arc.attention import mla, recurrent_backend
    from vllm_arc.config import recurrent
    from vllm_arc.loading.loader import ArcModelLoader
    from vllm_arc.parallel import pipeline
    from vllm_arc.quantization import moe_method
    from vllm_arc.worker import (
        ngram_speculator,
        sampled_drafts,
        sampler,
        triton_overrides,
        verifier,
    )
    from vllm_arc.worker.mirrored_buffer import MirroredBuffer

    for owner, name, replacement in torch_replacements(device):
        setattr(owner, name, replacement)
    # vLLM computes block sizes with this, but its placeholder for an absent Triton lacks it.
    if not hasattr(triton, "next_power_of_2"):
        triton.next_power_of_2 = next_power_of_2
    # vLLM takes pinned memory to mean that it can map host buffers into the device, which needs
    # its compiled extension. With this, it keeps the pinned buffers and copies from them.
    buffer_utils.is_uva_available = lambda: False
    buffer_utils.NonUvaBuffer = MirroredBuffer
    # vLLM looks into every object of every module, and one of torch's warns at any look.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`torch.distributed.reduce_op` is deprecated")
        register_kernels(triton_overrides.by_name())
    # These classes are looked up by name when an engine starts, and no platform hook chooses them.
    mamba_hybrid.MambaHybridModelState = recurrent_backend.HybridModelState
    ngram.NgramGPUSpeculator = ngram_speculator.NgramSpeculator
    speculator.DraftLogitsCache = sampled_drafts.NoDraftLogits
    dflash2.CandidateSampler._cache_draft_logits = lambda *_: None
    model_runner.create_offloader = lambda config: None  # quantization/host_weights.py offloads
    model_runner.PPHandler = pipeline.SampledTokens
    model_runner.Sampler = sampler.ArcSampler
    model_runner.RejectionSampler = verifier.ArcVerifier
    # vLLM's copy needs CUDA kernels and a 16-bit head. Ours is made once the drafter has loaded.
    eagle.quantized_lm_head_copy = lambda lm_head, quantization: lm_head
    mamba.get_mamba_num_speculative_blocks = recurrent.speculative_pages
    # It would load Triton's or FlashInfer's Mamba-2 step, and log that the model runs on that.
    model_runner.initialize_mamba_ssu_backend = lambda *_, **__: None
    set_experts_method(moe_method.method_for)
    allow_ungated_experts()
    load_router_bias_among_experts()
    set_default_loader(ArcModelLoader)
    _pool_in_float32()
    _wrap_experts_for_lora()
    mla.register()
