"""The vLLM platform. It is the same on every device, and asks `vllm_arc.device` what differs."""

import os
from typing import TYPE_CHECKING, Any

import torch
from vllm import envs as vllm_envs
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

from vllm_arc import envs, patches
from vllm_arc.config import device_flag
from vllm_arc.device import current_device
from vllm_arc.parallel import affinity, ray_cluster

if TYPE_CHECKING:
    from argparse import ArgumentParser

    from vllm.config import VllmConfig

# vLLM would warn about VLLM_* variables that it does not know.
vllm_envs.environment_variables.update(envs.VARIABLES)

patches.install(patches.Stage.PLATFORM)
_device = current_device()


class ArcPlatform(Platform):
    """Serves on an Arc card or on the SYCL CPU device, whichever `vllm_arc.device` has found."""

    _enum = PlatformEnum.OOT
    device_name = device_type = _device.torch_type
    dispatch_key = _device.torch_type.upper()
    dist_backend = "gloo"  # ArcCommunicator opens oneCCL beside the gloo groups
    device_control_env_var = affinity.MASK
    ray_device_key = "GPU"
    # vLLM decorates a few helpers with torch.compile. Inductor would need a C compiler.
    simple_compile_backend = "eager"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def check_if_supports_dtype(cls, dtype: torch.dtype) -> None:
        if dtype not in (torch.bfloat16, torch.float16):
            raise ValueError(f"vllm-arc does not serve {dtype}. Use --dtype bfloat16 or float16.")

    @classmethod
    def pre_register_and_update(cls, parser: "ArgumentParser | None" = None) -> None:
        if parser is not None:
            device_flag.add_device_flag(parser)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm_arc.compilation import settings

        settings.apply(vllm_config)
        # Neither SYCL runtime survives a fork.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")

    @classmethod
    def get_compile_backend(cls) -> str:
        return "vllm_arc.compilation.dynamo_backend.backend"

    @classmethod
    def opaque_attention_op(cls) -> bool:
        """Hides attention calls from Dynamo, which would bake the traced batch into its graph."""
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        """Refuses what is not served, fits the defaults to the card, and names our classes."""
        from vllm_arc.config import host_offload, modalities, sizing, unsupported

        unsupported.refuse_unsupported(vllm_config)
        sizing.fit_defaults(vllm_config, current_device().total_memory())
        host_offload.choose_kv_offloading_spec(vllm_config)
        parallel = vllm_config.parallel_config
        if parallel.use_ray:
            ray_cluster.prepare(parallel)
        patches.install(patches.Stage.CONFIG)
        scheduling = vllm_config.scheduler_config
        if not scheduling.enable_chunked_prefill and (model := vllm_config.model_config):
            # vLLM turns chunking off for some models after it has checked the size of a step. A
            # prompt that fits no step would wait for ever.
            longest = max(scheduling.max_num_batched_tokens, model.max_model_len)
            scheduling.max_num_batched_tokens = longest
        if scheduling.scheduler_cls is None:
            name = "AsyncScheduler" if scheduling.async_scheduling else "Scheduler"
            scheduling.scheduler_cls = f"vllm_arc.scheduler.{name}"
        modalities.keep_spans_whole(vllm_config)
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "vllm_arc.worker.worker.ArcWorker"
        # Spawning breaks scripts that have no main guard, so LLM() keeps its engine in the caller's
        # process. The server always spawns.
        os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        from vllm_arc.config import encoder_decoder

        encoder_decoder.check_request(processed_inputs)

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        from vllm_arc.attention import selector

        return selector.backend_path(selected_backend, attn_selector_config)

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm_arc.parallel.communicator.ArcCommunicator"

    @classmethod
    def device_id_to_physical_device_id(cls, device_id: int) -> int:
        return int(affinity.card_number(device_id))

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm_arc.layers.lora.ArcPunicaWrapper"

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """Installs all of a worker's patches: vLLM calls this just before it makes a worker."""
        patches.install(patches.Stage.WORKER)

    @classmethod
    def import_kernels(cls) -> None:
        """Imports nothing, because vLLM's compiled extensions are not used."""

    @classmethod
    def set_device(cls, torch_device: torch.device) -> None:
        current_device().select(torch_device.index or 0)

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        current_device().seed(seed)

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return current_device().card.name

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> DeviceCapability | None:
        """There is none. But where Triton finds an NVIDIA GPU beside the CPU device, vLLM cannot
        import a gated delta model without one, so it gets the lowest."""
        is_beside_nvidia = not current_device().is_gpu and torch.cuda.is_available()
        return DeviceCapability(0, 0) if is_beside_nvidia else None

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return current_device().total_memory()

    @classmethod
    def get_current_memory_usage(cls, torch_device: torch.device | None = None) -> float:
        return current_device().allocated_memory()

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return current_device().card.cores

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return _device.is_gpu and super().is_pin_memory_available()

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def check_runner_kv_caches_multi_layer(cls) -> None:
        """Accepts several attention layers with one layer index, which the base class refuses."""
