"""Log-probability reporting (csrc/runner/logprobs.hpp).

Requests that list their own tokens, or ask for more than the kernel holds, take torch operations
as well. None of those reads back to the host.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from vllm_arc.ops import sampling

if TYPE_CHECKING:
    from vllm.v1.outputs import LogprobsTensors

# Prompt log-probabilities arrive a thousand rows at once. This bounds their float32 copies.
_MAX_CHUNK_VALUES = 1 << 24


def _row_chunks(logits: Tensor, *others: Tensor) -> "zip[tuple[Tensor, ...]]":
    rows = max(_MAX_CHUNK_VALUES // logits.shape[1], 1)
    return zip(*(tensor.split(rows) for tensor in (logits, *others)), strict=True)


def compute_topk_scores(
    logits: Tensor,  # [num_logits, vocab_size]
    num_logprobs: int,
    sampled_token_ids: Tensor,  # [num_logits]
    cu_num_logits: list[int] | Tensor | None = None,
    logprob_token_ids_state: Any = None,
    expanded_idx_mapping: Tensor | None = None,  # [num_logits]
    max_per_req_token_ids: int = 0,
    logits_mode: bool = False,
) -> "LogprobsTensors":
    """Reports each row's sampled token with its rank, and then the likeliest tokens or those that
    its request lists. In `logits_mode`, logits take the place of log-probabilities."""
    from vllm.logger import init_logger  # this package is imported without vLLM too
    from vllm.v1.outputs import LogprobsTensors

    sampled, fits = sampled_token_ids.long(), num_logprobs <= sampling.most_top_logprobs(logits)
    ids, scores, ranks = sampling.top_logprobs(
        logits, sampled, num_logprobs if fits else 0, normalize=not logits_mode
    )
    if not fits:
        ids = torch.cat([ids, logits.topk(num_logprobs).indices], 1)
    is_reported = None
    if max_per_req_token_ids:
        assert expanded_idx_mapping is not None
        top, state = ids[:, 1:], logprob_token_ids_state
        ids = ids.new_empty((len(ids), 1 + max(num_logprobs, max_per_req_token_ids)))
        is_reported = torch.empty_like(ids, dtype=torch.bool)
        _fill_logprob_token_ids_kernel(
            *(ids, 0, is_reported, 0, sampled, top, 0, expanded_idx_mapping),
            *(state.num_token_ids.gpu, state.token_ids.gpu, 0, num_logprobs),
        )
    if max_per_req_token_ids or not fits:
        init_logger(f"vllm.{__name__}").info_once(
            "Torch's own operations serve logprob_token_ids and very long lists of logprobs."
        )
        scores = (
            logits.gather(1, ids).float() if logits_mode else compute_token_logprobs(logits, ids)
        )
    if is_reported is not None:
        scores.masked_fill_(~is_reported, -torch.inf)
    if isinstance(cu_num_logits, Tensor):
        return LogprobsTensors(ids, scores, ranks, cu_num_generated_tokens_tensor=cu_num_logits)
    return LogprobsTensors(ids, scores, ranks, cu_num_generated_tokens=cu_num_logits)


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
    output_ptr.copy_(sampling.top_logprobs(logits_ptr, token_ids_ptr.long(), 0, False)[2])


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
