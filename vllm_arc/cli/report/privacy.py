"""Keeps user names, paths and secrets out of the messages that a report quotes."""

import contextlib
import getpass
import os
import re
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

# These options' values say how a model ran, and nothing about who ran it.
_PUBLIC_OPTIONS = (
    "--dtype",
    "--kv-cache-dtype",
    "--max-model-len",
    "--max-num-batched-tokens",
    "--quantization",
)
_SECRET_VARIABLE = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
_SHORTEST_SECRET = 4  # replacing a value such as 1 would garble every message
_REST_OF_PATH = r"""[^\s'"`,;)]*(?<![.:])"""
# An address, or a path other than the kernel's own, which names a device and not a person.
_LOCATION = re.compile(
    rf"(?:\w+://|(?<![\w/])(?:~\w*|\.{{1,2}})?/(?!(?:dev/d|sys/|proc/))(?=[\w.])){_REST_OF_PATH}"
)


def _flags_and_values(options: Sequence[str]) -> list[tuple[str, str]]:
    """Returns each word of the options as a flag and a value, one of which may be empty."""
    return [word.partition("=")[::2] if word.startswith("--") else ("", word) for word in options]


def _options(options: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the options as a report may show them, and the values that it may not."""
    shown: list[str] = []
    hidden, public = [], False
    for flag, value in _flags_and_values(options):
        public = flag.replace("_", "-") in _PUBLIC_OPTIONS if flag else public
        shown += filter(None, (flag, value if public or not value else "<value>"))
        hidden += [] if public else [value, *re.findall(r':\s*"([^"]+)"', value)]
    return shown, hidden


class Redactor:
    """Knows what is private on this machine and in this command line."""

    def __init__(self, model: str | None = None, options: Sequence[str] = ()) -> None:
        shown, secrets = _options(options)
        secrets += [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
        # A pattern cannot tell where a path with spaces ends, so the likely ones are listed.
        paths = [str(Path.home()), os.getcwd(), sys.prefix, *sys.path, *secrets]
        paths += [part for value in os.environ.values() for part in value.split(os.pathsep)]
        local = Path(model) if model and os.path.exists(model) else None
        paths += [str(local.absolute()), str(local.resolve())] if local else []
        paths = [path for path in paths if _LOCATION.match(path)]
        paths += [str(local)] if local and len(local.parts) > 1 else []
        names = [socket.gethostname(), Path.home().name]
        with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
            names.append(getpass.getuser())

        def any_of(words: Sequence[str], shortest: int) -> str:
            longest_first = sorted({*words}, key=len, reverse=True)
            return "|".join(re.escape(w) for w in longest_first if len(w) >= shortest) or "(?!)"

        self._rules = (
            (re.compile(f"(?:{any_of(paths, 2)}){_REST_OF_PATH}"), "<path>"),
            (re.compile(any_of(secrets, _SHORTEST_SECRET)), "<secret>"),
            (_LOCATION, "<path>"),
            (re.compile(rf"(?<![^\W_])(?:{any_of(names, 1)})(?![^\W_])"), "<name>"),
        )
        self.options = self(" ".join(shown))
        self.model = self(local.resolve().name if local else model or "")

    def __call__(self, text: str) -> str:
        for pattern, replacement in self._rules:
            text = pattern.sub(replacement, text)
        return text
