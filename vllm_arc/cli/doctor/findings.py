"""What a check has to say. Every problem comes with its fix."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "error"]
    check: str
    message: str
    fix: str | None = None

    def softened(self) -> "Finding":
        """For a fault that does not stand in the way of serving."""
        return replace(self, level="warning") if self.level == "error" else self


def ok(check: str, message: str) -> Finding:
    return Finding("ok", check, message)


def warning(check: str, message: str, fix: str) -> Finding:
    return Finding("warning", check, message, fix)


def error(check: str, message: str, fix: str) -> Finding:
    return Finding("error", check, message, fix)


def size(count: int) -> str:
    return f"{count / 2**30:.3g} GiB" if count >= 1 << 30 else f"{count >> 20} MiB"
