"""How much memory a model needs, from its config alone, and the defaults that follow a card's."""

import copy
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger

from vllm_arc import options
from vllm_arc.device import host_memory

logger = init_logger(f"vllm.{__name__}")

GIB = 1 << 30
# Up to this many GiB: the tokens of a step, and its requests. A step's activations and logits come
# out of the KV cache's share.
_BATCHES = ((10, 1024, 32), (20, 2048, 64), (28, 4096, 128), (float("inf"), 4096, 256))
# With scales for groups of 128.
_SCHEME_BITS = {"sym_int8": 8.125, "fp8": 8.0, "sym_int4": 4.125}
# Kept in hand when options are suggested, for activations and graphs.
_WORKING_BYTES = 3 * GIB // 4
_USEFUL_LENGTH = 2048
_OFFLOADED_LENGTH = 16384


def batch_defaults(memory: int) -> tuple[int, int]:
    return next((tokens, requests) for most, tokens, requests in _BATCHES if memory <= most * GIB)


@dataclass(frozen=True)
class Footprint:
    """A lower bound, so that a model is never refused wrongly."""

    linear: int  # parameters
    head: int  # parameters of an LM head that is not the embedding
    other: int
    bits: float  # of a linear weight
    head_bits: float
    caches: tuple[tuple[int, int | None], ...]  # of each layer: a token's bytes, and its window
    experts: int = 0  # parameters, among the linear ones
    expert_count: int = 0  # in a layer
    top_k: int = 0
    offloaded: float = 0.0  # the share of the layers whose experts are in host memory
    resident: int = 0  # of each of those layers' experts

    @property
    def host_bytes(self) -> int:
        return int(self.experts * self.offloaded * self.bits / 8)

    @property
    def weight_bytes(self) -> int:
        whole = (self.linear * self.bits + self.head * self.head_bits) / 8 + 2 * self.other
        return int(whole - self.host_bytes * (1 - self.resident / max(self.expert_count, 1)))

    def kv_bytes(self, tokens: int) -> int:
        return sum(size * min(window or tokens, tokens) for size, window in self.caches)

    def longest_within(self, memory: float, most: int) -> int:
        """In steps of 256 tokens, or `most` itself."""
        room = memory - self.weight_bytes - _WORKING_BYTES
        lengths = (most, *range(most // 256 * 256, 0, -256))
        return next((length for length in lengths if self.kv_bytes(length) <= room), 0)


def _stored_bits(settings: Any) -> Iterator[int]:
    """Every weight width that a checkpoint's quantization_config names."""
    if isinstance(settings, dict):
        yield from (
            settings[key]
            for key in ("bits", "w_bit", "num_bits")
            if isinstance(settings.get(key), int)
        )
        for value in settings.values():
            yield from _stored_bits(value)


def footprint(config: VllmConfig) -> Footprint | None:
    """None for a model that Transformers cannot build."""
    from transformers import AutoModelForCausalLM

    model, text = config.model_config, config.model_config.hf_text_config
    try:
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(
                copy.deepcopy(text), trust_remote_code=False
            )
    except Exception as error:  # any model's constructor may raise anything
        logger.info("The model's size is not checked before loading: %r", error)
        return None
    matrices = {id(p): p.numel() for p in skeleton.parameters() if p.dim() > 1}
    for layer in skeleton.modules():
        if isinstance(layer, torch.nn.Embedding):
            matrices.pop(id(layer.weight), None)
    head = matrices.pop(id(getattr(skeleton.get_output_embeddings(), "weight", None)), 0)
    linear = sum(matrices.values())

    stored = getattr(model.hf_config, "quantization_config", None) or {}
    default = _SCHEME_BITS.get(model.quantization, 4) if model.quantization else 16
    bits = min(_stored_bits(stored), default=default)
    additional = config.additional_config if isinstance(config.additional_config, dict) else {}
    small_head = additional.get("quantize_lm_head") or stored.get("lm_head")
    layers = text.num_hidden_layers - (getattr(text, "num_kv_shared_layers", 0) or 0)
    kinds = getattr(text, "layer_types", None) or [None] * layers
    shapes = (model.model_arch_config[layer] for layer in range(layers))
    caches = tuple(
        (
            2 * shape.head_size
            if model.use_mla
            else 4 * shape.total_num_kv_heads * shape.head_size,
            None if kind == "full_attention" else model.get_sliding_window(),
        )
        for shape, kind in zip(shapes, kinds, strict=False)
    )
    other = sum(p.numel() for p in skeleton.parameters()) - linear - head
    needs = Footprint(linear, head, other, bits, bits if small_head else 16, caches)

    # Transformers keeps each projection of a layer's experts in one tensor.
    stacks = {name: p for name, p in skeleton.named_parameters() if p.dim() == 3}
    if not (model.is_moe and stacks):
        return needs
    count, top_k = len(next(iter(stacks.values()))), model.get_num_experts_per_tok()
    mixtures, offload = len(stacks) // 2, options.offload(config)
    return replace(
        needs,
        experts=sum(p.numel() for p in stacks.values()),
        expert_count=count,
        top_k=top_k,
        offloaded=min(offload.layers / max(mixtures, 1), 1),
        resident=offload.resident_in(0, count, top_k) or 0,
    )


def _with_offload(needs: Footprint, memory: float, length: int) -> tuple[int, int] | None:
    """The most resident experts that leave room for a fair context, and that context."""
    length = min(length, _OFFLOADED_LENGTH)
    for resident in range(needs.expert_count - 1, needs.top_k - 1, -1):
        choice = replace(needs, offloaded=1, resident=resident)
        # A prefill step holds one layer's other experts on the card as well, and so do the graphs.
        spare = 2 * choice.host_bytes / len(needs.caches)
        if choice.longest_within(memory - spare, length) == length:
            return resident, length
    return None


def _ways_to_fit(needs: Footprint, memory: float, length: int) -> Iterator[str]:
    choices = {"": needs}
    if needs.bits == 16:
        choices |= {
            f"--quantization {name}": replace(needs, bits=_SCHEME_BITS[name])
            for name in ("sym_int8", "sym_int4")
        }
    flags, smallest = list(choices.items())[-1]
    offloading = None
    if needs.experts and (found := _with_offload(smallest, memory, length)):
        setting = json.dumps({"offload_expert_layers": "all", "resident_experts": found[0]})
        ram = replace(smallest, offloaded=1).host_bytes / GIB
        offloading = f"{flags} --max-model-len {found[1]} --additional-config '{setting}'"
        offloading += f" (slower, and takes {ram:.0f} GiB of RAM)"
    if needs.head and needs.head_bits == 16:
        head = """--additional-config '{"quantize_lm_head": true}'"""
        choices[f"{flags} {head}"] = replace(smallest, head_bits=4.125 if flags else 8.125)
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
    """Refuses a model whose weights and longest request's KV cache exceed the memory."""
    needs = footprint(config)
    if needs is None:
        return
    model, cache = config.model_config, config.cache_config
    if needs.host_bytes > (ram := host_memory.available()):
        raise ValueError(
            f"The offloaded experts need {needs.host_bytes / GIB:.1f} GiB of RAM, but only "
            f"{ram / GIB:.1f} GiB is available. Lower offload_expert_layers, or quantize the model."
        )
    # vLLM shortens an `auto` length to what fits.
    length = 1 if model.original_max_model_len == -1 else model.max_model_len
    share = 1.0 if cache.kv_cache_memory_bytes else cache.resolved_gpu_memory_utilization
    kv_bytes = cache.kv_cache_memory_bytes or needs.kv_bytes(length)
    memory = min(total * share, free)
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
    cache_for = "" if cache.kv_cache_memory_bytes else f" for {length} tokens"
    raise ValueError(
        f"{model.model} does not fit on {card}: it needs at least "
        f"{needs.weight_bytes / GIB:.1f} GiB for weights and {kv_bytes / GIB:.1f} GiB for the KV "
        f"cache{cache_for}, and may use {memory / GIB:.1f} of {total / GIB:.1f} GiB. {advice}"
    )
