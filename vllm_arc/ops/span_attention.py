"""Bidirectional spans within causal attention, as Gemma has them for the tokens of an image.

A query in a span sees the whole span and all before it, as far back as a sliding window allows.
That is non-causal attention over a sequence that ends with the span. So the spans' rows are
computed again by a launch of the ordinary prefill kernel, and a step without any costs nothing.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from vllm_arc.ops.attention import RaggedBatch, Scoring, ragged_paged_attention
from vllm_arc.ops.kv_cache_formats import KVCacheFormat


class Span(NamedTuple):
    """The queries of one span. Its earlier tokens may be in the cache already."""

    sequence: int
    first_row: int  # among the batch's queries
    rows: int
    end: int  # the position after its last query, where the span ends


def _side_by_side(batch: RaggedBatch, spans: Sequence[Span]) -> RaggedBatch:
    """Makes each span a sequence. The rows after it form another, which has no keys."""
    columns = [
        column
        for span in spans
        for column in (
            (span.first_row, span.end, span.sequence),
            (span.first_row + span.rows, 0, span.sequence),
        )
    ]
    starts, lengths, sequences = batch.kv_lens.new_tensor(list(zip(*columns, strict=True)))
    return RaggedBatch(lengths[:-1], starts, batch.page_table[sequences], 0, 1, batch.longest)


def _launches(
    batch: RaggedBatch, spans: Sequence[Span], window: int | None
) -> Iterator[tuple[RaggedBatch, int | None]]:
    """Yields the batches that compute the spans, each with the window to give the kernel.

    The kernel's non-causal window also limits the view ahead, which a span's must not. So a longer
    span is cut into pieces of one window. The kernel takes a piece's queries to be the span's last,
    and a window that is wider by their distance from there starts at the right key.
    """
    by_distance = defaultdict(list)
    for span in spans:
        for after in range(0, span.rows, window or span.rows):
            rows = min(span.rows - after, window or span.rows)
            first_row = span.first_row + span.rows - after - rows
            by_distance[after].append(span._replace(first_row=first_row, rows=rows))
    for after, pieces in by_distance.items():
        yield _side_by_side(batch, pieces), window and window + after


@dataclass(frozen=True)
class Spans:
    """The spans of a batch, in the order of their rows. The layers of a step share its plans."""

    batch: RaggedBatch
    spans: Sequence[Span]
    _plans: dict[int | None, list[tuple[RaggedBatch, int | None]]] = field(default_factory=dict)

    def attend(
        self,
        out: Tensor,
        queries: Tensor,
        cache: Tensor,
        scoring: Scoring,
        gates: Tensor | None = None,
        kv_format: KVCacheFormat | None = None,
    ) -> None:
        """Overwrites the spans' rows of `out`. The arguments are ragged_paged_attention()'s."""
        if scoring.window not in self._plans:
            self._plans[scoring.window] = list(_launches(self.batch, self.spans, scoring.window))
        for batch, window in self._plans[scoring.window]:
            if window != scoring.window and scoring.alibi_slopes is not None:
                raise ValueError("With ALiBi, a bidirectional span must fit the sliding window.")
            own = replace(scoring, causal=False, window=window)
            ragged_paged_attention(out, queries, cache, batch, own, gates, kv_format)
