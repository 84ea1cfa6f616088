"""Every patch of vLLM, Transformers or torch but those of parallel/, each with its reason.
tests/plugin/test_compat.py checks that the patched names are still what is assumed here."""

import argparse
import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from vllm_arc.config import device_flag
from vllm_arc.device.base import Device


def _not_about_absent_torchcodec(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    return not (isinstance(error, ModuleNotFoundError) and error.name == "torchcodec")


def silence_absent_torchcodec() -> None:
    """vLLM does not need torchcodec, but greets its absence with a traceback at every start."""
    logging.getLogger("vllm.utils.import_utils").addFilter(_not_about_absent_torchcodec)


def add_device_flag_to(platform: Any) -> None:
    """Without an Intel GPU another platform owns the parser hook, and argparse would call
    `--device xpu` an ambiguous prefix instead of saying what is wrong."""
    if platform.is_unspecified() and Path(sys.argv[0]).name == "vllm":
        # With no platform at all, vLLM fails while it builds its parser, so look first.
        early = argparse.ArgumentParser(
            "vllm", argparse.SUPPRESS, add_help=False, allow_abbrev=False
        )
        device_flag.add_device_flag(early)
        early.parse_known_args()
    original = platform.pre_register_and_update

    def with_device_flag(parser: Any = None) -> None:
        original(parser)
        if parser is not None:
            device_flag.add_device_flag(parser)

    platform.pre_register_and_update = with_device_flag


def around_model_config(wrapper: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """vLLM rejects GGUF and bitsandbytes while it builds the model's config, before any platform
    hook, and does not name a way out. `wrapper` gets the engine's arguments and that step."""
    from vllm import EngineArgs

    original = EngineArgs.create_model_config
    EngineArgs.create_model_config = lambda self: wrapper(self, lambda: original(self))


def default_to_absolute_positions() -> None:
    """vLLM reads this setting of XLM-RoBERTa, which Transformers 5 no longer saves."""
    from transformers import XLMRobertaConfig

    XLMRobertaConfig.position_embedding_type = "absolute"


def set_turboquant_boundary(choose: Callable[[Any], int | None]) -> None:
    """vLLM adds a model's outer layers to the user's --kv-cache-dtype-skip-layers before any
    platform hook, and has no setting for how many. `choose` gets the engine's arguments."""
    from vllm import EngineArgs
    from vllm.model_executor.layers.quantization.turboquant.config import TurboQuantConfig

    create, layers = EngineArgs.create_engine_config, TurboQuantConfig.get_boundary_skip_layers

    @functools.wraps(create)
    def create_engine_config(arguments: Any, *args: Any, **kwargs: Any) -> Any:
        count = choose(arguments)
        chosen = layers if count is None else functools.partial(layers, n=count)
        TurboQuantConfig.get_boundary_skip_layers = staticmethod(chosen)
        try:
            return create(arguments, *args, **kwargs)
        finally:
            TurboQuantConfig.get_boundary_skip_layers = staticmethod(layers)

    EngineArgs.create_engine_config = create_engine_config


def set_batch_defaults(choose: Callable[[], tuple[int, int]]) -> None:
    """vLLM's default tokens and requests of a step are for cards of 40 GB and more. It fills them
    in before any platform hook, which then cannot tell them from the user's."""
    from vllm import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    def defaults(world_size: int) -> tuple[dict[Any, int], ...]:
        return tuple(dict.fromkeys((*UsageContext, None), size) for size in choose())

    EngineArgs.get_batch_defaults = staticmethod(defaults)


def set_experts_method(choose: Callable[..., Any]) -> None:
    """Unquantized experts have no hook for another method, and some models subclass the layer."""
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    RoutedExperts._get_quant_method = choose


def _silence(module: str, words: str) -> None:
    logging.getLogger(module).addFilter(lambda record: words not in record.getMessage())


def silence_our_scheduler() -> None:
    """vLLM warns the user about any scheduler class but its own."""
    _silence("vllm.config.scheduler", "vllm_arc.scheduler")


def silence_replaced_kernels() -> None:
    """vLLM says that Triton serves gated delta layers, before ours take its place."""
    _silence("vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn", "GDN prefill kernel")


def exit_with_an_error_when_the_engine_dies() -> None:
    """vLLM's server stops with status 0 then, which a supervisor takes for a wanted stop."""
    launcher = sys.modules.get("vllm.entrypoints.launchers.launcher")
    if launcher is None or hasattr(launcher.NoSignalServer.serve, "of_vllm_arc"):
        return
    original = launcher.NoSignalServer.serve

    async def serve(server: Any, *args: Any, **kwargs: Any) -> None:
        engine, wanted = server.config.app.state.engine_client, []
        if engine is not None:
            shutdown = engine.shutdown

            def shut_down_on_request(*args: Any, **kwargs: Any) -> None:
                wanted.append(True)
                shutdown(*args, **kwargs)

            engine.shutdown = shut_down_on_request
        await original(server, *args, **kwargs)
        if engine is not None and engine.errored and not wanted:
            raise RuntimeError("The engine has died; the cause is further up in the log.")

    vars(serve)["of_vllm_arc"] = True
    launcher.NoSignalServer.serve = serve


@functools.cache
def keep_process_groups_while(in_use: Callable[[], bool]) -> None:
    """An engine that shuts down destroys the process's groups. After `llm = LLM(...)` has run
    twice, as in a notebook, those are the second engine's too."""
    from vllm.v1.engine import core

    original = core.cleanup_dist_env_and_memory
    core.cleanup_dist_env_and_memory = lambda *args: None if in_use() else original(*args)


@contextlib.contextmanager
def kv_cache_made_by(materialize: Callable[[Any], Any]) -> Iterator[None]:
    """vLLM puts all layers' caches into one allocation. Here it lays them out on the meta device,
    and `materialize` turns its views into real ones."""
    from vllm.v1.worker.gpu import attn_utils

    original = attn_utils.allocate_kv_cache

    def allocate(config: Any, device: torch.device, *args: Any, **kwargs: Any) -> Any:
        return materialize(original(config, torch.device("meta"), *args, **kwargs))

    attn_utils.allocate_kv_cache = allocate
    try:
        yield
    finally:
        attn_utils.allocate_kv_cache = original


def set_default_loader(loader: type) -> None:
    """register_model_loader() would warn about each of the formats that it takes over."""
    from vllm.model_executor import model_loader

    loaders = model_loader._LOAD_FORMAT_TO_MODEL_LOADER
    for name, original in loaders.items():
        if original is model_loader.DefaultModelLoader:
            loaders[name] = loader


@contextlib.contextmanager
def noting_dropped_weights(note: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """A model's mapper drops the tensors that vLLM knows to be spare, and tells nobody."""
    from vllm.model_executor.models.utils import WeightsMapper

    original = WeightsMapper.apply

    def noted(mapper: Any, weights: Any) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            if mapper.map_name(name) is None:
                note(tensor)
            yield name, tensor

    WeightsMapper.apply = lambda mapper, weights: original(mapper, noted(mapper, weights))
    try:
        yield
    finally:
        WeightsMapper.apply = original


class _Finished:
    """A stream or an event of the CPU device, where all work is done when its call returns."""

    device = torch.device("cpu")

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def synchronize(self, *args: object) -> None:
        pass

    record = wait = wait_stream = wait_event = synchronize

    def query(self) -> bool:
        return True


def _nothing() -> Callable[..., None]:
    # A new function each time: Dynamo keys its handlers on these objects, and rejects repeats.
    return lambda *args, **kwargs: None


def torch_replacements(device: Device) -> list[tuple[Any, str, Any]]:
    """vLLM names torch.cuda for some streams, events and graphs, and assumes an accelerator for the
    rest. On a card these are the names that its own XPU runner replaces."""
    if device.torch_type == "cuda":
        return []
    if device.is_gpu:
        api = getattr(torch, device.torch_type)

        def event(enable_timing: bool = False, *_: object, **__: object) -> Any:
            return api.Event(enable_timing)  # it has none of the other options

        alike = ("current_stream", "stream", "set_stream", "graph", "graph_pool_handle")
        # Each is a new object, for the reason that _nothing() gives.
        return [
            (torch.cuda, "Stream", api.Stream),
            (torch.cuda, "Event", event),
            (torch.cuda, "CUDAGraph", api.XPUGraph),
            (torch.cuda, "default_stream", functools.partial(api.current_stream)),
            *(
                (torch.cuda, name, functools.partial(getattr(api, name)))
                for name in (*alike, "is_current_stream_capturing")
            ),
        ]
    idle = ("synchronize", "set_stream", "empty_cache", "empty_host_cache")
    return [
        (torch, "Stream", _Finished),
        (torch, "Event", _Finished),
        (torch.cuda, "Stream", _Finished),
        (torch.cuda, "Event", _Finished),
        (torch.cuda, "current_stream", lambda *args: _Finished()),
        (torch.cuda, "default_stream", lambda *args: _Finished()),
        (torch.cuda, "set_stream", _nothing()),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (torch.cuda, "stream", lambda stream: contextlib.nullcontext()),
        (torch.accelerator, "current_stream", lambda *args: _Finished()),
        (torch.Tensor, "record_stream", _nothing()),
        *((torch.accelerator, name, _nothing()) for name in idle),
    ]


@functools.cache
def prepare_worker(device: Device) -> None:
    from vllm.triton_utils import triton
    from vllm.triton_utils.dispatcher import register_kernels
    from vllm.utils.math_utils import next_power_of_2
    from vllm.v1.worker.gpu import buffer_utils, model_runner
    from vllm.v1.worker.gpu.model_states import mamba_hybrid
    from vllm.v1.worker.gpu.spec_decode.ngram import speculator as ngram

    from vllm_arc.attention import gated_delta_backend, mla
    from vllm_arc.loading.loader import ArcModelLoader
    from vllm_arc.parallel import pipeline
    from vllm_arc.quantization import moe_method
    from vllm_arc.worker import overrides, speculation

    for owner, name, replacement in torch_replacements(device):
        setattr(owner, name, replacement)
    # Launch code computes block sizes with this, but the stand-in for an absent Triton lacks it.
    if not hasattr(triton, "next_power_of_2"):
        triton.next_power_of_2 = next_power_of_2
    # vLLM takes pinned memory to mean that it can map host buffers into the device, which needs
    # its compiled extension. This keeps the pinned buffers and copies from them.
    buffer_utils.is_uva_available = lambda: False
    register_kernels(overrides.by_name())
    # These classes are looked up by name when an engine starts, and no platform hook chooses them.
    mamba_hybrid.MambaHybridModelState = gated_delta_backend.HybridModelState
    ngram.NgramGPUSpeculator = speculation.NgramSpeculator
    model_runner.PPHandler = pipeline.SampledTokens
    set_experts_method(moe_method.method_for)
    set_default_loader(ArcModelLoader)
    mla.register()


def interpolate_patch_positions_in_torch() -> None:
    """Qwen's vision tower does that in Triton wherever Triton is installed."""
    from vllm.model_executor.models import qwen3_vl

    qwen3_vl.triton_pos_embed_interpolate = qwen3_vl.pos_embed_interpolate_native


def set_forward(layer: Any, forward: Callable[..., Any]) -> None:
    """CustomOp.register_oot matches exact class names, so it misses the subclasses that the
    Transformers backend and scaled rotary embeddings use. This reaches an instance of any."""
    layer._forward_method = forward


def transformers_modules(model: torch.nn.Module) -> Iterator[ModuleType]:
    """The Transformers modelling modules that a model's layers come from."""
    for name in {type(layer).__module__ for layer in model.modules()}:
        if name.startswith("transformers.models."):
            yield sys.modules[name]


def set_transformers_rotary(module: Any, rotary: Callable[..., Any]) -> None:
    """Transformers applies rotary embedding in a module-level function, which vLLM's backend has
    no hook for. `rotary` must pass what it cannot serve on to the original."""
    module.apply_rotary_pos_emb = rotary


def take_compiled_modules(model: torch.nn.Module) -> list[Any]:
    """The outermost modules that vLLM would send through torch.compile. From now on it calls their
    `forward` instead, which saves swapping their bytecode at every step."""
    from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper

    found: list[Any] = []
    for module in model.modules():
        if isinstance(module, TorchCompileWithNoGuardsWrapper) and not module.do_not_compile:
            module.do_not_compile = True
            if not any(module in outer.modules() for outer in found):
                found.append(module)
    return found


def call_through_dynamo(module: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
    """One call of such a module as vLLM would make it, with its dynamic dimensions marked."""
    # Ahead-of-time compilation is for backends that generate code.
    module.do_not_compile = module._allow_aot_compile = False
    try:
        return module(*args, **kwargs)
    finally:
        module.do_not_compile = True
        torch._dynamo.eval_frame.remove_from_cache(module.original_code_object())


def forget_image_features(model: Any, tokens: int) -> None:
    """Qwen3-VL adds buffers of them to its first layers, and clears those in Python at the end of
    its forward pass. A replayed step would leave them for the next."""
    if hasattr(model, "_clear_deepstack_input_embeds"):
        model._clear_deepstack_input_embeds(tokens)
