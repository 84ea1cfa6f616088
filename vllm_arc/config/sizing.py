"""Fits vLLM's defaults to a card's memory, and checks that a model fits the card."""

from vllm.config import VllmConfig
from vllm.logger import init_logger

from vllm_arc.config import images, weight_offload
from vllm_arc.config.memory_footprint import Footprint, footprint
from vllm_arc.config.ways_to_fit import GIB, USEFUL_LENGTH, Choice, Search
from vllm_arc.device import current_device, host_memory
from vllm_arc.device.cards import kept_free
from vllm_arc.gguf.paths import file_of

logger = init_logger(f"vllm.{__name__}")

# Rows of (a card's memory in GiB, at most; max_num_batched_tokens; max_num_seqs). A step's
# activations and logits take memory from the KV cache, so a small card gets small steps.
_BATCHES = ((10, 1024, 32), (20, 2048, 64), (28, 4096, 128), (float("inf"), 4096, 256))
# With less memory than this beside the weights and the context that is asked for, images are scaled
# down. Qwen's largest image is 16,384 tokens, and its activations take about half of this.
FULL_IMAGE_BYTES = 4 * GIB
_SHORTEST_LENGTH = 256  # an automatic context length must fit at least this


def batch_defaults(memory: int) -> tuple[int, int]:
    """Returns max_num_batched_tokens and max_num_seqs for a card of `memory` bytes."""
    return next((tokens, requests) for gib, tokens, requests in _BATCHES if memory <= gib * GIB)


def usable_memory(config: VllmConfig, total: int, free: int) -> float:
    """Returns the bytes to plan on."""
    share = config.cache_config.resolved_gpu_memory_utilization
    return max(min(total * share, free - kept_free(total)), 0)


def _with_room_made(config: VllmConfig, needs: Footprint, memory: float) -> Footprint:
    """Moves the embedding table to the host, if the context that is needed fits only so."""
    model, cache = config.model_config, config.cache_config
    if current_device().is_integrated:
        return needs
    length = model.max_model_len
    if cache.kv_cache_memory_bytes:
        memory -= cache.kv_cache_memory_bytes - needs.kv_bytes(length)
    elif model.original_max_model_len in (None, -1):
        length = min(length, USEFUL_LENGTH)
    return weight_offload.move_embedding_if_it_decides(config, needs, memory, length)


def fit_defaults(config: VllmConfig, total: int) -> None:
    """Shortens the context and shrinks images to fit `total` bytes, unless the user set them."""
    model, cache = config.model_config, config.cache_config
    if model is None or model.runner_type == "draft" or cache.kv_cache_memory_bytes:
        return
    media = model.multimodal_config if model.supports_multimodal_inputs else None
    default_images = media is not None and not media.mm_processor_kwargs
    default_length = model.original_max_model_len is None and model.runner_type == "generate"
    if not (default_length or default_images) or (needs := footprint(config)) is None:
        return
    memory = total * cache.resolved_gpu_memory_utilization
    needs = _with_room_made(config, needs, memory)
    longest = needs.longest_within(memory, model.max_model_len)
    if default_length and longest >= min(USEFUL_LENGTH, model.max_model_len):
        if longest < model.max_model_len:
            logger.info(
                "The context is at most %d of the model's %d tokens, which is what fits. "
                "`vllm-arc fit` shows the options that give more.",
                longest,
                model.max_model_len,
            )
        # The runner sizes its buffers by this bound. The -1 makes the length automatic, so that
        # vLLM lowers it further to what fits after loading.
        model.max_model_len, model.original_max_model_len = longest, -1
    spare = memory - needs.weight_bytes
    if model.original_max_model_len not in (None, -1):
        spare -= needs.kv_bytes(model.max_model_len)
    if media is not None and default_images and spare < FULL_IMAGE_BYTES:
        images.scale_down(model)


def _advice(config: VllmConfig, needs: Footprint, total: int, free: int) -> str:
    """Lists the ways in which the model would fit, one on each line, the mildest first."""
    model, cache = config.model_config, config.cache_config
    asked = None if model.original_max_model_len in (None, -1) else model.max_model_len
    length = asked or min(model.max_model_len, USEFUL_LENGTH)
    memory = usable_memory(config, total, free)
    search = Search(config, memory)
    ways = [*search.ways(asked), search.with_twice_the_cards(asked)]
    # The other ways count only the cache that the context needs.
    own_size = "no --kv-cache-memory-bytes, and " * bool(cache.kv_cache_memory_bytes)
    lines = [f"{own_size}{way}" for way in ways if way and way.choice != Choice()]
    lines += [f"{own_size}{way}" for way in ways if way and way.choice == Choice() and way.flags]
    needed, share = needs.bytes_to_serve(length), cache.resolved_gpu_memory_utilization
    if cache.kv_cache_memory_bytes:
        lines[:0] = ["a smaller --kv-cache-memory-bytes"] * (needs.weight_bytes < memory)
    elif free < needed <= total * share:
        lines.insert(0, "closing the other programs that use its memory")
    elif total * share < needed <= min(total * 0.97, free):
        lines.insert(0, "--gpu-memory-utilization 0.97")
    if not lines:
        return "Use a smaller model."
    return "\n  ".join(["It should fit with one of these:", *lines])


def check_fit(config: VllmConfig, card: str, total: int, free: int) -> None:
    """Refuses a model whose weights and longest request's KV cache exceed the card's memory.

    `card` is the card's name, and `total` and `free` are its bytes. The error suggests flags that
    would fit.
    """
    needs = footprint(config)
    if needs is None:
        return
    model, cache = config.model_config, config.cache_config
    share = 1.0 if cache.kv_cache_memory_bytes else cache.resolved_gpu_memory_utilization
    memory = min(total * share, free)
    needs = _with_room_made(config, needs, min(memory, free - kept_free(total)))
    if (offloaded := needs.host_bytes + needs.host_weight_bytes) > (ram := host_memory.available()):
        option = "offload_expert_layers" if needs.host_bytes else "--cpu-offload-gb"
        raise ValueError(
            f"The offloaded {'experts' if needs.host_bytes else 'weights'} need "
            f"{offloaded / GIB:.1f} GiB of RAM, but only {ram / GIB:.1f} GiB is available. "
            f"Lower {option}, or quantize the model."
        )
    # vLLM shortens an `auto` length to what fits.
    length = model.max_model_len
    if model.original_max_model_len == -1:
        length = min(length, _SHORTEST_LENGTH)
    kv_bytes = cache.kv_cache_memory_bytes or needs.kv_bytes(length)
    if needs.weight_bytes + kv_bytes <= memory:
        return
    advice = f"{needs.note} {_advice(config, needs, total, free)}".strip()
    cache_for = "" if cache.kv_cache_memory_bytes else f" for {length} tokens"
    raise ValueError(
        f"{file_of(model.hf_config) or model.model} does not fit on {card}: it needs at least "
        f"{needs.weight_bytes / GIB:.1f} GiB for weights and {kv_bytes / GIB:.1f} GiB for the KV "
        f"cache{cache_for}, and may use {memory / GIB:.1f} of {total / GIB:.1f} GiB. {advice}"
    )
