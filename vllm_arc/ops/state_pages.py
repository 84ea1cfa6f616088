"""Where a batch's recurrent states are, for the gated delta and Mamba-2 kernels alike."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vllm_arc.device.manifest import catalog_facts
from vllm_arc.ops.arrivals import MAX_COUNTERS
from vllm_arc.ops.launch_geometry import ceil_div

CONV_WIDTH = catalog_facts().gdn_conv_width
STATE_DTYPES = torch.float32, torch.float16, torch.bfloat16


@dataclass(frozen=True, slots=True)
class StateBatch:
    """Describes a batch's sequences and the pages of their states.

    A sequence's column of the page table is (kv_len - 1) // page_tokens, or 0 without
    `page_tokens`. The state after its last token goes to that column. If a short sequence crosses
    into a new block, it leaves the state at the end of the previous block in that block's column.
    Page 0 is never written.

    A short sequence with drafts keeps a journal, by which the rejected ones are undone
    (csrc/gdn/journal.hpp). It takes the draft_pages() columns after its own: the first for the
    state after its first token, and the others for the journal. Its own column is written only if
    its last token ends a block.
    """

    kv_lens: Tensor  # int32 [S], new tokens included
    cu_q_lens: Tensor  # int32 [S + 1]
    page_table: Tensor  # int32 [S, columns]
    page_tokens: int = 0  # tokens between saved states, for prefix caching
    short_tokens: int = 1  # a sequence with no more new tokens than this takes the step kernel
    sources: Tensor | None = None  # int32 [S]: overrides the column that the state is read from
    has_short: bool = True  # False for either of these skips those kernels' launches
    has_long: bool = True
    # int32 [S, 2], with `sources`: how many entries to redo of the journal that follows the source
    # column, and whether to keep a journal of this step.
    journals: Tensor | None = None


def page_entries(key_size: int, value_size: int, state_dtype: torch.dtype) -> int:
    """Returns how many entries of a journal fit in the place of a value head's state."""
    return key_size * value_size * state_dtype.itemsize // (4 * (key_size + value_size + 1))


def draft_pages(drafts: int, key_size: int, value_size: int, state_dtype: torch.dtype) -> int:
    """Returns the pages that a sequence with so many drafts needs beside its own."""
    return drafts and 1 + ceil_div(drafts, page_entries(key_size, value_size, state_dtype))


def check_pages(
    conv_states: Tensor,
    states: Tensor,
    batch: StateBatch,
    channels: int,
    shape: tuple[int, int, int],  # of a state: value heads, value size and key size
    key_heads: int,
    max_short_tokens: int,
) -> None:
    """Raises ValueError unless the pages are those of such a layer, and `batch` is consistent."""
    sequences, (_, value_size, key_size) = batch.kv_lens.shape[0], shape
    drafts = 0 if batch.journals is None else batch.short_tokens - 1
    if not (
        states.shape[1:] == shape
        and states.stride()[1:] == (value_size * key_size, key_size, 1)
        and states.dtype in STATE_DTYPES
        and (states.data_ptr() | states.stride(0) * states.element_size()) % 16 == 0
        and conv_states.shape[1] >= CONV_WIDTH - 1 + drafts
        and (conv_states.shape[2], *conv_states.stride()[1:]) == (channels, channels, 1)
    ):
        raise ValueError(
            f"States of {list(states.shape)} in {states.dtype} and windows of "
            f"{list(conv_states.shape)} are not this layer's, in dense, aligned pages."
        )
    if not (
        batch.cu_q_lens.shape[0] == sequences + 1
        and batch.page_table.shape[0] >= sequences
        and (batch.sources is None or batch.sources.shape[0] >= sequences)
        and batch.page_table.stride(1) == batch.kv_lens.stride(0) == batch.cu_q_lens.stride(0) == 1
        and 1 <= batch.short_tokens <= max_short_tokens
        and batch.page_table.shape[1] > draft_pages(drafts, key_size, value_size, states.dtype)
        and (batch.journals is None or batch.journals.shape[0] >= sequences)
        and (batch.journals is None or batch.sources is not None)
    ):
        raise ValueError(
            "kv_lens, cu_q_lens, page_table and short_tokens do not describe one batch."
        )
    if sequences * key_heads > MAX_COUNTERS:
        raise ValueError(
            f"A batch can have {MAX_COUNTERS // key_heads} sequences, not {sequences}."
        )


def page_arguments(batch: StateBatch) -> dict[str, Any]:
    """Returns the arguments with which a kernel finds each sequence's pages."""
    return {
        "page_table": batch.page_table,
        "table_stride": batch.page_table.stride(0),
        "page_tokens": batch.page_tokens,
        "kv_lens": batch.kv_lens,
        "sources": batch.sources,
    }


def state_arguments(states: Tensor) -> dict[str, Any]:
    """Returns the arguments with which a kernel reads and writes a page of states."""
    return {
        "states": states,
        "state_page_bytes": states.stride(0) * states.element_size(),
        "wide_states": states.dtype == torch.float32,
        "f16_states": states.dtype == torch.float16,
    }
