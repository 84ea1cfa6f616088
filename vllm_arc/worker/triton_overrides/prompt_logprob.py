"""The target tokens of prompt log-probabilities, in torch operations."""

import torch
from torch import Tensor


def get_prompt_logprobs_token_ids(
    num_tokens: int,
    query_start_loc: Tensor,  # [num_reqs + 1]
    idx_mapping: Tensor,  # [num_reqs]
    num_computed_tokens: Tensor,  # [max_num_reqs]
    all_token_ids: Tensor,  # [max_num_reqs, max_model_len]
) -> Tensor:
    """Returns, for each token of the batch, the one that follows it in its request."""
    token = torch.arange(num_tokens, device=idx_mapping.device, dtype=torch.int32)
    starts = query_start_loc[: len(idx_mapping)]
    row = torch.searchsorted(starts, token, right=True) - 1
    request = idx_mapping[row]
    position = num_computed_tokens[request] + token - starts[row] + 1
    return all_token_ids[request, position.clamp_(max=all_token_ids.shape[1] - 1)].long()
