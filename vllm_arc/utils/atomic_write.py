"""Atomic writes, for the cache directory that several servers may share."""

import os
from pathlib import Path


def write_whole(path: Path, text: str | bytes) -> None:
    """Writes a file so that a reader finds the old content or the new, and never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(f".{os.getpid()}")
    unfinished.write_bytes(text.encode() if isinstance(text, str) else text)
    unfinished.replace(path)
