"""Each operation in plain torch, in float32: its specification and its test oracle. Nothing here
serves a model."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from vllm_arc.ops.attention import RaggedBatch, Scoring
from vllm_arc.ops.gated_delta import GatedDeltaParams, StateBatch
from vllm_arc.ops.kv_cache_formats import FORMATS, Coding, KVCacheFormat, centroids
from vllm_arc.ops.moe.routing import Routing
from vllm_arc.ops.qk_norm_rope import QKNorm, RopeTables
from vllm_arc.ops.weight_formats import FP8, INT4, MXFP4, QuantizedWeight


def write_cache(
    cache: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, slots: torch.Tensor
) -> None:
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            page, offset = divmod(slot, cache.shape[2])
            cache[page, :, offset] = torch.cat([keys[token], values[token]], dim=-1)


def hadamard(x: torch.Tensor) -> torch.Tensor:
    matrix = x.new_ones((1, 1), dtype=torch.float32)
    while len(matrix) < x.shape[-1]:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]) * 0.5**0.5, matrix)
    return x.float() @ matrix


def _coded(x: torch.Tensor, coding: Coding, scale: float) -> torch.Tensor:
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
        least, most = x.aminmax(dim=-1, keepdim=True)
        step = ((most - least) / (2**coding.bits - 1)).clamp(min=1e-8)
        return ((x - least) / step + half).floor() * step.half() + least.half()
    levels, length = (
        centroids(coding.bits, x.device)[: 2**coding.bits],
        x.norm(dim=-1, keepdim=True),
    )
    unit = hadamard(x) * x.shape[-1] ** 0.5 / (length + 1e-15)
    nearest = levels[torch.bucketize(unit, (levels[1:] + levels[:-1]) / 2, right=True)]
    return hadamard(nearest * (length / nearest.norm(dim=-1, keepdim=True)).half())


def as_cached(keys: torch.Tensor, values: torch.Tensor, kv_format: KVCacheFormat) -> torch.Tensor:
    """What a quantized cache keeps of keys and values [..., D], as [..., 2 * D]."""
    parts = zip(
        (keys, values),
        FORMATS[kv_format.name],
        (kv_format.key_scale, kv_format.value_scale),
        strict=True,
    )
    return torch.cat([_coded(x.float(), coding, scale) for x, coding, scale in parts], -1)


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scoring: Scoring) -> torch.Tensor:
    """q is [heads, q_len, D]; k and v are [heads, kv_len, D]."""
    q_len, kv_len = q.shape[1], k.shape[1]
    key = torch.arange(kv_len, device=q.device)
    behind = key[kv_len - q_len :, None] - key
    visible = behind >= 0 if scoring.causal else torch.ones_like(behind, dtype=torch.bool)
    if scoring.window:
        visible &= behind.abs() < scoring.window
    scores = q @ k.mT * scoring.scale
    if scoring.soft_cap:
        scores = scoring.soft_cap * torch.tanh(scores / scoring.soft_cap)
    if scoring.alibi_slopes is not None:
        scores = scores - scoring.alibi_slopes[:, None, None] * behind.abs()
    scores = scores.masked_fill(~visible, -torch.inf)
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks[:, None, None].expand(-1, q_len, 1)], dim=-1)
    return scores.softmax(-1)[..., :kv_len] @ v.masked_fill(~visible.any(0)[:, None], 0)


def ragged_paged_attention(
    queries: torch.Tensor, cache: torch.Tensor, batch: RaggedBatch, scoring: Scoring
) -> torch.Tensor:
    """The rows that belong to a sequence."""
    page_size, group = cache.shape[2], queries.shape[1] // cache.shape[1]
    starts = batch.cu_q_lens.tolist()
    rows = []
    for s, kv_len in enumerate(batch.kv_lens.tolist()):
        if starts[s] == starts[s + 1]:
            continue
        pages = cache[batch.page_table[s, : -(-kv_len // page_size)].long()]
        kv = pages.transpose(0, 1).flatten(1, 2)[:, :kv_len].float()
        kv, size = kv.repeat_interleave(group, dim=0), queries.shape[2]
        k, v = kv[..., :size], kv[..., -size:]  # the same, for latent attention
        q = queries[starts[s] : starts[s + 1]].transpose(0, 1).float()
        rows.append(_attend(q, k, v, scoring).transpose(0, 1))
    return torch.cat(rows)


def _delta_inputs(
    projected: torch.Tensor, gate_inputs: torch.Tensor, rule: GatedDeltaParams
) -> list[torch.Tensor]:
    """Queries, keys, values, output gates, and the inputs of beta and the decay, each [T, ...]."""
    groups, keys = rule.key_heads if rule.grouped else 1, rule.key_heads * rule.key_size
    widths = [width // groups for width in (keys, keys, rule.width, rule.width)]
    first, second = (x.float().unflatten(1, (groups, -1)) for x in (projected, gate_inputs))
    return [part.flatten(1) for part in (*first.split(widths, -1), *second.chunk(2, -1))]


def gated_delta(
    projected: torch.Tensor,
    gate_inputs: torch.Tensor,
    conv_states: torch.Tensor,
    states: torch.Tensor,
    batch: StateBatch,
    rule: GatedDeltaParams,
) -> torch.Tensor:
    """Token by token. Gives the rows that belong to a sequence, and changes the pages."""
    *mixed, z, b, a = _delta_inputs(projected, gate_inputs, rule)
    inputs, ratio = torch.cat(mixed, -1), rule.value_heads // rule.key_heads
    decays = (-rule.decay_rates * functional.softplus(a + rule.dt_bias)).exp()
    betas, starts, outputs = rule.beta_scale * b.sigmoid(), batch.cu_q_lens.tolist(), []

    def column(tokens: int) -> int:
        return (tokens - 1) // batch.page_tokens if batch.page_tokens else 0

    def unit(x: torch.Tensor) -> torch.Tensor:
        x = x.view(rule.key_heads, -1, 1).repeat_interleave(ratio, 0)
        return x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt()

    for s, end in enumerate(batch.kv_lens.tolist()):
        pages, length = batch.page_table[s].tolist(), starts[s + 1] - starts[s]
        window, state = (
            torch.zeros_like(conv_states[0, :3]).float(),
            torch.zeros_like(states[0]).float(),
        )
        if 0 < length < end:
            page = pages[column(end - length) if batch.sources is None else int(batch.sources[s])]
            window, state = conv_states[page, :3].float(), states[page].float()
        for t, token in enumerate(range(starts[s], starts[s + 1])):
            seen = torch.cat([window, inputs[token, None]])
            window, convolved = seen[1:], functional.silu((seen * rule.conv_weight).sum(0))
            q, k, v = convolved.split([part.shape[1] for part in mixed])
            state, k = state * decays[token, :, None, None], unit(k)
            state = state + betas[token, :, None, None] * (v.view(len(k), -1, 1) - state @ k) * k.mT
            outputs.append((state @ unit(q))[..., 0] * rule.key_size**-0.5)
            kept, done = [column(end)] * (t == length - 1), end - length + t + 1
            if t < length - 1 < batch.short_tokens:
                kept = [column(end) + t + 1, *[column(done)] * (column(done) < column(done + 1))]
            for page in filter(None, (pages[index] for index in kept)):
                conv_states[page, :3], states[page] = window, state
            if length <= batch.short_tokens:  # the next token sees what a step of its own would
                state = state.to(states.dtype).float()
    z = z[: starts[-1]]
    normed = rms_norm(torch.stack(outputs), rule.norm_weight, rule.epsilon).flatten(1)
    return normed * (z.sigmoid() if rule.sigmoid_gate else functional.silu(z))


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
    """The queries, and the keys that write_cache() would be given."""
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


def gated_activation(x: torch.Tensor, activation: str) -> torch.Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    if activation == "silu":
        return functional.silu(gate) * up
    return functional.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return functional.linear(x.float(), weight.float(), None if bias is None else bias.float())


def route(logits: torch.Tensor, by: Routing) -> tuple[torch.Tensor, torch.Tensor]:
    scores = logits.float().sigmoid() if by.sigmoid else logits.float().softmax(-1)
    keys = logits.float() if by.bias is None else scores + by.bias
    grouped = keys.unflatten(1, (by.groups, -1))
    counted = 1 if by.bias is None else min(2, grouped.shape[2])
    order = grouped.topk(counted).values.sum(-1).argsort(descending=True, stable=True)
    keys = grouped.masked_fill(order.argsort()[..., None] >= by.top_groups, -torch.inf).flatten(1)
    topk_ids = keys.argsort(descending=True, stable=True)[:, : by.top_k]
    weights = scores.gather(1, topk_ids)
    weights = by.scale * (weights / weights.sum(-1, keepdim=True) if by.renormalize else weights)
    return topk_ids.int(), weights * (1 if by.expert_scales is None else by.expert_scales[topk_ids])


def expert_mlp(
    x: torch.Tensor,
    matrices: Sequence[Sequence[torch.Tensor]],
    activation: str,
    biases: Sequence[torch.Tensor] | None,
    topk_ids: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    """`matrices` has each expert's gate, up and down; `biases` is those three, [experts, n]."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert, (gate, up, down) in enumerate(matrices):
        own = [None] * 3 if biases is None else [bias[expert] for bias in biases]
        gated, linear_part = linear(x, gate, own[0]), linear(x, up, own[1])
        if activation == "clamped_swiglu":
            gated = gated.clamp(max=7)
            hidden = gated * (1.702 * gated).sigmoid() * (linear_part.clamp(-7, 7) + 1)
        else:
            hidden = gated_activation(torch.cat([gated, linear_part], dim=-1), activation)
        out += (weights * (topk_ids == expert)).sum(-1, keepdim=True) * linear(hidden, down, own[2])
    return out


def dequantize(weight: QuantizedWeight) -> torch.Tensor:
    def per_weight(per_group: torch.Tensor) -> torch.Tensor:
        return per_group.float().repeat_interleave(weight.group_size, 1)[:, : weight.codes.shape[1]]

    codes, scales = weight.codes, per_weight(weight.scales)
    if weight.format == FP8:
        return codes.view(torch.float8_e4m3fn).float() * scales
    if weight.format == MXFP4:
        magnitudes = scales.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        return torch.cat([magnitudes, -magnitudes])[codes.long()] * 2 ** (scales - 127)
    zeros = weight.format.zero_code if weight.zeros is None else per_weight(weight.zeros)
    return (codes.float() - zeros) * scales


def round_to_int4(weight: torch.Tensor, group_size: int) -> QuantizedWeight:
    """Plain round-to-nearest, which sym_int4 improves on: the extreme value takes the code -8."""
    n, k = weight.shape
    values = functional.pad(weight.float(), (0, -k % group_size)).view(n, -1, group_size)
    low, high = values.amin(-1), values.amax(-1)
    scales = (torch.where(high > -low, high, low) / -8).to(weight.dtype)
    codes = (values / scales[..., None]).nan_to_num().round().clamp(-8, 7) + 8
    return QuantizedWeight(INT4, codes.byte().view(n, -1)[:, :k], scales, group_size)


def quantize_rows(x: torch.Tensor, fixed_scale: float | None) -> torch.Tensor:
    """What is left of x after int8 quantization. W8A8 is linear() of this."""
    x = x.float()
    scales = x.abs().amax(-1, keepdim=True) / 127
    if fixed_scale:
        scales = torch.full_like(scales, fixed_scale)
    return (x * (1 / scales)).nan_to_num().round().clamp(-128, 127) * scales


def top_k_top_p(
    logits: torch.Tensor, top_k: torch.Tensor | None, top_p: torch.Tensor | None
) -> torch.Tensor:
    if top_k is not None:
        ordered = logits.sort(descending=True).values
        logits = logits.masked_fill(logits < ordered.gather(1, top_k[:, None] - 1), -torch.inf)
    if top_p is not None:
        ordered = logits.sort(descending=True).values
        short = (ordered.softmax(-1).cumsum(-1)[:, :-1] < top_p[:, None]).sum(-1, keepdim=True)
        cut = (logits < ordered.gather(1, short)) & (top_p[:, None] < 1)
        logits = logits.masked_fill(cut, -torch.inf)
    return logits


def add_lora(
    y: torch.Tensor,
    x: torch.Tensor,
    a: torch.Tensor | None,
    b: torch.Tensor,
    lora_indices: torch.Tensor,
) -> torch.Tensor:
    inner = x.float()[..., None] if a is None else a[lora_indices].float() @ x.float()[..., None]
    return y.float() + (b[lora_indices].float() @ inner)[..., 0] * (lora_indices >= 0)[:, None]
