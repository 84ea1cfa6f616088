"""The result of one of the doctor's checks. Every problem comes with its fix."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """One line of the doctor's report. `check` names what was examined."""

    level: Literal["ok", "warning", "error"]
    check: str
    message: str
    fix: str | None = None

    def softened(self) -> "Finding":
        """Returns an error as a warning, for a fault that does not prevent serving."""
        return replace(self, level="warning") if self.level == "error" else self


def ok(check: str, message: str) -> Finding:
    return Finding("ok", check, message)


def warning(check: str, message: str, fix: str) -> Finding:
    return Finding("warning", check, message, fix)


def error(check: str, message: str, fix: str) -> Finding:
    return Finding("error", check, message, fix)


def size(count: int) -> str:
    """Formats a number of bytes as GiB or MiB."""
    return f"{count / 2**30:.3g} GiB" if count >= 1 << 30 else f"{count >> 20} MiB"
