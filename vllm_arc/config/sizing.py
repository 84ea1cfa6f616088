"""Fits vLLM's defaults to a card's memory, and checks that a model fits the card."""

import json
from collections.abc import Iterator
from dataclasses import replace

from vllm.config import VllmConfig
from vllm.logger import init_logger

from vllm_arc.config import images, weight_offload
from vllm_arc.config.memory_footprint import SCHEME_BITS, Footprint, footprint
from vllm_arc.device import current_device, host_memory
from vllm_arc.gguf.paths import file_of

logger = init_logger(f"vllm.{__name__}")

GIB = 1 << 30
# Rows of (a card's memory in GiB, at most; max_num_batched_tokens; max_num_seqs). A step's
# activations and logits take memory from the KV cache, so a small card gets small steps.
_BATCHES = ((10, 1024, 32), (20, 2048, 64), (28, 4096, 128), (float("inf"), 4096, 256))
# With less memory than this beside the weights, images are scaled down.
# Qwen's largest image is 16,384 tokens, and its activations take about half of this.
_FULL_IMAGE_BYTES = 4 * GIB
_SHORTEST_LENGTH = 256  # an automatic context length must fit at least this
_USEFUL_LENGTH = 2048  # no shorter context is chosen or suggested
_OFFLOADED_LENGTH = 16384  # the longest context that is suggested with expert offload


def batch_defaults(memory: int) -> tuple[int, int]:
    """Returns max_num_batched_tokens and max_num_seqs for a card of `memory` bytes."""
    return next((tokens, requests) for gib, tokens, requests in _BATCHES if memory <= gib * GIB)


def _with_room_made(config: VllmConfig, needs: Footprint, memory: float) -> Footprint:
    """Moves the embedding table to the host, if the context that is needed fits only so."""
    model, cache = config.model_config, config.cache_config
    if current_device().is_integrated:
        return needs
    length = model.max_model_len
    if cache.kv_cache_memory_bytes:
        memory -= cache.kv_cache_memory_bytes - needs.kv_bytes(length)
    elif model.original_max_model_len in (None, -1):
        length = min(length, _USEFUL_LENGTH)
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
    if default_length and longest >= min(_USEFUL_LENGTH, model.max_model_len):
        if longest < model.max_model_len:
            logger.warning(
                "The model's context of %d tokens does not fit, so it is at most %d. For more, try "
                "--kv-cache-dtype fp8%s.",
                model.max_model_len,
                longest,
                " or --quantization sym_int4" * (model.quantization != "gguf"),
            )
        # The runner sizes its buffers by this bound. The -1 makes the length automatic, so that
        # vLLM lowers it further to what fits after loading.
        model.max_model_len, model.original_max_model_len = longest, -1
    if media is not None and default_images and memory - needs.weight_bytes < _FULL_IMAGE_BYTES:
        images.scale_down(model)


def _with_offload(needs: Footprint, memory: float, length: int) -> tuple[int, int] | None:
    """Returns the most resident experts that leave room for a fair context, and its length."""
    length = min(length, _OFFLOADED_LENGTH)
    for resident in range(needs.expert_count - 1, needs.top_k - 1, -1):
        choice = replace(needs, offloaded=1, resident=resident)
        # A prefill step also copies one layer's offloaded experts to the card, and the graphs hold
        # a second such copy.
        spare = 2 * choice.host_bytes / len(needs.caches)
        if choice.longest_within(memory - spare, length) == length:
            return resident, length
    return None


def _ways_to_fit(needs: Footprint, memory: float, length: int) -> Iterator[str]:
    """Yields command-line flags with which the model would fit, the mildest change first."""
    choices = {"": needs}
    if needs.bits == 16:
        choices |= {
            f"--quantization {name}": needs.with_scheme(name) for name in ("sym_int8", "sym_int4")
        }
    flags, smallest = list(choices.items())[-1]
    offloading = None
    if needs.experts and (found := _with_offload(smallest, memory, length)):
        setting = json.dumps({"offload_expert_layers": "all", "resident_experts": found[0]})
        ram = replace(smallest, offloaded=1).host_bytes / GIB
        offloading = f"{flags} --max-model-len {found[1]} --additional-config '{setting}'"
        offloading += f" (slower, and takes {ram:.0f} GiB of RAM)"
    asked = SCHEME_BITS["sym_int4" if smallest.bits == SCHEME_BITS["sym_int4"] else "sym_int8"]
    if needs.head and smallest.head_bits > asked:
        head = """--additional-config '{"quantize_lm_head": true}'"""
        choices[f"{flags} {head}"] = replace(smallest, head_bits=asked)
    for flags, choice in choices.items():
        longest = choice.longest_within(memory, length)
        if longest == length:
            yield flags.strip()
            return
        if longest >= _USEFUL_LENGTH:
            yield f"{flags} --max-model-len {longest}".strip()
    if offloading:
        yield offloading.strip()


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
    needs = _with_room_made(config, needs, memory)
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
    ways = [way for way in _ways_to_fit(needs, memory, length) if way]
    if cache.kv_cache_memory_bytes and needs.weight_bytes < memory:
        ways.insert(0, "a smaller --kv-cache-memory-bytes")
    if needs.longest_within(min(free, total * 0.97), length) == length and share < 0.97:
        ways.insert(0, "--gpu-memory-utilization 0.97")
    if free < total * share and needs.longest_within(total * share, length) == length:
        ways.insert(0, "closing the other programs that use its memory")
    advice = f"It should fit with: {'; or '.join(ways)}." if ways else "Use a smaller model."
    advice = f"{needs.note} {advice}".strip()
    cache_for = "" if cache.kv_cache_memory_bytes else f" for {length} tokens"
    raise ValueError(
        f"{file_of(model.hf_config) or model.model} does not fit on {card}: it needs at least "
        f"{needs.weight_bytes / GIB:.1f} GiB for weights and {kv_bytes / GIB:.1f} GiB for the KV "
        f"cache{cache_for}, and may use {memory / GIB:.1f} of {total / GIB:.1f} GiB. {advice}"
    )
