"""Keeps the tuner's results in one file for each card, driver and build.

Every change is merged into the file under a lock and written whole, so neither an interruption nor
a second process loses anything.
"""

import fcntl
import hashlib
import json
import logging
import re
from collections.abc import Callable
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from vllm_arc import envs
from vllm_arc.device import current_device
from vllm_arc.ops.choices import Choice, Problem
from vllm_arc.selftest import verdicts
from vllm_arc.tuning.candidates import candidates
from vllm_arc.utils import atomic_write

logger = logging.getLogger(f"vllm.{__name__}")

_AGAIN = "`vllm-arc tune MODEL` times the plans again."


class Entry(BaseModel):
    """What was found for one problem."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    problem: Problem
    choice: Choice | None  # None if the planner's own plan stays
    form: Literal["short", "full"]
    default_us: float = Field(gt=0)  # of one call
    chosen_us: float = Field(gt=0)


class _Content(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: Literal[1]
    identity: dict[str, str]
    started: list[str]  # a digest for each model that has had its first start
    entries: list[Entry]


class Store:
    """The file of the current device."""

    def __init__(self) -> None:
        self._device, self._identity = current_device(), verdicts.identity()
        self._card = re.sub(r"\W+", "-", self._identity["card"]).strip("-")
        digest = hashlib.sha256(json.dumps(self._identity).encode()).hexdigest()[:16]
        self.path = envs.cache_directory() / "tuning" / f"{self._card}.{digest}.json"
        self._warnings: set[str] = set()

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning("%s %s", message, _AGAIN)

    def _parse(self) -> _Content | None:
        try:
            content = _Content.model_validate(json.loads(self.path.read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            if any(self.path.parent.glob(f"{self._card}.*.json")):
                self._warn(
                    f"The tuned plans in {self.path.parent} are for another driver or another "
                    "build of vllm-arc or torch, and are ignored."
                )
            return None
        except ValidationError as error:
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc'])) or 'the content'}: {first['msg']}"
        except (OSError, ValueError, RecursionError) as error:
            cause = str(error)
        else:
            if content.identity == self._identity:
                return content
            cause = "it is for another card, driver or build"
        self._warn(f"The tuned plans in {self.path} cannot be used, and are ignored ({cause}).")
        return None

    def _load(self) -> _Content:
        """Returns what is valid of the file, which may be nothing."""
        content = self._parse()
        if content is None:
            return _Content(version=1, identity=self._identity, started=[], entries=[])
        possible = [
            entry
            for entry in content.entries
            if not entry.choice or entry.choice in candidates(self._device, entry.problem)
        ]
        if count := len(content.entries) - len(possible):
            self._warn(f"{count} of the tuned plans in {self.path} cannot run, and are ignored.")
        content.entries = possible
        return content

    def _change(self, change: Callable[[_Content], None]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with (self.path.parent / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            change(content := self._load())
            # An entry on each line keeps the file readable.
            head = content.model_dump_json(exclude={"entries"}).removesuffix("}")
            lines = ",\n".join(entry.model_dump_json() for entry in content.entries)
            atomic_write.write_whole(self.path, f'{head},"entries":[\n{lines}\n]}}\n')

    def read(self) -> dict[Problem, Entry]:
        return {entry.problem: entry for entry in self._load().entries}

    def has_started(self, model: str) -> bool:
        return model in self._load().started

    def note_start(self, model: str) -> None:
        """Raises OSError if the cache is not writable, as add() does."""

        def change(content: _Content) -> None:
            content.started = sorted({*content.started, model})

        self._change(change)

    def add(self, entry: Entry) -> None:
        """Stores an entry. One of the short form never replaces another, so that what a server has
        used stays as it is until its user asks for more."""

        def change(content: _Content) -> None:
            others = [other for other in content.entries if other.problem != entry.problem]
            if entry.form == "full" or len(others) == len(content.entries):
                content.entries = [*others, entry]

        self._change(change)
