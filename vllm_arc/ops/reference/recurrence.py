"""What the references of the recurrent layers share: the convolution, the pages and the journal."""

from collections.abc import Callable

import torch
from torch import Tensor

from vllm_arc.ops.state_pages import StateBatch, page_entries

# Takes a token's index, its convolution's four inputs and the state S [value heads, value size, key
# size]. Returns the k, d and decay of S = decay * S + d k^T, and the query, each of
# [value heads, any size, 1].
Rule = Callable[[int, Tensor, Tensor], tuple[Tensor, ...]]


def _journal_entry(states: Tensor, pages: list[int], index: int) -> list[Tensor]:
    """Returns views of an entry's keys, corrections and decays, each float32 [value heads, ...]."""
    value_size, key_size = states.shape[2:]
    column, place = divmod(index, page_entries(key_size, value_size, states.dtype))
    words, size = states[pages[column]].flatten(1).view(torch.float32), key_size + value_size + 1
    entry = words[:, place * size : (place + 1) * size, None]
    return list((entry if pages[column] else entry.clone()).split([key_size, value_size, 1], 1))


def recur(
    inputs: Tensor, conv_states: Tensor, states: Tensor, batch: StateBatch, rule: Rule
) -> Tensor:
    """Applies the rule token by token, to the convolution's `inputs` [T, channels], and updates the
    pages in place. Returns S q [tokens of a sequence, value heads, value size]."""
    starts, outputs = batch.cu_q_lens.tolist(), []

    def column(tokens: int) -> int:
        return (tokens - 1) // batch.page_tokens if batch.page_tokens else 0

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
            conv_state, (k, correction, decay, q) = seen[1:], rule(token, seen, state)
            state = state * decay + correction * k.mT
            outputs.append((state @ q)[..., 0])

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
    return torch.stack(outputs)
