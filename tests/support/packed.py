"""Reads a quantized cache by its documented layout, without any kernel."""

import torch

from vllm_arc.ops.kv_cache_formats import FORMATS, Coding, centroids


def _decode(codes, scales, coding, layer_scale):
    """Decodes bytes [blocks, ...] to [blocks, 16 slots, D]."""
    planes, width = {8: (2, 16), 4: (1, 16), 3: (1, 12)}[coding.bits]
    rows = codes.unflatten(1, (-1, planes, 16, width)).permute(0, 3, 1, 2, 4).flatten(2)
    if coding <= Coding.E5M2:
        ordered = rows.unflatten(2, (-1, 2, 2)).mT.flatten(2)
        return ordered.view((torch.float8_e4m3fn, torch.float8_e5m2)[coding]).float() * layer_scale
    bits = (rows[..., None] >> torch.arange(8) & 1).flatten(2).unflatten(2, (-1, coding.bits))
    codes, scales = (
        (bits << torch.arange(coding.bits)).sum(-1),
        scales.unflatten(1, (16, -1)).contiguous(),
    )
    if coding == Coding.SIGNED8:
        return (codes - 128) * scales.view(torch.float32)
    scales = scales.view(torch.float16).float()
    if coding < Coding.CENTROIDS4:
        return codes * scales[..., :1] + scales[..., 1:]
    return centroids(coding.bits, codes.device)[codes] * scales


def unpack(cache, kv_format):
    """[pages, kv_heads, page_size, 2 * D] in float32. Keys keep their transform."""
    codings = FORMATS[kv_format.name]
    sizes = [
        *(2 * kv_format.head_size * c.bits for c in codings),
        *(16 * c.scale_bytes for c in codings),
    ]
    parts = cache.cpu().reshape(-1, sum(sizes)).split(sizes, 1)
    halves = map(
        _decode, parts[:2], parts[2:], codings, (kv_format.key_scale, kv_format.value_scale)
    )
    return torch.cat(list(halves), -1).view(*cache.shape[:3], -1).to(cache.device)
