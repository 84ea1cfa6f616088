"""Multi-head latent attention (MLA) over a cache of latent vectors, in its two forms.

The absorbed form applies the key half of `kv_b_proj` to the queries and its value half to the
result, and attends to the cache as it is. The decompressed form expands the cache into each head's
keys and values in scratch memory. That costs a GEMM over the whole context, but at DeepSeek's sizes
a query and a key then take 320 multiply-adds for each head, where they took 1,152.

T is the number of tokens. `plain` [T, heads, nope] and `rotated` [T, heads, rope] are the two parts
of the queries, and the cache is [pages, 1, page_size, rank + rope].
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.ops.attention import RaggedBatch, Scoring, prefill_kernel, ragged_paged_attention
from vllm_arc.ops.launch_geometry import ceil_div

Lengths = Sequence[tuple[int, int]]  # each sequence's q_len, and an upper bound on its kv_len

_MOST_SCRATCH_BYTES = 256 << 20
# Costs are in multiply-adds of the attention kernels. The library's GEMM runs about twice as fast.
_GEMM_COST = 0.5
_BOTH_FORMS_COST = 1e9  # the launches that a batch adds if it uses both forms


@dataclass(frozen=True)
class MLASizes:
    heads: int  # of this rank
    rank: int  # of the latent vector, without its rotated key
    nope: int  # of the part of a query or key that RoPE leaves alone
    rope: int
    value: int

    @property
    def latent(self) -> int:
        return self.rank + self.rope

    @property
    def key(self) -> int:
        return self.nope + self.rope

    @property
    def pitch(self) -> int:
        """The size of a head's decompressed key and value, padded to whole cache lines."""
        return ceil_div(self.key + self.value, 32) * 32

    def scratch_size(self, keys: int, heads: int) -> int:
        """Returns the elements that `keys` take, both as latents and decompressed for `heads`."""
        return keys * (self.latent + heads * self.pitch)


class MLAWeights:
    """Holds `kv_b_proj` as one matrix that serves both forms."""

    def __init__(self, sizes: MLASizes, weight: Tensor) -> None:
        """`weight` is kv_b_proj's [heads * (nope + value), rank]."""
        self.sizes = sizes
        keys, values = weight.unflatten(0, (sizes.heads, -1)).split([sizes.nope, sizes.value], 1)
        # It maps a cached vector to each head's key and value. An identity block passes the rotated
        # key through exactly, so that one GEMM writes pages that attention can read.
        self.matrix = weight.new_zeros((sizes.heads, sizes.pitch, sizes.latent))
        self.matrix[:, sizes.nope : sizes.key, sizes.rank :].diagonal(dim1=1, dim2=2).fill_(1)
        self.keys = self.matrix[:, : sizes.nope, : sizes.rank].copy_(keys)
        self.values = self.matrix[:, sizes.key : sizes.key + sizes.value, : sizes.rank]
        self.values.copy_(values)

    def absorb(self, plain: Tensor, rotated: Tensor) -> Tensor:
        """Returns the queries [T, heads, rank + rope] that attend to the cache as it is."""
        return torch.cat([torch.bmm(plain.transpose(0, 1), self.keys).transpose(0, 1), rotated], 2)

    def values_of(self, mixed: Tensor) -> Tensor:
        """Maps the result of those queries to [T, heads, value], which is not contiguous."""
        latents = mixed[..., : self.sizes.rank].transpose(0, 1)
        return torch.bmm(latents, self.values.mT).transpose(0, 1)


class AdaptedMLAWeights(MLAWeights):
    """Adds each token's LoRA adapter to `kv_b_proj`, in the absorbed form only."""

    def __init__(
        self, sizes: MLASizes, weight: Tensor, a: Tensor, b: Tensor, lora_indices: Tensor
    ) -> None:
        """The slots are `a` [adapters, r, rank] and `b` [adapters, heads * (nope + value), r]."""
        super().__init__(sizes, weight)
        self._a, self._lora_indices = a, lora_indices
        self._b = b.unflatten(1, (sizes.heads, -1)).split([sizes.nope, sizes.value], 2)

    def _own(self, shrunk: Tensor) -> Tensor:
        """Zeroes all but each token's own adapter in [T, heads, adapters, r]."""
        slots = torch.arange(len(self._a), device=shrunk.device)
        return shrunk.where(
            self._lora_indices[: len(shrunk), None, None, None] == slots[:, None], 0
        )

    def absorb(self, plain: Tensor, rotated: Tensor) -> Tensor:
        queries = super().absorb(plain, rotated)
        shrunk = self._own(torch.einsum("thn,shnr->thsr", plain, self._b[0]))
        queries[..., : self.sizes.rank] += torch.einsum("thsr,src->thc", shrunk, self._a)
        return queries

    def values_of(self, mixed: Tensor) -> Tensor:
        shrunk = self._own(torch.einsum("thc,src->thsr", mixed[..., : self.sizes.rank], self._a))
        return super().values_of(mixed) + torch.einsum("thsr,shvr->thv", shrunk, self._b[1])


def scratch_size(sizes: MLASizes, dtype: torch.dtype, keys: int) -> int:
    """Returns the elements of scratch memory for contexts of up to `keys`, or 0 if no kernel takes
    the decompressed heads."""
    if prefill_kernel(dtype, sizes.key, sizes.value) is None:
        return 0
    return min(sizes.scratch_size(keys, sizes.heads), _MOST_SCRATCH_BYTES // dtype.itemsize)


@dataclass(frozen=True)
class Group:
    """Neighbouring sequences whose keys and values are in the scratch memory together."""

    tokens: slice
    pages: Tensor  # int32: the cache's pages of all the sequences, in order
    batch: RaggedBatch  # over those tokens, and over the pages in that order
    heads: int  # how many are decompressed at a time


@dataclass(frozen=True)
class Plan:
    """Divides a batch between the two forms. It serves every layer of a step."""

    absorbed: RaggedBatch | None  # the leading sequences
    absorbed_tokens: int
    groups: list[Group]  # the others
    scratch: int  # in elements


def first_decompressed(
    sizes: MLASizes, lengths: Lengths, decodes: int, page_size: int, scratch: int
) -> int:
    """Returns the first sequence to decompress, or the number of sequences if none is worth it.

    vLLM sorts a batch by query length, so one cut separates the forms well.
    """
    best, most, saved = len(lengths), 0.0, 0.0
    for first in reversed(range(decodes, len(lengths))):
        q_len, kv_len = lengths[first]
        if sizes.scratch_size(ceil_div(kv_len, page_size) * page_size, 1) > scratch:
            break
        pairs = q_len * (kv_len - q_len / 2)
        gemms = (
            q_len * sizes.rank * (sizes.nope + sizes.value) - kv_len * sizes.latent * sizes.pitch
        )
        saved += sizes.heads * (pairs * (2 * sizes.latent - sizes.pitch) + _GEMM_COST * gemms)
        if (net := saved - (_BOTH_FORMS_COST if first else 0)) > most:
            best, most = first, net
    return best


def _runs(counts: Sequence[int], first: int, room: int) -> Iterator[tuple[int, int]]:
    """Yields (start, end) of runs from `first` on whose counts add up to at most `room`. A count
    above that is a run by itself."""
    start, total = first, 0
    for index in range(first, len(counts)):
        if total and counts[index] and total + counts[index] > room:
            yield start, index
            start, total = index, 0
        total += counts[index]
    if total:
        yield start, len(counts)


def plan(
    sizes: MLASizes,
    batch: RaggedBatch,
    lengths: Lengths,
    page_size: int,
    scratch: int,
    first: int | None = None,
) -> Plan:
    """Plans to decompress the sequences from `first` on, which by default is where that pays,
    within `scratch` elements."""
    if first is None:
        first = first_decompressed(sizes, lengths, batch.decodes, page_size, scratch)
    starts = [0, *accumulate(q_len for q_len, _ in lengths)]
    width = batch.page_table.shape[1]
    counts = [min(ceil_div(kv_len, page_size), width) * bool(q_len) for q_len, kv_len in lengths]
    groups = []
    for start, end in _runs(counts, first, scratch // sizes.scratch_size(page_size, sizes.heads)):
        *offsets, total = accumulate(counts[start:end], initial=0)
        longest = max(counts[start:end])
        most_heads = (scratch // (total * page_size) - sizes.latent) // sizes.pitch
        if most_heads < 1:
            raise ValueError(f"{total} pages do not fit {scratch} elements of scratch memory.")
        numbers = torch.arange(total + longest, dtype=torch.int32, device=batch.kv_lens.device)
        own = RaggedBatch(
            batch.kv_lens[start:end],
            batch.cu_q_lens[start : end + 1] - starts[start],
            torch.stack([numbers[offset : offset + longest] for offset in offsets]),
            decodes=0,
        )
        pages = torch.cat([batch.page_table[s, : counts[s]] for s in range(start, end)])
        heads = ceil_div(sizes.heads, ceil_div(sizes.heads, most_heads))  # in equal passes
        groups.append(Group(slice(starts[start], starts[end]), pages, own, heads))
    leading = replace(batch, kv_lens=batch.kv_lens[:first], cu_q_lens=batch.cu_q_lens[: first + 1])
    return Plan(leading if starts[first] else None, starts[first], groups, scratch)


def _decompressed(
    out: Tensor,
    queries: Tensor,
    cache: Tensor,
    weights: MLAWeights,
    group: Group,
    scoring: Scoring,
    scratch: Tensor,
) -> None:
    """Slots past a sequence's end may hold NaN. It stays in their rows, which attention masks."""
    sizes, pages, page_size = weights.sizes, len(group.pages), cache.shape[2]
    keys = pages * page_size
    latents = scratch[: keys * sizes.latent].view(pages, page_size, -1)
    torch.index_select(cache[:, 0], 0, group.pages, out=latents)
    for first in range(0, sizes.heads, group.heads):
        heads = slice(first, first + group.heads)
        matrix = weights.matrix[heads].flatten(0, 1)
        expanded = scratch[latents.numel() :][: keys * len(matrix)].view(keys, -1)
        current_device().matmul(latents.flatten(0, 1), matrix, None, expanded)
        paged = expanded.view(pages, page_size, -1, sizes.pitch).transpose(1, 2)
        paged = paged[..., : sizes.key + sizes.value]
        ragged_paged_attention(out[:, heads], queries[:, heads], paged, group.batch, scoring)


def latent_attention(
    out: Tensor,
    plain: Tensor,
    rotated: Tensor,
    cache: Tensor,
    weights: MLAWeights,
    planned: Plan,
    scoring: Scoring,
) -> None:
    """Fills `out` [T, heads, value] with the attention over a cache that already holds the tokens'
    own vectors. Rows that belong to no sequence are left alone."""
    if planned.absorbed:
        tokens = slice(planned.absorbed_tokens)
        queries = weights.absorb(plain[tokens], rotated[tokens])
        mixed = torch.empty_like(queries)
        ragged_paged_attention(mixed, queries, cache, planned.absorbed, scoring)
        out[tokens] = weights.values_of(mixed)
        del queries, mixed  # so that the two forms do not hold memory at once
    if planned.groups:
        # Always of the full size, so that the allocator reuses one block as contexts grow.
        scratch = out.new_empty(planned.scratch)
        queries = torch.cat([plain, rotated], 2)
        for group in planned.groups:
            tokens = group.tokens
            _decompressed(out[tokens], queries[tokens], cache, weights, group, scoring, scratch)


def touch_memory(plain: Tensor, rotated: Tensor, weights: MLAWeights, scratch: int) -> None:
    """Allocates and frees what latent_attention() may, for a memory profile without a cache."""
    queries = weights.absorb(plain, rotated)
    weights.values_of(torch.zeros_like(queries))
    del queries
    _held = plain.new_empty(scratch), torch.cat([plain, rotated], 2)
