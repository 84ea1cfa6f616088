"""Estimates how much memory a model needs, from its config alone."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger

from vllm_arc.attention.gated_delta_backend import speculative_pages
from vllm_arc.config import additional_config, images
from vllm_arc.ops.kv_cache_formats import FORMATS, slot_bytes
from vllm_arc.quantization import configs, draft_head

logger = init_logger(f"vllm.{__name__}")

# Bits per weight of each --quantization scheme, counting a 16-bit scale for each group of 128.
SCHEME_BITS = {"sym_int8": 8.125, "fp8": 8.0, "sym_int4": 4.125}
# Reserved for activations and graphs when a context length is chosen or suggested.
_WORKING_BYTES = 3 << 28
# In --cpu-offload-params this names the embedding table, whatever the model calls it.
EMBEDDING = "embed_tokens"


@dataclass(frozen=True)
class Footprint:
    """Holds a model's sizes. They are lower bounds, so that no model is refused wrongly."""

    linear: int  # parameters of the linear layers, experts included
    head: int  # parameters of the LM head; 0 if it is tied to the embedding
    other: int  # all other parameters, which take 16 bits each
    bits: float  # per weight of a linear layer
    head_bits: float  # per weight of the LM head
    # For each layer, the KV cache's bytes per token and the sliding window, if it has one. A
    # recurrent layer's state counts as a window of one token.
    caches: tuple[tuple[int, int | None], ...]
    experts: int = 0  # parameters of the experts
    expert_count: int = 0  # experts per MoE layer
    top_k: int = 0  # experts per token
    offloaded: float = 0.0  # the share of the MoE layers whose experts are in host memory
    resident: int = 0  # how many experts of each of those layers are on the card too
    default_head_bits: float = 16  # per weight of the LM head, if a load-time scheme decides
    draft_bytes: int = 0  # of an MTP layer and its copy of the LM head
    note: str = ""  # why the weights take more than their file does
    embedding_bytes: int = 0  # of an untied embedding table that is on the card
    host_weight_bytes: int = 0  # of the weights that --cpu-offload-gb keeps in host memory

    def with_embedding_on_host(self) -> "Footprint":
        moved = self.host_weight_bytes + self.embedding_bytes
        return replace(self, embedding_bytes=0, host_weight_bytes=moved)

    def with_scheme(self, name: str) -> "Footprint":
        """Returns the footprint of this 16-bit model with `--quantization name`."""
        return replace(self, bits=SCHEME_BITS[name], head_bits=self.default_head_bits)

    @property
    def host_bytes(self) -> int:
        """Returns the host memory that the offloaded experts take."""
        return int(self.experts * self.offloaded * self.bits / 8)

    @property
    def weight_bytes(self) -> int:
        """Returns the card's memory that the weights take."""
        whole = (self.linear * self.bits + self.head * self.head_bits) / 8 + 2 * self.other
        whole = max(whole - self.host_weight_bytes, self.host_bytes) + self.draft_bytes
        return int(whole - self.host_bytes * (1 - self.resident / max(self.expert_count, 1)))

    def kv_bytes(self, tokens: int) -> int:
        """Returns the KV cache that one request of `tokens` tokens takes."""
        return sum(size * min(window or tokens, tokens) for size, window in self.caches)

    def longest_within(self, memory: float, max_length: int) -> int:
        """Returns the longest context that fits into `memory` bytes beside the weights.

        That is `max_length` itself, or else a multiple of 256 tokens, which may be 0.
        """
        room = memory - self.weight_bytes - _WORKING_BYTES
        lengths = (max_length, *range(max_length // 256 * 256, 0, -256))
        return next((length for length in lengths if self.kv_bytes(length) <= room), 0)


def _stored_bits(settings: Any) -> Iterator[int]:
    """Yields every weight width, in bits, that a checkpoint's quantization_config names."""
    if isinstance(settings, dict):
        yield from (
            settings[key]
            for key in ("bits", "w_bit", "num_bits")
            if isinstance(settings.get(key), int)
        )
        for value in settings.values():
            yield from _stored_bits(value)


def _caches(config: VllmConfig) -> Iterator[tuple[int, int | None]]:
    """Yields each layer's entry of `Footprint.caches`."""
    model, text = config.model_config, config.model_config.hf_text_config
    layers = text.num_hidden_layers - (getattr(text, "num_kv_shared_layers", 0) or 0)
    kinds = getattr(text, "layer_types", None) or [None] * layers
    kv_dtype = config.cache_config.cache_dtype
    skipped = set(config.cache_config.kv_cache_dtype_skip_layers)
    for layer, kind in enumerate(kinds[:layers]):
        shape = model.model_arch_config[layer]
        window = None if kind == "full_attention" else model.get_sliding_window()
        if kind == "linear_attention":
            state = (
                text.linear_num_value_heads * text.linear_value_head_dim * text.linear_key_head_dim
            )
            state *= 1 + speculative_pages(config)
            yield state * (4 if config.cache_config.mamba_ssm_cache_dtype == "float32" else 2), 1
        elif model.use_mla:
            yield 2 * shape.head_size, window
        elif kv_dtype in FORMATS and not skipped & {str(layer), "sliding_window" if window else ""}:
            yield shape.total_num_kv_heads * slot_bytes(kv_dtype, shape.head_size), window
        else:
            yield 4 * shape.total_num_kv_heads * shape.head_size, window


def _draft_bytes(config: VllmConfig, linear: int, bits: float, head_bits: float) -> int:
    """Returns the bytes that an MTP head adds to a model with `linear` parameters in its layers."""
    model, speculative = config.model_config, config.speculative_config
    if speculative is None or speculative.method != "mtp":
        return 0
    if model.quantization and additional_config.quantize_draft(config):
        bits = min(bits, SCHEME_BITS["sym_int4"])
    total = linear / model.hf_text_config.num_hidden_layers * bits
    if (scheme := draft_head.scheme_for(config)) and SCHEME_BITS[scheme] < head_bits:
        total += model.get_vocab_size() * model.get_hidden_size() * SCHEME_BITS[scheme]
    return int(total / 8)


def _unsharded_footprint(config: VllmConfig) -> Footprint | None:
    """Returns the footprint of the unsharded model, built by Transformers on the meta device."""
    model = config.model_config
    try:
        skeleton, tower = images.skeleton(model)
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
    default = SCHEME_BITS.get(model.quantization, 4) if model.quantization else 16
    bits = min(_stored_bits(stored), default=default)
    small_head = additional_config.quantize_lm_head(config) or configs.stores_small_head(stored)
    other = sum(p.numel() for p in skeleton.parameters()) - linear - head
    # A vision tower is not quantized while loading, but a checkpoint's may be.
    other += int(tower * (bits / 16 if stored else 1))
    is_untied = head or model.runner_type == "pooling"
    table = 2 * model.get_vocab_size() * model.get_hidden_size() if is_untied else 0
    if model.runner_type == "pooling":
        head = 0
    by_default = SCHEME_BITS["sym_int8"] if additional_config.int8_head_by_default(config) else 16
    while_loading = model.quantization in SCHEME_BITS and not stored
    head_bits = bits if small_head else by_default if while_loading else 16
    needs = Footprint(
        linear, head, other, bits, head_bits, tuple(_caches(config)), default_head_bits=by_default
    )
    draft_bytes = _draft_bytes(config, linear, bits, head_bits)
    needs = replace(needs, draft_bytes=draft_bytes, embedding_bytes=table)

    # Transformers keeps each projection of a layer's experts in one tensor.
    stacks = {
        name: p for name, p in skeleton.named_parameters() if p.dim() == 3 and "conv" not in name
    }
    if not (model.is_moe and stacks):
        return needs
    count, top_k = len(next(iter(stacks.values()))), model.get_num_experts_per_tok()
    moe_layers, offload = len(stacks) // 2, additional_config.offload(config)
    return replace(
        needs,
        experts=sum(p.numel() for p in stacks.values()),
        expert_count=count,
        top_k=top_k,
        offloaded=min(offload.layers / max(moe_layers, 1), 1),
        resident=offload.resident_in(0, count, top_k) or 0,
    )


def _with_drafter(needs: Footprint, config: VllmConfig) -> Footprint:
    """Adds the layers and the KV cache of a drafter that has both of its own."""
    speculative = config.speculative_config
    if getattr(speculative, "method", None) not in ("dflash", "draft_model", "eagle3"):
        return needs
    own = copy.copy(config)
    draft = own.model_config = speculative.draft_model_config
    if speculative.kv_cache_dtype:
        own.cache_config = copy.copy(config.cache_config)
        own.cache_config.cache_dtype = speculative.kv_cache_dtype
    text = draft.hf_text_config
    heads = text.num_attention_heads + draft.get_total_num_kv_heads()
    columns = 2 * heads * draft.get_head_size() + 3 * getattr(text, "intermediate_size", 0)
    weights = text.num_hidden_layers * text.hidden_size * columns
    bits = SCHEME_BITS.get(draft.quantization, 4) if draft.quantization else 16
    return replace(
        needs, other=needs.other + int(weights * bits / 16), caches=(*needs.caches, *_caches(own))
    )


def _with_gguf_sizes(needs: Footprint, path: Path) -> Footprint:
    """Takes the sizes from the file, whose types differ from tensor to tensor. `bits` becomes that
    of the experts if there are any, and `other` counts all the rest in units of 16 bits."""
    from vllm_arc.gguf import dialects
    from vllm_arc.quantization.gguf_sizes import sizes_of

    sizes = sizes_of(dialects.read(path))
    bits = 8 * sizes.experts / needs.experts if needs.experts else 0
    other = int(sizes.on_card - sizes.experts) // 2
    needs = replace(needs, embedding_bytes=needs.embedding_bytes and int(sizes.embedding))
    return replace(needs, linear=needs.experts, bits=bits, head=0, other=other, note=sizes.cost())


def _with_weight_offload(needs: Footprint, config: VllmConfig) -> Footprint:
    """Applies --cpu-offload-gb. The weights that --cpu-offload-params names are taken to fill it,
    unless it names the embedding table alone."""
    settings = config.offload_config.uva
    budget, names = int(settings.cpu_offload_gb * 2**30), settings.cpu_offload_params
    if budget and (not names or EMBEDDING in names):
        needs = needs.with_embedding_on_host()
    if names == {EMBEDDING} and needs.host_weight_bytes:
        return needs
    most = needs.host_weight_bytes + needs.weight_bytes
    return replace(needs, host_weight_bytes=max(needs.host_weight_bytes, min(budget, most)))


def footprint(config: VllmConfig) -> Footprint | None:
    """Returns one rank's footprint, or None for an encoder or a model unknown to Transformers."""
    parallel = config.parallel_config
    if (
        config.model_config.attn_type == "encoder_only"
        or (whole := _unsharded_footprint(config)) is None
    ):
        return None
    if config.model_config.quantization == "gguf":
        whole = _with_gguf_sizes(whole, Path(config.model_config.hf_config.gguf_path))
    whole = _with_drafter(whole, config)
    ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
    experts = whole.experts // ranks // parallel.data_parallel_size
    own = replace(
        whole,
        linear=(whole.linear - whole.experts) // ranks + experts,
        experts=experts,
        head=whole.head // ranks,
        other=whole.other // ranks,
        draft_bytes=whole.draft_bytes // ranks,
        caches=tuple((size // ranks, window) for size, window in whole.caches),
        embedding_bytes=whole.embedding_bytes // ranks,
    )
    return _with_weight_offload(own, config)
