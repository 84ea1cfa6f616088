"""Writing to the cache directory, which several servers may share."""

import os
from pathlib import Path


def write_whole(path: Path, text: str | bytes) -> None:
    """A reader finds the old content or the new, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(f".{os.getpid()}")
    unfinished.write_bytes(text.encode() if isinstance(text, str) else text)
    unfinished.replace(path)
