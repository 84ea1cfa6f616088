"""The reference for top-k and top-p truncation."""

import torch


def top_k_top_p(
    logits: torch.Tensor, top_k: torch.Tensor | None, top_p: torch.Tensor | None
) -> torch.Tensor:
    """Returns the logits, with minus infinity for the tokens that are cut."""
    if top_k is not None:
        ordered = logits.sort(descending=True).values
        logits = logits.masked_fill(logits < ordered.gather(1, top_k[:, None] - 1), -torch.inf)
    if top_p is not None:
        ordered = logits.sort(descending=True).values
        short = (ordered.softmax(-1).cumsum(-1)[:, :-1] < top_p[:, None]).sum(-1, keepdim=True)
        cut = (logits < ordered.gather(1, short)) & (top_p[:, None] < 1)
        logits = logits.masked_fill(cut, -torch.inf)
    return logits
