"""Recognizes GGUF files. Every engine imports this, so it does without the gguf package."""

import re
from pathlib import Path
from typing import Any

# The end of the name of one part of a split file: its number, and the number of parts.
PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")


class GgufError(ValueError):
    """A file that is not served. The message names it and says why."""


def is_gguf(path: Path) -> bool:
    """Returns whether `path` is a file that begins as a GGUF file does, whatever its name."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def part_names(name: str) -> list[str]:
    """Returns the names of all parts of the split file that `name` is a part of, or only `name`."""
    if not (match := PART.search(name)):
        return [name]
    numbers = range(1, max(int(match[2]), 1) + 1)
    return [f"{name[: match.start()]}-{number:05}-of-{match[2]}.gguf" for number in numbers]


def file_of(hf_config: Any) -> Path | None:
    """Returns the GGUF file that a model's config was made from, if it was."""
    path = getattr(hf_config, "gguf_path", None)
    return Path(path) if path else None
