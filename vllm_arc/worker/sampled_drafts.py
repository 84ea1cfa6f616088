"""Sampled drafts, whose logits need not be kept.

A drafter draws with the Gumbel noise that the target model will use at the same position. The two
then mostly draw the same token where their distributions are close. Verification compares tokens as
it does for greedy drafts, so every token of a reply is the target model's own draw.
"""

from typing import Any

from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache


class NoDraftLogits(DraftLogitsCache):
    """A cache of no tokens. vLLM's speculators sample their drafts only if they have a cache."""

    def __init__(self, max_num_reqs: int, num_steps: int, vocab_size: int, **options: Any) -> None:
        super().__init__(max_num_reqs, num_steps, 0, **options | {"sharded": False})
