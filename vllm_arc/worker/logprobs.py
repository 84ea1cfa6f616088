"""Log-probability reporting. Few requests ask for it, so it is torch operations, none of which
reads back to the host. overrides.py says which vLLM function or kernel each replaces."""

import torch
from torch import Tensor

# Prompt log-probabilities come a thousand rows at once; this bounds the float32 copies.
_VALUES_AT_ONCE = 1 << 24


def _row_chunks(logits: Tensor, *others: Tensor) -> "zip[tuple[Tensor, ...]]":
    rows = max(_VALUES_AT_ONCE // logits.shape[1], 1)
    return zip(*(tensor.split(rows) for tensor in (logits, *others)), strict=True)


def token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    return torch.cat(
        [
            rows.log_softmax(-1, dtype=torch.float32).gather(1, ids.long())
            for rows, ids in _row_chunks(logits, token_ids)
        ]
    )


def ranks(out: Tensor, logits: Tensor, _stride: int, tokens: Tensor, _size: int, **_: int) -> None:
    for rows, ids, to in _row_chunks(logits, tokens, out):
        to.copy_((rows >= rows.gather(1, ids.long()[:, None])).sum(-1, dtype=torch.int32))


def requested_token_ids(
    out: Tensor,
    _out_stride: int,
    valid: Tensor,
    _valid_stride: int,
    sampled: Tensor,
    top: Tensor,
    _top_stride: int,
    idx_mapping: Tensor,
    custom_counts: Tensor,
    custom: Tensor,
    _custom_stride: int,
    NUM_TOPK: int,
    **_: int,
) -> None:
    """The sampled token, then a request's own list of tokens or, without one, the top ones."""
    width = out.shape[1] - 1

    def fit(ids: Tensor) -> Tensor:
        return torch.nn.functional.pad(ids, (0, width - ids.shape[1]))

    counts = custom_counts[idx_mapping, None]
    ids = fit(custom[idx_mapping])
    if NUM_TOPK:
        ids = torch.where(counts > 0, ids, fit(top))
    wanted = torch.arange(width, device=out.device) < torch.where(counts > 0, counts, NUM_TOPK)
    out[:, 0], out[:, 1:] = sampled, ids * wanted
    valid[:, 0], valid[:, 1:] = True, wanted


def next_prompt_tokens(
    num_tokens: int,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
) -> Tensor:
    """For each token of the batch, the one that follows it in its request."""
    token = torch.arange(num_tokens, device=idx_mapping.device, dtype=torch.int32)
    starts = query_start_loc[: len(idx_mapping)]
    row = torch.searchsorted(starts, token, right=True) - 1
    request = idx_mapping[row]
    position = num_computed_tokens[request] + token - starts[row] + 1
    return all_token_ids[request, position.clamp_(max=all_token_ids.shape[1] - 1)].long()
