"""The reference for a gated short convolution."""

import torch
from torch import Tensor

from vllm_arc.ops.state_pages import StateBatch


def short_conv(
    projected: Tensor, weights: Tensor, bias: Tensor, states: Tensor, batch: StateBatch
) -> Tensor:
    """Updates `states` in place. Returns the output for the tokens that belong to a sequence."""

    def page_after(row: int, tokens: int) -> int:
        column = (tokens - 1) // batch.page_tokens if batch.page_tokens else 0
        return int(batch.page_table[row, column])

    b, c, x = projected.float().chunk(3, dim=1)
    inputs, starts = (b * x).to(states.dtype), batch.cu_q_lens.tolist()
    sums = torch.zeros_like(c[: starts[-1]])
    for row, kv_len in enumerate(batch.kv_lens.tolist()):
        first, end = starts[row : row + 2]
        if first == end:
            continue
        earlier = kv_len - (end - first)
        before = states[page_after(row, earlier)] if earlier else torch.zeros_like(states[0])
        seen = torch.cat([before, inputs[first:end]])
        sums[first:end] = (seen.float().unfold(0, len(weights), 1) * weights.float().T).sum(2)
        if page := page_after(row, kv_len):
            states[page] = seen[end - first :]
    return (sums + bias.float()) * c[: len(sums)]
