"""Arguments that several subcommands take."""

import argparse
import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any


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


def engine_options(command: str, model: str, options: Sequence[str], **defaults: object) -> Any:
    """Parses the options after a subcommand's `--` into vLLM's EngineArgs."""
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(prog=f"vllm-arc {command} MODEL --"))
    parser.set_defaults(model=model, disable_log_stats=True, **defaults)
    return EngineArgs.from_cli_args(parser.parse_args(list(options)))


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Turns what Transformers or vLLM raises for a config into a ValueError of its message."""
    from pydantic import ValidationError

    try:
        yield
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from error
    except ValueError:
        raise
    except Exception as error:  # a wrong value may cause an error of any type
        cause = " ".join(str(error).split())
        raise ValueError(f"The config is refused ({type(error).__name__}: {cause})") from error
