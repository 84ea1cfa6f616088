"""Lays out a command's results, and keeps an engine's log apart from them."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence


@contextlib.contextmanager
def output_to_stderr() -> Iterator[None]:
    """Sends the standard output to stderr, since vLLM logs there and the results need it."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def in_columns(cells: Sequence[Sequence[str]], aligns: Sequence[str]) -> str:
    """Returns rows of cells as lines of text. `aligns` has a "<" or a ">" for each column."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    formats = [f"{align}{width}" for align, width in zip(aligns, widths, strict=True)]
    return "\n".join("  ".join(map(format, line, formats)) for line in cells)
