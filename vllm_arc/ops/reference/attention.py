"""References for paged attention, the KV cache write and the quantized KV cache formats."""

import torch

from vllm_arc.ops.attention import RaggedBatch, Scoring
from vllm_arc.ops.kv_cache_formats import FORMATS, Coding, KVCacheFormat, centroids


def write_cache(
    cache: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, slots: torch.Tensor
) -> None:
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            page, offset = divmod(slot, cache.shape[2])
            cache[page, :, offset] = torch.cat([keys[token], values[token]], dim=-1)


def hadamard(x: torch.Tensor) -> torch.Tensor:
    """Returns the orthonormal Hadamard transform of x [..., D], where D is a power of two."""
    matrix = x.new_ones((1, 1), dtype=torch.float32)
    while len(matrix) < x.shape[-1]:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]) * 0.5**0.5, matrix)
    return x.float() @ matrix


def _quantize_dequantize(x: torch.Tensor, coding: Coding, scale: float) -> torch.Tensor:
    if coding <= Coding.E5M2:
        kind = (torch.float8_e4m3fn, torch.float8_e5m2)[coding]
        return (x / scale).clamp(-torch.finfo(kind).max, torch.finfo(kind).max).to(
            kind
        ).float() * scale
    half = 0.5001  # ties go one way, whatever the division's last bit
    if coding == Coding.SIGNED8:
        step = (x.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-6)
        return (x / step + x.sign() * half).trunc() * step
    if coding < Coding.CENTROIDS4:
        low, high = x.aminmax(dim=-1, keepdim=True)
        step = ((high - low) / (2**coding.bits - 1)).clamp(min=1e-8)
        return ((x - low) / step + half).floor() * step.half() + low.half()
    levels, length = (
        centroids(coding.bits, x.device)[: 2**coding.bits],
        x.norm(dim=-1, keepdim=True),
    )
    unit = hadamard(x) * x.shape[-1] ** 0.5 / (length + 1e-15)
    nearest = levels[torch.bucketize(unit, (levels[1:] + levels[:-1]) / 2, right=True)]
    return hadamard(nearest * (length / nearest.norm(dim=-1, keepdim=True)).half())


def as_cached(keys: torch.Tensor, values: torch.Tensor, kv_format: KVCacheFormat) -> torch.Tensor:
    """Returns what a quantized cache keeps of keys and values [..., D], as [..., 2 * D]."""
    parts = zip(
        (keys, values),
        FORMATS[kv_format.name],
        (kv_format.key_scale, kv_format.value_scale),
        strict=True,
    )
    return torch.cat(
        [_quantize_dequantize(x.float(), coding, scale) for x, coding, scale in parts], -1
    )


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scoring: Scoring) -> torch.Tensor:
    """q is [heads, q_len, D]; k and v are [heads, kv_len, D]."""
    q_len, kv_len = q.shape[1], k.shape[1]
    key = torch.arange(kv_len, device=q.device)
    distance = key[kv_len - q_len :, None] - key
    visible = distance >= 0 if scoring.causal else torch.ones_like(distance, dtype=torch.bool)
    if scoring.window:
        visible &= distance.abs() < scoring.window
    scores = q @ k.mT * scoring.scale
    if scoring.soft_cap:
        scores = scoring.soft_cap * torch.tanh(scores / scoring.soft_cap)
    if scoring.alibi_slopes is not None:
        scores = scores - scoring.alibi_slopes[:, None, None] * distance.abs()
    scores = scores.masked_fill(~visible, -torch.inf)
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks[:, None, None].expand(-1, q_len, 1)], dim=-1)
    return scores.softmax(-1)[..., :kv_len] @ v.masked_fill(~visible.any(0)[:, None], 0)


def ragged_paged_attention(
    queries: torch.Tensor, cache: torch.Tensor, batch: RaggedBatch, scoring: Scoring
) -> torch.Tensor:
    """Returns the output [tokens, heads, D] for the tokens that belong to a sequence."""
    page_size, group = cache.shape[2], queries.shape[1] // cache.shape[1]
    starts = batch.cu_q_lens.tolist()
    rows = []
    for s, kv_len in enumerate(batch.kv_lens.tolist()):
        if starts[s] == starts[s + 1]:
            continue
        pages = cache[batch.page_table[s, : -(-kv_len // page_size)].long()]
        kv = pages.transpose(0, 1).flatten(1, 2)[:, :kv_len].float()
        kv, size = kv.repeat_interleave(group, dim=0), queries.shape[2]
        k, v = kv[..., :size], kv[..., size:] if kv.shape[2] > size else kv  # MLA has one vector
        q = queries[starts[s] : starts[s + 1]].transpose(0, 1).float()
        rows.append(_attend(q, k, v, scoring).transpose(0, 1))
    return torch.cat(rows)


def latent_attention(
    queries: torch.Tensor,
    cache: torch.Tensor,
    weight: torch.Tensor,
    batch: RaggedBatch,
    scoring: Scoring,
) -> torch.Tensor:
    """Returns MLA's output [tokens, heads, value] for queries [T, heads, nope + rope], as the model
    defines it. `weight` is kv_b_proj's [heads * (nope + value), rank]."""
    heads, rank = queries.shape[1], weight.shape[1]
    latents, rotated = cache[..., :rank].float(), cache[..., rank:].float()
    expanded = latents @ weight.float().unflatten(0, (heads, -1)).mT
    nope = queries.shape[2] - rotated.shape[3]
    parts = expanded[..., :nope], rotated.expand(-1, heads, -1, -1), expanded[..., nope:]
    return ragged_paged_attention(queries, torch.cat(parts, -1), batch, scoring)
