"""Estimates how much memory a model needs, from its config alone."""

import copy
import functools
import json
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger

from vllm_arc.config import additional_config, images, recurrent, stored_bits
from vllm_arc.ops.kv_cache_formats import FORMATS, slot_bytes
from vllm_arc.ops.launch_geometry import K_TILE_SIZE
from vllm_arc.ops.packed_gemm import SCRATCH_BYTES
from vllm_arc.quantization import configs, draft_head
from vllm_arc.quantization.host_weights import EMBEDDING

if TYPE_CHECKING:
    from vllm_arc.quantization.gguf_sizes import Sizes

logger = init_logger(f"vllm.{__name__}")

# Bits per weight of each --quantization scheme, counting a 16-bit scale for each group of 128.
SCHEME_BITS = {"sym_int8": 8.125, "fp8": 8.0, "sym_int4": 4.125}
# The estimate for activations, graphs, the runner's tables and the gaps in torch's allocator,
# without drafts and for steps of up to that many tokens.
_WORKING_BYTES, _WORKING_TOKENS = 896 << 20, 2048
# A checkpoint's tower is taken to be stored as this layer would be.
_TOWER_LAYER = "model.visual.blocks.0.attn.qkv"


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
    draft_bytes: int = 0  # of an MTP layer and its copy of the LM head
    note: str = ""  # why the weights take more than their file does
    embedding_bytes: int = 0  # of an untied embedding table that is on the card
    host_weight_bytes: int = 0  # of the weights that --cpu-offload-gb keeps in host memory
    unread: int = 0  # the part of `other` that a decode step does not read, such as a vision tower
    in_flight: int = 0  # tokens that vLLM's cache holds beyond a sliding window
    overhead_bytes: int = 0  # what the lower bounds leave out, apart from that and _WORKING_BYTES
    moe_layers: int = 0
    unpacking_bytes: int = 0  # the graphs' room for a part of a packed weight in 16 bits

    def with_embedding_on_host(self) -> "Footprint":
        moved = self.host_weight_bytes + self.embedding_bytes
        return replace(self, embedding_bytes=0, host_weight_bytes=moved)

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

    @property
    def step_bytes(self) -> int:
        """Returns the weights that a decode step of one request reads."""
        linear = self.linear - self.experts * (1 - self.top_k / max(self.expert_count, 1))
        matrices = (linear * self.bits + self.head * self.head_bits) / 8
        return int(matrices + 2 * (self.other - self.unread))

    def kv_bytes(self, tokens: int) -> int:
        """Returns the KV cache that one request of `tokens` tokens takes."""
        return sum(size * min(window or tokens, tokens) for size, window in self.caches)

    def bytes_to_serve(self, tokens: int) -> int:
        """Returns an estimate, not a bound, of all that an engine with this context takes."""
        caches = sum(
            size * (1 if window == 1 else min((window or tokens) + self.in_flight, tokens))
            for size, window in self.caches
        )
        # A prefill step also copies one layer's offloaded experts to the card, and the graphs hold
        # a second such copy.
        copies = 2 * self.experts * self.bits / 8 / max(self.moe_layers, 1) if self.offloaded else 0
        working = _WORKING_BYTES + self.unpacking_bytes
        return int(self.weight_bytes + working + caches + self.overhead_bytes + copies)

    def longest_within(self, memory: float, max_length: int) -> int:
        """Returns the longest context that is estimated to fit into `memory` bytes.

        That is `max_length` itself, or else a multiple of 256 tokens, which may be 0.
        """
        if self.bytes_to_serve(max_length) <= memory:
            return max_length
        lengths = range(256, max_length, 256)
        return 256 * bisect_right(lengths, memory, key=self.bytes_to_serve)


def unpacking_bytes(config: VllmConfig) -> int:
    """Returns the graphs' room for unpacking a part of a weight, if any weight may be packed."""
    model = config.model_config
    is_packed = model.quantization or model.is_moe or additional_config.quantize_lm_head(config)
    return 2 * SCRATCH_BYTES if is_packed or config.speculative_config else 0


def _caches(config: VllmConfig) -> Iterator[tuple[int, int | None]]:
    """Yields each layer's entry of `Footprint.caches`."""
    model, text = config.model_config, config.model_config.hf_text_config
    layers = text.num_hidden_layers - (getattr(text, "num_kv_shared_layers", 0) or 0)
    kinds = getattr(text, "layer_types", None) or [None] * layers
    kv_dtype = config.cache_config.cache_dtype
    skipped = set(config.cache_config.kv_cache_dtype_skip_layers)
    states = recurrent.states(config) if recurrent.is_recurrent(model) else None
    for layer, kind in enumerate(kinds[:layers]):
        if states and kind in ("linear_attention", "hybrid"):  # the second has attention too
            yield states.nbytes * (1 + recurrent.speculative_pages(config)), 1
        if kind == "conv":
            yield 2 * (text.conv_L_cache - 1) * text.hidden_size, 1
        if kind in ("linear_attention", "conv", "mlp", "moe"):
            continue
        shape = model.model_arch_config[layer]
        window = None if kind == "full_attention" else model.get_sliding_window()
        if model.use_mla:
            yield 2 * shape.head_size, window
        elif kv_dtype in FORMATS and not skipped & {str(layer), "sliding_window" if window else ""}:
            yield shape.total_num_kv_heads * slot_bytes(kv_dtype, shape.head_size), window
        else:
            yield 4 * shape.total_num_kv_heads * shape.head_size, window


def has_mtp_layer(model: ModelConfig) -> bool:
    keys = "mtp_num_hidden_layers", "num_nextn_predict_layers"
    return any(getattr(model.hf_text_config, key, 0) for key in keys)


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


def _as_stored(model: ModelConfig) -> Footprint | None:
    """Returns the weights' part of the footprint, for the checkpoint as it is and on one card."""
    try:
        skeleton, towers = images.skeleton(model)
    except Exception as error:  # any model's constructor may raise anything
        logger.info("The model's size is not checked before loading: %r", error)
        return None
    tables = {
        id(m.weight): m.weight for m in skeleton.modules() if isinstance(m, torch.nn.Embedding)
    }
    output = getattr(skeleton.get_output_embeddings(), "weight", None)
    head = 0 if output is None or id(output) in tables else output.numel()
    matrices = {
        name.removesuffix(".weight"): p
        for name, p in skeleton.named_parameters()
        if p.dim() > 1 and p is not output and id(p) not in tables
    }
    # Transformers keeps each projection of a layer's experts in one tensor.
    stacks = [n for n, p in matrices.items() if model.is_moe and p.dim() == 3 and "conv" not in n]
    sizes = {name: p.numel() for name, p in matrices.items()}
    linear, experts = sum(sizes.values()), sum(sizes[name] for name in stacks)
    other = sum(p.numel() for p in skeleton.parameters()) - linear - head

    bits = head_bits = 16.0
    if stored := getattr(model.hf_config, "quantization_config", None):
        # A config names an expert's projections as the checkpoint does, one expert at a time.
        names = {n: n.replace(".experts.", ".experts.0.").replace("gate_up", "up") for n in stacks}
        taken = {
            n: size * stored_bits.bits_of(stored, names.get(n, n)) for n, size in sizes.items()
        }
        # `bits` is that of the experts if there are any, and `other` makes up the difference.
        bits = sum(taken[name] for name in stacks or taken) / (experts or linear)
        other += round((sum(taken.values()) - linear * bits) / 16)
        if configs.stores_small_head(stored):
            head_bits = stored_bits.bits_of(stored, "lm_head")
        towers = int(towers * stored_bits.bits_of(stored, _TOWER_LAYER) / 16)
    return Footprint(
        *(linear, head, other + towers, bits, head_bits, ()),
        experts=experts,
        expert_count=len(matrices[stacks[0]]) if stacks else 0,
        top_k=model.get_num_experts_per_tok() if stacks else 0,
        unread=towers + sum(table.numel() for table in tables.values() if table is not output),
        moe_layers=len({name.rpartition(".")[0] for name in stacks}),
    )


def _overhead_bytes(needs: Footprint, config: VllmConfig) -> int:
    """Returns an estimate of `Footprint.overhead_bytes`."""
    model, scheduler = config.model_config, config.scheduler_config
    hidden, drafts = model.get_hidden_size(), config.num_speculative_tokens
    # A quantized row is padded to whole tiles.
    total = (needs.bits < 16) * needs.linear * needs.bits / 8 * (-hidden % K_TILE_SIZE) / hidden
    # A token's activations peak in the MLP. Each draft has its logits in 16 bits and in 32.
    total += max(scheduler.max_num_batched_tokens - _WORKING_TOKENS, 0) * 32 * hidden
    total += scheduler.max_num_seqs * drafts * 6 * model.get_vocab_size()
    if (lora := config.lora_config) and "experts" in (lora.target_modules or ["experts"]):
        # Each slot has both factors of an adapter for each projection of each expert.
        rank = lora.max_expert_lora_rank or lora.max_lora_rank
        projections = 3 * needs.expert_count * needs.moe_layers
        total += lora.max_loras * 2 * rank * (projections * hidden + needs.experts / hidden)
    if model.is_hybrid and config.cache_config.enable_prefix_caching:
        # A request then has another copy of its recurrent states, but not of the drafts' pages.
        states = sum(size for size, window in needs.caches if window == 1)
        total += states / (1 + recurrent.speculative_pages(config) if drafts else 1)
    return int(total)


# Building a skeleton takes up to a second, and the search for settings that fit asks many times.
_counted: dict[str, Footprint | None] = {}


def _unsharded_footprint(config: VllmConfig) -> Footprint | None:
    model = config.model_config
    facts = model.hf_config.to_dict(), model.supports_multimodal_inputs, model.attn_type
    if (key := json.dumps(facts, default=str)) not in _counted:
        _counted[key] = _as_stored(model)
    if (needs := _counted[key]) is None:
        return None
    bits, head_bits = needs.bits, needs.head_bits
    scheme = None if getattr(model.hf_config, "quantization_config", None) else model.quantization
    if scheme:
        bits = SCHEME_BITS.get(scheme, 4)  # any other method has its settings in a side file
    scheme = scheme or additional_config.saved_scheme(config)
    if head_bits == 16 and additional_config.quantize_lm_head(config):
        head_bits = SCHEME_BITS.get(scheme or "", SCHEME_BITS["sym_int8"])
    elif scheme in SCHEME_BITS and additional_config.int8_head_by_default(config):
        head_bits = SCHEME_BITS["sym_int8"]
    caches = () if model.attn_type == "encoder_only" else tuple(_caches(config))
    if model.is_encoder_decoder:
        # Only the decoder's layers have caches. Each also holds the whole of the encoder's output.
        (size, _), text = caches[0], model.hf_config
        caches = ((size, None), (size * text.max_source_positions, 1)) * text.decoder_layers
    if getattr(config.speculative_config, "method", None) == "mtp" and has_mtp_layer(model):
        caches += (next(cache for cache in caches if cache[1] != 1),)  # its one layer attends
    hidden = model.get_hidden_size()
    is_untied = needs.head or model.runner_type == "pooling"
    needs = replace(
        needs,
        embedding_bytes=2 * model.get_vocab_size() * hidden if is_untied else 0,
        head=0 if model.runner_type == "pooling" else needs.head,
        bits=bits,
        head_bits=head_bits,
        caches=caches,
        draft_bytes=_draft_bytes(config, needs.linear, bits, head_bits),
        in_flight=config.max_in_flight_tokens,
        unpacking_bytes=unpacking_bytes(config),
    )
    needs = replace(needs, overhead_bytes=_overhead_bytes(needs, config))
    if not needs.experts:
        return needs
    offload = additional_config.offload(config)
    return replace(
        needs,
        offloaded=min(offload.layers / needs.moe_layers, 1),
        resident=offload.resident_in(0, needs.expert_count, needs.top_k) or 0,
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
    added, caches = int(weights * bits / 16), (*needs.caches, *_caches(own))
    return replace(needs, other=needs.other + added, unread=needs.unread + added, caches=caches)


@functools.lru_cache(1)
def _gguf_sizes(path: Path, *version: int) -> "Sizes":
    from vllm_arc.gguf import dialects
    from vllm_arc.quantization.gguf_sizes import sizes_of

    return sizes_of(dialects.read(path))


def _with_gguf_sizes(needs: Footprint, path: Path) -> Footprint:
    """Takes the sizes from the file, whose types differ from tensor to tensor. `bits` becomes that
    of the experts if there are any, and `other` counts all the rest in units of 16 bits."""
    status = path.stat()
    sizes = _gguf_sizes(path, status.st_size, status.st_mtime_ns)
    bits = 8 * sizes.experts / needs.experts if needs.experts else 0
    other = int(sizes.on_card - sizes.experts) // 2
    table = needs.embedding_bytes and int(sizes.token_table)
    needs = replace(needs, embedding_bytes=table, unread=table // 2)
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
    """Returns one rank's footprint, or None for a model that Transformers cannot build."""
    model, parallel = config.model_config, config.parallel_config
    if (whole := _unsharded_footprint(config)) is None:
        return None
    if model.quantization == "gguf":
        whole = _with_gguf_sizes(whole, Path(model.hf_config.gguf_path))
    whole = _with_drafter(whole, config)
    ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
    experts = whole.experts // ranks // parallel.data_parallel_size
    # A KV head is not split, so some ranks hold the same one.
    heads = 1 if model.use_mla else model.get_total_num_kv_heads()
    kv_ranks = min(parallel.tensor_parallel_size, heads) * parallel.pipeline_parallel_size
    own = replace(
        whole,
        linear=(whole.linear - whole.experts) // ranks + experts,
        experts=experts,
        head=whole.head // ranks,
        other=whole.other // ranks,
        draft_bytes=whole.draft_bytes // ranks,
        caches=tuple((size // (ranks if w == 1 else kv_ranks), w) for size, w in whole.caches),
        unread=whole.unread // ranks,
        overhead_bytes=whole.overhead_bytes // ranks,
        embedding_bytes=whole.embedding_bytes // ranks,
    )
    return _with_weight_offload(own, config)
