"""Patches that belong to one model or one engine, and so are applied when their caller asks.

This module imports nothing else of vllm-arc, so any package may use it.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch


@functools.cache
def keep_process_groups_while(in_use: Callable[[], bool]) -> None:
    """Keeps an engine's shutdown from destroying the process groups while `in_use()` is true.

    When `llm = LLM(...)` runs twice, as in a notebook, the first engine shuts down after the second
    has started, and the two share their groups.
    """
    from vllm.v1.engine import core

    original = core.cleanup_dist_env_and_memory
    core.cleanup_dist_env_and_memory = lambda *args: None if in_use() else original(*args)


@contextlib.contextmanager
def kv_cache_made_by(materialize: Callable[[Any], Any]) -> Iterator[None]:
    """Lets `materialize` allocate the KV cache, which vLLM would put into a single allocation.

    Within this context vLLM lays the cache out on the meta device. `materialize` gets each layer's
    view by name, and returns real tensors in their place.
    """
    from vllm.v1.worker.gpu import attn_utils

    original = attn_utils.allocate_kv_cache

    def allocate(config: Any, device: torch.device, *args: Any, **kwargs: Any) -> Any:
        return materialize(original(config, torch.device("meta"), *args, **kwargs))

    attn_utils.allocate_kv_cache = allocate
    try:
        yield
    finally:
        attn_utils.allocate_kv_cache = original


@contextlib.contextmanager
def embeddings_without_memory(applies: Callable[[], bool]) -> Iterator[None]:
    """Puts the 16-bit embeddings and LM heads that are made while `applies()` on the meta device.

    vLLM loads an MTP head's own pair beside the model's, only to replace them with those.
    """
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

    original = UnquantizedEmbeddingMethod.create_weights

    def create_weights(*args: Any, **kwargs: Any) -> None:
        with torch.device("meta") if applies() else contextlib.nullcontext():
            original(*args, **kwargs)

    UnquantizedEmbeddingMethod.create_weights = create_weights
    try:
        yield
    finally:
        UnquantizedEmbeddingMethod.create_weights = original


@contextlib.contextmanager
def first_model_made_within(context: contextlib.AbstractContextManager[None]) -> Iterator[None]:
    """Makes the model's layers within `context`, whatever the loader, but not its drafter's."""
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    original = BaseModelLoader.create_model

    def create_model(*args: Any, **kwargs: Any) -> Any:
        BaseModelLoader.create_model = original
        with context:
            return original(*args, **kwargs)

    BaseModelLoader.create_model = create_model
    try:
        yield
    finally:
        BaseModelLoader.create_model = original


@contextlib.contextmanager
def after_making_16_bit_weights(then: Callable[[Any], None]) -> Iterator[None]:
    """Calls `then` with each unquantized linear layer, embedding and head that gets its weight.

    vLLM's offloader is shown only the decoder layers, and only once each is complete.
    """
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

    def followed(original: Callable[..., None]) -> Callable[..., None]:
        def create_weights(method: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
            original(method, layer, *args, **kwargs)
            then(layer)

        return create_weights

    originals = UnquantizedLinearMethod.create_weights, UnquantizedEmbeddingMethod.create_weights
    UnquantizedLinearMethod.create_weights = followed(originals[0])
    UnquantizedEmbeddingMethod.create_weights = followed(originals[1])
    try:
        yield
    finally:
        UnquantizedLinearMethod.create_weights = originals[0]
        UnquantizedEmbeddingMethod.create_weights = originals[1]


def forget_shared_rotary_tables() -> None:
    """Keeps this process's later models from sharing the RoPE layers of its earlier ones."""
    from vllm.model_executor.layers import rotary_embedding

    rotary_embedding._ROPE_DICT.clear()


@contextlib.contextmanager
def noting_dropped_weights(note: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """Calls `note` with each checkpoint tensor that a model's `WeightsMapper` drops.

    The mapper drops the tensors that vLLM knows to be spare without reporting them.
    """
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


@contextlib.contextmanager
def quantizing_every_embedding(quant_config: Any) -> Iterator[None]:
    """Gives `quant_config` to the embeddings and LM heads that are made within this context.

    Some models, such as Qwen3.5 and gpt-oss, pass none to theirs, which would then take 16 bits.
    """
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    original = VocabParallelEmbedding.__init__
    signature = inspect.signature(original)

    def with_the_config(*args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs)
        given.arguments["quant_config"] = quant_config
        original(*given.args, **given.kwargs)

    VocabParallelEmbedding.__init__ = with_the_config
    try:
        yield
    finally:
        VocabParallelEmbedding.__init__ = original


@contextlib.contextmanager
def embeddings_allocated_on_loading() -> Iterator[None]:
    """Gives a 16-bit embedding or head no memory until a tensor is loaded into it.

    vLLM builds both for DFlash and EAGLE-3, and then takes the model's unless the checkpoint has
    them. They may be 5 GB, on a card that the model fills. An unloaded weight has strides of zero.
    """
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

    original = UnquantizedEmbeddingMethod.create_weights

    def create_weights(
        method: Any, layer: Any, width: int, rows: list[int], *sizes: int, **options: Any
    ) -> None:
        load = options["weight_loader"]

        def allocate_and_load(weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            weight.data = weight.data.contiguous()
            return load(weight, *args, **kwargs)

        original(method, layer, 1, [1], *sizes, **options | {"weight_loader": allocate_and_load})
        layer.weight.data = layer.weight.data.expand(sum(rows), width)

    UnquantizedEmbeddingMethod.create_weights = create_weights
    try:
        yield
    finally:
        UnquantizedEmbeddingMethod.create_weights = original


def interpolate_patch_positions_in_torch() -> None:
    """Makes Qwen's vision tower interpolate its position embeddings in torch.

    It would launch a Triton kernel wherever Triton is installed.
    """
    from vllm.model_executor.models import qwen3_vl

    qwen3_vl.triton_pos_embed_interpolate = qwen3_vl.pos_embed_interpolate_native


def tower_layers(model: torch.nn.Module) -> set[torch.nn.Module]:
    """Returns the layers of a multimodal model's towers and projectors.

    Those are what the model has marked as a tower, and all outside what it has marked as its
    language model. A RoPE table's own helper is left out, since no tower calls it.
    """
    towers, language = (
        {
            layer
            for name in getattr(model, marks, ())
            for layer in model.get_submodule(name).modules()
        }
        for marks in ("_tower_model_names", "_language_model_names")
    )
    found = towers | (set(model.modules()) - language) if language else towers
    return found - {
        child for layer in found if hasattr(layer, "cos_sin_cache") for child in layer.children()
    }


def accept_flat_tower_names(layer: Any) -> None:
    """Lets a CLIP or SigLIP tower load tensors whose names lack its `vision_model.`.

    Transformers 5 has dropped that level from these towers, and may save them without it.
    """
    from vllm.model_executor.models.utils import AutoWeightsLoader

    if [*layer._modules] == ["vision_model"] and not hasattr(layer, "load_weights"):
        layer.load_weights = lambda weights: AutoWeightsLoader(layer).load_weights(
            (f"vision_model.{name.removeprefix('vision_model.')}", x) for name, x in weights
        )


def transformers_modules(model: torch.nn.Module) -> Iterator[ModuleType]:
    """Yields the Transformers modelling modules that define the layers of `model`."""
    for name in {type(layer).__module__ for layer in model.modules()}:
        if name.startswith("transformers.models."):
            yield sys.modules[name]


def set_transformers_rotary(module: Any, rotary: Callable[..., Any]) -> None:
    """Replaces the function with which a Transformers modelling module applies RoPE.

    vLLM's Transformers backend has no hook for it. The replacement holds for the whole process, so
    `rotary` must pass the calls that it cannot serve on to the original.
    """
    module.apply_rotary_pos_emb = rotary


def take_compiled_modules(model: torch.nn.Module) -> list[Any]:
    """Returns the outermost modules that vLLM would send through torch.compile, and stops that.

    vLLM then calls their `forward` directly, which saves swapping their bytecode at every step.
    """
    from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper

    found: list[Any] = []
    for module in model.modules():
        if isinstance(module, TorchCompileWithNoGuardsWrapper) and not module.do_not_compile:
            module.do_not_compile = True
            if not any(module in outer.modules() for outer in found):
                found.append(module)
    return found


def hidden_states_for_drafter(model: torch.nn.Module) -> list[torch.Tensor] | None:
    """Returns the list in which the Transformers backend's hooks leave layers' outputs, if any."""
    lists = (getattr(layer, "_aux_hidden_states", None) for layer in model.modules())
    return next((found for found in lists if found is not None), None)


def call_through_dynamo(module: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
    """Calls a module from `take_compiled_modules` once through Dynamo, as vLLM would.

    vLLM marks the dynamic dimensions of the inputs. Dynamo's cache entry is dropped afterwards.
    """
    # Ahead-of-time compilation is for backends that generate code.
    module.do_not_compile = module._allow_aot_compile = False
    try:
        return module(*args, **kwargs)
    finally:
        module.do_not_compile = True
        torch._dynamo.eval_frame.remove_from_cache(module.original_code_object())


def forget_image_features(model: Any, tokens: int) -> None:
    """Clears Qwen3-VL's deepstack buffers, the image features that its first layers add.

    The model clears them in Python at the end of its forward pass. A step that is replayed from a
    graph skips that, and would leave them for the next step.
    """
    if hasattr(model, "_clear_deepstack_input_embeds"):
        model._clear_deepstack_input_embeds(tokens)
