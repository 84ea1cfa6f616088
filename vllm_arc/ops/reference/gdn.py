"""The reference for a gated delta net layer."""

import torch
from torch.nn import functional

from vllm_arc.ops.gated_delta import GatedDeltaParams, StateBatch, page_entries
from vllm_arc.ops.reference.fused import rms_norm


def _delta_inputs(
    projected: torch.Tensor, gate_inputs: torch.Tensor, rule: GatedDeltaParams
) -> list[torch.Tensor]:
    """Returns the queries, keys, values, output gates, and the inputs of beta and of the decay,
    each [T, ...]."""
    groups, keys = rule.key_heads if rule.grouped else 1, rule.key_heads * rule.key_size
    widths = [width // groups for width in (keys, keys, rule.width, rule.width)]
    first, second = (x.float().unflatten(1, (groups, -1)) for x in (projected, gate_inputs))
    return [part.flatten(1) for part in (*first.split(widths, -1), *second.chunk(2, -1))]


def _journal_entry(states: torch.Tensor, pages: list[int], index: int) -> list[torch.Tensor]:
    """Returns views of an entry's keys, corrections and decays, each float32 [value heads, ...]."""
    value_size, key_size = states.shape[2:]
    column, place = divmod(index, page_entries(key_size, value_size, states.dtype))
    words, size = states[pages[column]].flatten(1).view(torch.float32), key_size + value_size + 1
    entry = words[:, place * size : (place + 1) * size, None]
    return list((entry if pages[column] else entry.clone()).split([key_size, value_size, 1], 1))


def gated_delta(
    projected: torch.Tensor,
    gate_inputs: torch.Tensor,
    conv_states: torch.Tensor,
    states: torch.Tensor,
    batch: StateBatch,
    rule: GatedDeltaParams,
) -> torch.Tensor:
    """Applies the rule token by token, updating `conv_states` and `states` in place. Returns the
    output for the tokens that belong to a sequence."""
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
        conv_state, state = (
            torch.zeros_like(conv_states[0, :3]).float(),
            torch.zeros_like(states[0]).float(),
        )
        redone, has_journal = (0, 0) if batch.journals is None else batch.journals[s].tolist()
        if 0 < length < end:
            source = column(end - length) if batch.sources is None else int(batch.sources[s])
            conv_state = conv_states[pages[source], redone : redone + 3].float()
            state = states[pages[source]].to(torch.float32, copy=True)
            for index in range(redone):
                k, correction, decay = _journal_entry(states, pages[source + 1 :], index)
                state = (state * decay + correction * k.mT).to(states.dtype).float()
        own, is_short = column(end), length <= batch.short_tokens
        for t, token in enumerate(range(starts[s], starts[s + 1])):
            seen = torch.cat([conv_state, inputs[token, None]])
            conv_state, convolved = seen[1:], functional.silu((seen * rule.conv_weight).sum(0))
            q, k, v = convolved.split([part.shape[1] for part in mixed])
            decay, k = decays[token, :, None, None], unit(k)
            correction = betas[token, :, None, None] * (v.view(len(k), -1, 1) - state * decay @ k)
            state = state * decay + correction * k.mT
            outputs.append((state @ unit(q))[..., 0] * rule.key_size**-0.5)

            done = end - length + t + 1
            kept = [column(done)] if is_short and column(done) < column(done + 1) else []
            kept += [own + 1] * (t == 0) if has_journal else [own] * (done == end)
            for page in filter(None, (pages[index] for index in kept)):
                conv_states[page, :3], states[page] = conv_state, state
            if has_journal and t and pages[own + 1]:
                conv_states[pages[own + 1], 2 + t] = conv_state[-1]
                entry = _journal_entry(states, pages[own + 2 :], t - 1)
                for part, values in zip(entry, (k, correction, decay), strict=True):
                    part.copy_(values)
            if is_short:  # the next token sees what a step of its own would
                state = state.to(states.dtype).float()
    z = z[: starts[-1]]
    normed = rms_norm(torch.stack(outputs), rule.norm_weight, rule.epsilon).flatten(1)
    return normed * (z.sigmoid() if rule.sigmoid_gate else functional.silu(z))
