"""Argument types that several subcommands take."""

import argparse
import os
from pathlib import Path


def seconds(text: str) -> float:
    try:
        if 0 < (value := float(text)) <= 3600:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds, up to 3600")


def writable_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{text} cannot be written")
    return path
