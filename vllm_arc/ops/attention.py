"""Ragged paged attention and the KV cache write.

T is the number of tokens, S the number of sequences and D the head size. The cache is [pages,
kv_heads, page_size, 2 * D] with any strides, K before V. For MLA it is [pages, 1, page_size, D],
where one vector is both key and value. For a quantized cache, see kv_cache_formats.py.
Prefill also takes values of a size V below D, in a cache of [pages, kv_heads, page_size, D + V].
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch

from vllm_arc.device import current_device
from vllm_arc.device.manifest import catalog_facts
from vllm_arc.ops import attention_geometry, choices, launch_geometry
from vllm_arc.ops.arrivals import MAX_COUNTERS, arrival_counters
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.kv_cache_formats import KVCacheFormat, plain_arguments
from vllm_arc.ops.launch_geometry import ceil_div, divider
from vllm_arc.ops.tensors import aligned, is_aligned

# A head runs on the kernel of the first of these sizes that holds it.
KERNEL_HEAD_SIZES = tuple(catalog_facts().head_sizes)
HEAD_SIZES = range(32, KERNEL_HEAD_SIZES[-1] + 1, 8)
_KERNEL_HEAD = {d: next(k for k in KERNEL_HEAD_SIZES if k >= d) for d in HEAD_SIZES}
MLA_HEAD_SIZE = catalog_facts().mla_head_size  # the largest latent vector, RoPE part included
_NARROW_HEAD, _NARROW_VALUES = catalog_facts().narrow_sizes
PAGE_MULTIPLE = 16


@dataclass(frozen=True, slots=True)
class RaggedBatch:
    """Describes a batch's sequences. The first `decodes` have at most `decode_tokens` queries each,
    and the rest any number. A padding sequence has no queries, and prefill skips a sequence that
    has fewer keys than queries."""

    kv_lens: torch.Tensor  # int32 [S], new tokens included
    cu_q_lens: torch.Tensor  # int32 [S + 1]
    page_table: torch.Tensor  # int32 [S, pages per sequence]
    decodes: int
    decode_tokens: int = 1  # more than one when draft tokens are verified
    longest: int | None = None  # an upper bound on kv_lens, which only saves launches in prefill


@dataclass(frozen=True, slots=True)
class Scoring:
    """Scores are scaled, soft-capped, given their ALiBi bias and masked, in that order."""

    scale: float
    causal: bool = True
    window: int | None = None  # a query sees keys that are less than this far away
    soft_cap: float | None = None
    sinks: torch.Tensor | None = (
        None  # float32 [heads]: an extra logit in the softmax, with no value
    )
    alibi_slopes: torch.Tensor | None = None  # float32 [heads]

    def __post_init__(self) -> None:
        for name in ("scale", "window", "soft_cap"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"Attention's {name} must be positive, not {value}.")


def _phase_kernels(
    dtype: torch.dtype, head_size: int, mla: bool, kv_format: KVCacheFormat | None
) -> tuple[str, str]:
    """Returns the names of the prefill kernel and the decode kernel."""
    if kv_format:
        prefill, decode, head = "packed_prefill", "packed_decode", kv_format.kernel_head
    else:
        prefill, decode = "prefill", "decode"
        head = MLA_HEAD_SIZE if mla else _KERNEL_HEAD[head_size]
    return instance_name(prefill, dtype, head=head), instance_name(decode, dtype, head=head)


def prefill_kernel(dtype: torch.dtype, head_size: int, value_size: int) -> str | None:
    """Returns the prefill kernel for 16-bit keys and values of these sizes, if there is one."""
    if head_size not in _KERNEL_HEAD or value_size not in _KERNEL_HEAD or value_size > head_size:
        return None
    if value_size == head_size:
        return instance_name("prefill", dtype, head=_KERNEL_HEAD[head_size])
    fits = head_size <= _NARROW_HEAD and value_size <= _NARROW_VALUES
    return instance_name("narrow_prefill", dtype, head=_NARROW_HEAD) if fits else None


def kernel_names(
    dtype: torch.dtype, head_size: int, mla: bool = False, kv_format: KVCacheFormat | None = None
) -> list[str]:
    """Returns the kernels of an attention layer: prefill, decode, split merge and cache write."""
    phases = _phase_kernels(dtype, head_size, mla, kv_format)
    writer = "packed_qk_norm_rope_kv_write" if kv_format else "write_cache"
    return [*phases, instance_name("merge_splits", dtype), instance_name(writer, dtype)]


def check_cache(cache: torch.Tensor, head_size: int, value_size: int | None = None) -> None:
    """Raises ValueError unless the kernels can use this 16-bit cache for that head size."""
    _, _, page_size, content = cache.shape
    wanted = head_size + (value_size or head_size)
    if head_size not in _KERNEL_HEAD:
        raise ValueError(
            f"Head size {head_size} is not a multiple of 8 from 32 to {HEAD_SIZES[-1]}."
        )
    if content != wanted or page_size % PAGE_MULTIPLE:
        raise ValueError(
            f"The cache must be [pages, kv_heads, a multiple of {PAGE_MULTIPLE}, {wanted}], "
            f"not {list(cache.shape)}."
        )
    # 2D block loads need each head of each page to start on a cache line.
    if not is_aligned(cache) or cache.data_ptr() % 64 or (cache.stride(0) | cache.stride(1)) % 32:
        raise ValueError("The cache's pages and heads must start on multiples of 64 bytes.")


def write_cache(
    cache: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, slots: torch.Tensor
) -> None:
    """Stores keys and values [T, kv_heads, D] at `slots` (int64 [at most T]). A token whose slot is
    negative is skipped."""
    tokens, kv_heads, head_size = keys.shape
    check_cache(cache, head_size)
    if values.shape != keys.shape or kv_heads != cache.shape[1] or slots.shape[0] > tokens:
        raise ValueError(
            f"Keys {list(keys.shape)}, values {list(values.shape)} and {slots.shape[0]} slots do "
            f"not fit a cache of {list(cache.shape)}."
        )
    device = current_device()
    keys, values = aligned(keys), aligned(values)
    device.kernels[instance_name("write_cache", cache.dtype)].launch(
        slots.shape[0],
        launch_geometry.group_threads(
            device.card, device.manifest.subgroup_size, kv_heads * head_size // 8
        ),
        cache=cache,
        keys=keys,
        values=values,
        slots=slots.contiguous(),
        key_token_stride=keys.stride(0),
        key_head_stride=keys.stride(1),
        value_token_stride=values.stride(0),
        value_head_stride=values.stride(1),
        page_stride=cache.stride(0),
        kv_head_stride=cache.stride(1),
        slot_stride=cache.stride(2),
        page_size=cache.shape[2],
        kv_heads=kv_heads,
        head_size=head_size,
    )


def _check(
    out: torch.Tensor,
    queries: torch.Tensor,
    cache: torch.Tensor,
    batch: RaggedBatch,
    scoring: Scoring,
    kv_format: KVCacheFormat | None,
) -> None:
    _, heads, head_size = queries.shape
    mla = cache.shape[3] == head_size <= MLA_HEAD_SIZE and head_size % 16 == 0
    value_size = out.shape[-1]
    if value_size != head_size:
        if kv_format or batch.decodes or not prefill_kernel(out.dtype, head_size, value_size):
            raise ValueError(
                f"An output of {value_size} does not fit queries of {head_size}. It may be "
                f"narrower only in prefill over a 16-bit cache, up to {_NARROW_VALUES} for "
                f"queries of up to {_NARROW_HEAD}."
            )
        check_cache(cache, head_size, value_size)
    elif kv_format is None:
        check_cache(cache, head_size // 2 if mla else head_size)
    elif kv_format.head_size != head_size:
        raise ValueError(f"Queries of {head_size} do not fit keys of {kv_format.head_size}.")
    if heads % cache.shape[1]:
        raise ValueError(f"{heads} query heads cannot share {cache.shape[1]} KV heads evenly.")
    if out.shape[:-1] != queries.shape[:-1] or out.stride(1) != value_size or not is_aligned(out):
        raise ValueError("The output must have the queries' shape, and aligned, dense rows.")
    sequences = batch.kv_lens.shape[0]
    if not (
        batch.cu_q_lens.shape[0] == sequences + 1
        and batch.page_table.shape[0] >= sequences >= batch.decodes >= 0
        and batch.page_table.stride(1) == batch.kv_lens.stride(0) == batch.cu_q_lens.stride(0) == 1
    ):
        raise ValueError("kv_lens, cu_q_lens, page_table and decodes do not describe one batch.")
    for per_head in (scoring.sinks, scoring.alibi_slopes):
        if per_head is not None and (per_head.shape != (heads,) or not per_head.is_contiguous()):
            raise ValueError(f"Sinks and ALiBi slopes need one value for each of {heads} heads.")


@choices.tunable
def ragged_paged_attention(
    out: torch.Tensor,
    queries: torch.Tensor,
    cache: torch.Tensor,
    batch: RaggedBatch,
    scoring: Scoring,
    gates: torch.Tensor | None = None,
    kv_format: KVCacheFormat | None = None,
    merges_itself: bool | None = None,
) -> None:
    """Fills `out` with the attention of queries [T, heads, D] over a cache that already holds their
    own keys and values.

    Query t of a sequence has position kv_len - q_len + t. Slots from kv_len on, and pages wholly
    before the window, may hold anything. Rows of `out` that belong to no sequence are left alone.
    With `gates`, of the queries' shape, the output is multiplied by their sigmoid. With a
    `kv_format`, the queries must come from qk_norm_rope_kv_write() or transform_queries().
    `merges_itself` overrides attention_geometry.decode_merges_itself(), to check either way.
    """
    _check(out, queries, cache, batch, scoring, kv_format)
    if gates is not None and not gates.shape == queries.shape == out.shape:
        raise ValueError(
            f"Gates of {list(gates.shape)} do not fit queries of {list(queries.shape)}."
        )
    device = current_device()
    tokens, heads, head_size = queries.shape
    _, kv_heads, page_size, content = cache.shape
    prefill, decode = _phase_kernels(queries.dtype, head_size, content == head_size, kv_format)
    if out.shape[2] < head_size:
        prefill = instance_name("narrow_prefill", queries.dtype, head=_NARROW_HEAD)
    cache_arguments = kv_format.arguments(cache) if kv_format else plain_arguments(cache)
    sequences, decodes, group = batch.kv_lens.shape[0], batch.decodes, heads // kv_heads
    chosen_splits = 0
    if device.choices:
        context = min(batch.page_table.shape[1] * page_size, scoring.window or 1 << 31)
        sizes = heads, kv_heads, head_size, page_size, 1 << (context - 1).bit_length()
        look_up = partial(choices.look_up, device, variant=kv_format.name if kv_format else None)
        if choice := look_up("prefill", prefill, 0, *sizes):
            prefill = choice.kernel
        if decodes and (choice := look_up("decode", decode, decodes, *sizes, batch.decode_tokens)):
            decode, chosen_splits = choice.kernel, choice.splits
    lanes = device.manifest.subgroup_size
    queries, gates = aligned(queries), None if gates is None else aligned(gates)
    shared = {
        "out": out,
        "kv_lens": batch.kv_lens,
        "cu_q_lens": batch.cu_q_lens,
        "sinks": scoring.sinks,
        "out_token_stride": out.stride(0),
        "gates": gates,
        "gate_token_stride": 0 if gates is None else gates.stride(0),
        "gate_head_stride": 0 if gates is None else gates.stride(1),
        "head_size": head_size,
        "window": scoring.window or 0,
    }

    def launch(name: str, blocks: int, keys: int, **work: object) -> None:
        """Launches in parts that the driver will not time out. A work-group sees at most `keys`."""
        kernel, groups = device.kernels[name], blocks * kv_heads
        operations = 4 * tiling(name)[1] * keys * kernel.constants["head"]
        max_groups = attention_geometry.groups_per_launch(
            device.card, device.manifest.target, operations
        )
        for first in range(0, groups, max_groups):
            kernel.launch(
                min(groups - first, max_groups),
                attention_geometry.attention_subgroups(kernel.constants) * lanes,
                first_group=first,
                queries=queries,
                page_table=batch.page_table,
                alibi_slopes=scoring.alibi_slopes,
                query_token_stride=queries.stride(0),
                query_head_stride=queries.stride(1),
                page_stride=cache.stride(0),
                kv_head_stride=cache.stride(1),
                table_stride=batch.page_table.stride(0),
                by_kv_heads=divider(kv_heads),
                by_group=divider(group),
                slot_stride=cache.stride(2),
                page_blocks=page_size // 16,
                page_reciprocal=ceil_div(1 << 31, page_size // 16),
                kv_heads=kv_heads,
                group=group,
                causal=scoring.causal,
                scale=scoring.scale * (kv_format.key_scale if kv_format else 1),
                soft_cap=scoring.soft_cap or 0.0,
                **cache_arguments,
                **shared,
                **work,
            )

    def tiling(name: str) -> tuple[Mapping[str, int], int]:
        """Returns the kernel's constants, and the (token, head) queries that a work-group takes."""
        c = device.kernels[name].constants
        return c, c.get("teams", 1) * c["tiles"] * device.manifest.tile_columns

    keys = batch.page_table.shape[1] * page_size
    if decodes < sequences:
        _, columns = tiling(prefill)
        blocks = tokens * group // columns + sequences - decodes
        launch(
            prefill,
            blocks,
            min(batch.longest or keys, 2 * (scoring.window or keys) + columns),
            all_groups=blocks * kv_heads,
            value_size=out.shape[2],
            first_sequence=decodes,
            end_sequence=sequences,
        )
    if decodes == 0:
        return
    constants, columns = tiling(decode)
    sequence_blocks = ceil_div(batch.decode_tokens * group, columns)
    blocks, slots = decodes * sequence_blocks, decodes * batch.decode_tokens
    if scoring.window:
        keys = min(keys, scoring.window + 15 + batch.decode_tokens)
    units = blocks * kv_heads
    splits, wanted = attention_geometry.decode_splits(
        device.card, constants, units, keys, chosen_splits
    )
    shortest = attention_geometry.shortest_split(device.card, constants, units, wanted)
    partials = None
    if splits > 1:
        partials = out.new_empty((slots, heads, splits, head_size + 4), dtype=torch.float32)
    if merges_itself is None:
        merges_itself = attention_geometry.decode_merges_itself(wanted, shortest)
    merges_itself = merges_itself and units <= MAX_COUNTERS
    split = {"partials": partials, "splits": splits, "wanted_splits": wanted}
    split |= {"shortest_bits": shortest.bit_length() - 1, "decode_tokens": batch.decode_tokens}
    launch(
        decode,
        blocks * splits,
        ceil_div(keys, splits),
        table_columns=batch.page_table.shape[1],
        sequences=decodes,
        by_blocks=divider(sequence_blocks),
        by_sequences=divider(decodes),
        arrivals=arrival_counters(device) if merges_itself else None,
        **split,
    )
    if splits > 1 and not merges_itself:
        merge = device.kernels[instance_name("merge_splits", queries.dtype)]
        subgroups = min(ceil_div(wanted, merge.constants["batch"]), merge.constants["subgroups"])
        strips = ceil_div(head_size, 4 * lanes)
        merge.launch(
            slots * heads * strips,
            subgroups * lanes,
            by_strips=divider(strips),
            by_heads=divider(heads),
            by_decode_tokens=divider(batch.decode_tokens),
            heads=heads,
            step_keys=constants["keys"],
            **shared,
            **split,
        )
