"""References for RMSNorm, RoPE and the activations."""

import torch
from torch.nn import functional

from vllm_arc.ops.qk_norm_rope import QKNorm, RopeTables


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor | None, epsilon: float, weight_offset: float = 0.0
) -> torch.Tensor:
    x = x.float()
    normed = x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt()
    return normed if weight is None else normed * (weight.float() + weight_offset)


def add_rms_norm(
    x: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor | None,
    epsilon: float,
    weight_offset: float = 0.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    total = x.float() + residual.float()
    return rms_norm(total, weight, epsilon, weight_offset), total


def rotary(
    queries: torch.Tensor,
    keys: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    positions: torch.Tensor | None = None,
    interleaved: bool = False,
    axis_of_pair: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    pairs = cos.shape[1]
    rows = torch.arange(len(queries), device=cos.device) if positions is None else positions
    rows = rows[:, None].expand(-1, pairs) if rows.dim() == 1 else rows[axis_of_pair].T
    c, s = cos.gather(0, rows)[:, None].float(), sin.gather(0, rows)[:, None].float()
    first = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)

    def rotate(x: torch.Tensor) -> torch.Tensor:
        a, b = x[..., first].float(), x[..., second].float()
        out = x.to(torch.float32, copy=True)
        out[..., first], out[..., second] = a * c - b * s, b * c + a * s
        return out

    return rotate(queries), rotate(keys)


def rotary_heads_first(
    queries: torch.Tensor, keys: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    cos, sin = (table[0, :, : table.shape[2] // 2] for table in (cos, sin))
    queries, keys = rotary(queries[0].transpose(0, 1), keys[0].transpose(0, 1), cos, sin)
    return queries.transpose(0, 1)[None], keys.transpose(0, 1)[None]


def qk_norm_rope_kv_write(
    queries: torch.Tensor,
    keys: torch.Tensor,
    rope: RopeTables,
    positions: torch.Tensor | None,
    norms: QKNorm | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the queries, and the keys that write_cache() would be given. It writes no cache."""
    if norms:
        queries = rms_norm(queries, norms.query_weight, norms.epsilon, norms.weight_offset)
        keys = rms_norm(keys, norms.key_weight, norms.epsilon, norms.weight_offset)
    return rotary(
        queries,
        keys,
        rope.cos,
        rope.sin,
        positions,
        rope.interleaved,
        rope.axis_of_pair,
    )


def relu_squared(x: torch.Tensor) -> torch.Tensor:
    return x.float().relu().square()


def gated_activation(x: torch.Tensor, activation: str) -> torch.Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    if activation == "silu":
        return functional.silu(gate) * up
    return functional.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up


def block_convolution(
    x: torch.Tensor, weights: torch.Tensor, terms: torch.Tensor, block: int
) -> torch.Tensor:
    rows, channels = x.shape
    taps = weights.float() + terms.float().repeat_interleave(channels // terms.shape[2], 2)
    offsets = torch.arange(rows, device=x.device)[:, None] % block
    earlier = [x.float().roll(tap, 0).where(offsets >= tap, 0) for tap in range(len(weights))]
    return (taps * torch.stack(earlier, 1)).sum(1)


def score_edges(
    before: torch.Tensor,
    after: torch.Tensor,
    candidates: torch.Tensor,
    logits: torch.Tensor,
    hidden: torch.Tensor,
    anchors: torch.Tensor,
) -> torch.Tensor:
    earlier = candidates.roll(1, 1)
    earlier[:, 0] = anchors[:, None].clamp(0, len(before) - 1)
    weighted = before[earlier].float() * hidden[:, :, None].float()
    return logits[:, :, None] + weighted @ after[candidates].float().mT
