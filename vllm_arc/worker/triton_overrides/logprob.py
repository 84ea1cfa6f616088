"""Log-probability reporting.

Few requests ask for it, so it uses torch operations, none of which reads back to the host.
"""

import torch
from torch import Tensor

# Prompt log-probabilities arrive a thousand rows at once. This bounds their float32 copies.
_MAX_CHUNK_VALUES = 1 << 24


def _row_chunks(logits: Tensor, *others: Tensor) -> "zip[tuple[Tensor, ...]]":
    rows = max(_MAX_CHUNK_VALUES // logits.shape[1], 1)
    return zip(*(tensor.split(rows) for tensor in (logits, *others)), strict=True)


def compute_token_logprobs(
    logits: Tensor,  # [num_logits, vocab_size]
    token_ids: Tensor,  # [num_logits, n]
) -> Tensor:
    """Returns the float32 log-probabilities of `token_ids`, in the same shape."""
    return torch.cat(
        [
            rows.log_softmax(-1, dtype=torch.float32).gather(1, ids.long())
            for rows, ids in _row_chunks(logits, token_ids)
        ]
    )


def _ranks_kernel(
    output_ptr: Tensor,  # [num_logits]
    logits_ptr: Tensor,  # [num_logits, vocab_size]
    logits_stride: int,
    token_ids_ptr: Tensor,  # [num_logits]
    vocab_size: int,
    **_: object,
) -> None:
    """Writes each token's rank: the number of logits in its row that are at least as large."""
    for rows, ids, ranks in _row_chunks(logits_ptr, token_ids_ptr, output_ptr):
        ranks.copy_((rows >= rows.gather(1, ids.long()[:, None])).sum(-1, dtype=torch.int32))


def _fill_logprob_token_ids_kernel(
    out_token_ids_ptr: Tensor,  # [num_logits, 1 + width]
    out_token_ids_stride: int,
    out_valid_mask_ptr: Tensor,  # [num_logits, 1 + width]
    out_valid_mask_stride: int,
    sampled_token_ids_ptr: Tensor,  # [num_logits]
    topk_indices_ptr: Tensor,  # [num_logits, NUM_TOPK]
    topk_indices_stride: int,
    expanded_idx_mapping_ptr: Tensor,  # [num_logits]
    num_per_req_token_ids_ptr: Tensor,  # [max_num_reqs]
    per_req_token_ids_ptr: Tensor,
    per_req_token_ids_stride: int,
    NUM_TOPK: int,
    **_: object,
) -> None:
    """Lists the tokens to report: the sampled one, then the request's own list or the top k."""
    width = out_token_ids_ptr.shape[1] - 1

    def fit(ids: Tensor) -> Tensor:
        return torch.nn.functional.pad(ids, (0, width - ids.shape[1]))

    counts = num_per_req_token_ids_ptr[expanded_idx_mapping_ptr, None]
    ids = fit(per_req_token_ids_ptr[expanded_idx_mapping_ptr])
    if NUM_TOPK:
        ids = torch.where(counts > 0, ids, fit(topk_indices_ptr))
    columns = torch.arange(width, device=out_token_ids_ptr.device)
    wanted = columns < torch.where(counts > 0, counts, NUM_TOPK)
    out_token_ids_ptr[:, 0], out_token_ids_ptr[:, 1:] = sampled_token_ids_ptr, ids * wanted
    out_valid_mask_ptr[:, 0], out_valid_mask_ptr[:, 1:] = True, wanted
