"""Maps requests to their rows of logits, of which a request with draft tokens has several."""

import torch
from torch import Tensor


def logits_rows(
    cu_logits: Tensor,  # [num_reqs + 1]
    max_rows: int,
) -> tuple[Tensor, Tensor]:
    """Returns each request's row indices [num_reqs, max_rows] and their draft depths [max_rows].

    A request with fewer rows repeats its last one.
    """
    depths = torch.arange(max_rows, device=cu_logits.device)
    return torch.minimum(cu_logits[:-1, None] + depths, cu_logits[1:, None] - 1), depths


def nans_of_requests(
    nans: Tensor,  # [num_logits]
    cu_logits: Tensor,  # [num_reqs + 1]
    max_rows: int,
) -> Tensor:
    """Returns the largest NaN count among each request's rows, [num_reqs].

    vLLM counts NaNs for each row of logits, but then reads the counts as one for each request.
    """
    return nans[logits_rows(cu_logits, max_rows)[0]].amax(1)
