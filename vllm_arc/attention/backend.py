"""Our attention backend, with its per-step metadata and its per-layer implementation."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from vllm_arc.device import current_device
from vllm_arc.ops import attention, kv_cache_formats
from vllm_arc.ops.encoder_attention import encoder_attention
from vllm_arc.ops.qk_norm_rope import transform_queries, write_packed
from vllm_arc.ops.span_attention import Span, Spans


@dataclass  # without slots, because vLLM's chunked local attention adds an attribute
class ArcAttentionMetadata:
    batch: attention.RaggedBatch
    causal: bool
    # For MLA, and only if some sequence prefills: each one's q_len, and a bound on its kv_len.
    lengths: list[tuple[int, int]] | None = None
    plans: dict[object, Any] = field(default_factory=dict)  # made by one MLA layer for the others
    spans: Spans | None = None  # of the images whose tokens attend to each other
    # For cross-attention, vLLM sets the slots of the encoder's outputs that are new in this step.
    slot_mapping: torch.Tensor | None = None


def _image_spans(step: CommonAttentionMetadata) -> Iterator[Span]:
    """Yields the step's part of each bidirectional span. No step ends within one (scheduler.py)."""
    starts, kv_lens = step.query_start_loc_cpu.tolist(), step.seq_lens_cpu_upper_bound.tolist()
    for request, ranges in step.mm_req_doc_ranges.items():
        # The bound is exact while a request prefills, and after that no span is left.
        to_row = starts[request + 1] - kv_lens[request]
        for first, last in ranges:
            first_row = max(first + to_row, starts[request])
            if first_row < last + to_row < starts[request + 1]:
                yield Span(request, first_row, last + 1 + to_row - first_row, last + 1)


class ArcMetadataBuilder(AttentionMetadataBuilder):
    supports_draft_decode_metadata_update = True

    def update_draft_decode_metadata(self, metadata: ArcAttentionMetadata) -> None:
        """Does nothing, since a decode's metadata only has views of the drafter's buffers."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._init_reorder_batch_threshold(1)
        # The most tokens of a request that decodes. A separate draft model's pass has one more.
        drafts = self.vllm_config.speculative_config
        extra = drafts.max_num_new_slots_for_drafting if drafts else 0
        self._decode_tokens = 1 + self.vllm_config.num_speculative_tokens + extra

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> ArcAttentionMetadata:
        step = common_attn_metadata
        if not isinstance(step.causal, bool):
            raise ValueError("vllm-arc's attention cannot mix causal and non-causal requests.")
        # vLLM puts the requests that decode or verify drafts first.
        decodes = requests = step.num_reqs
        tokens, most = step.max_query_len, self._decode_tokens
        if tokens > most:
            lengths = step.query_start_loc_cpu[: requests + 1].diff().tolist()
            leading = list(takewhile(lambda length: length <= most, lengths))
            decodes, tokens = len(leading), max(leading, default=1)
        batch = attention.RaggedBatch(
            kv_lens=step.seq_lens[:requests],
            cu_q_lens=step.query_start_loc[: requests + 1],
            page_table=step.block_table_tensor,
            decodes=decodes,
            decode_tokens=max(int(tokens), 1),  # chunked local attention counts in NumPy
            longest=int(step.max_seq_len),
        )
        has_images = step.max_query_len > 1 and any((step.mm_req_doc_ranges or {}).values())
        if has_images and (spans := list(_image_spans(step))):
            return ArcAttentionMetadata(batch, step.causal, spans=Spans(batch, spans))
        if decodes == requests or not self.vllm_config.model_config.use_mla:
            return ArcAttentionMetadata(batch, step.causal)
        bounds = step.seq_lens_cpu_upper_bound
        kv_lens = [step.max_seq_len] * requests if bounds is None else bounds[:requests].tolist()
        return ArcAttentionMetadata(batch, step.causal, list(zip(lengths, kv_lens, strict=True)))


class ArcAttentionImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **options: object,
    ) -> None:
        if unknown := [name for name, value in options.items() if value]:
            raise ValueError(
                f"vllm-arc's attention does not serve this model's {', '.join(unknown)}. Where "
                "Triton works, try --attention-backend TRITON_ATTN."
            )
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads or num_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.kv_format = None
        if kv_cache_dtype in kv_cache_formats.FORMATS:
            self.kv_format = kv_cache_formats.KVCacheFormat(kv_cache_dtype, head_size)
        self.sinks = sinks
        self.is_encoder = attn_type == AttentionType.ENCODER_ONLY
        self.sees_spans = True  # whether an image's tokens attend to each other in this layer
        self._alibi_slopes = alibi_slopes
        self._scoring = attention.Scoring(
            self.scale, window=sliding_window, soft_cap=logits_soft_cap or None
        )

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        def per_head(values: torch.Tensor | list[float] | None) -> torch.Tensor | None:
            where = current_device().torch_device
            return None if values is None else torch.as_tensor(values).detach().float().to(where)

        self._scoring = replace(
            self._scoring, sinks=per_head(self.sinks), alibi_slopes=per_head(self._alibi_slopes)
        )

    def do_kv_cache_update(
        self,
        layer: torch.nn.Module,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if self.is_encoder:
            return
        if self.kv_format:
            write_packed(kv_cache, key, value, slot_mapping, self.kv_format)
        else:
            attention.write_cache(kv_cache, key, value, slot_mapping)

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: ArcAttentionMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if attn_metadata is None:  # vLLM's profiling run has no KV cache yet
            return output.zero_()
        if self.is_encoder:
            starts, scoring = attn_metadata.batch.cu_q_lens, replace(self._scoring, causal=False)
            return output.copy_(encoder_attention(query, key, value, None, starts, scoring))
        if self.kv_format:
            query = transform_queries(kv_cache, query, self.kv_format)
        self.attend(output, query, kv_cache, attn_metadata)
        return output

    def attend(
        self,
        out: torch.Tensor,
        queries: torch.Tensor,
        cache: torch.Tensor,
        step: ArcAttentionMetadata,
        gates: torch.Tensor | None = None,
    ) -> None:
        """Fills `out` with the attention of `queries` [tokens, heads, head_size] to the cache.

        For a quantized cache the queries must be transformed already. `gates` has their shape, and
        its sigmoid multiplies the result.
        """
        attention.ragged_paged_attention(
            out, queries, cache, step.batch, self.scoring(step), gates, self.kv_format
        )
        if step.spans and self.sees_spans:
            step.spans.attend(out, queries, cache, self._scoring, gates, self.kv_format)

    def scoring(self, step: ArcAttentionMetadata) -> attention.Scoring:
        return self._scoring if step.causal else replace(self._scoring, causal=False)


class ArcAttentionBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *kv_cache_formats.FORMATS]

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        name = spec.kv_quant_mode.name.lower()
        if name not in kv_cache_formats.FORMATS:  # FP8 stores no scales, so vLLM's size is right
            return spec
        return replace(spec, state_content_bytes=kv_cache_formats.slot_bytes(name, spec.head_size))

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[ArcAttentionImpl]:
        return ArcAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[ArcMetadataBuilder]:
        return ArcMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[MultipleOf]:
        return [MultipleOf(attention.PAGE_MULTIPLE)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(attention.HEAD_SIZES)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        # Each head's part of a page is contiguous, so it is fetched in whole cache lines.
        return (KVCacheLayout.LBHNC, KVCacheLayout.BLHNC)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type != AttentionType.ENCODER  # a tower has MMEncoderAttention instead
