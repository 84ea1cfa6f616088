"""The RAM that the CPU device or an integrated GPU may take, within a container's limit."""

from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path("/")
# For each cgroup version: its mount point, its files for the limit and the usage, and the key in
# memory.stat of the page cache that can be dropped.
_V2 = "sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"
_V1 = (
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "total_inactive_file",
)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _cgroups() -> Iterator[tuple[int, int]]:
    """Yields the limit and the usage, in bytes, of this process's cgroup and of each ancestor."""
    for line in _read(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, use_file, cache_key = _V1 if controllers else _V2
        own = Path(name.lstrip("/"))
        for directory in (ROOT / mount / part for part in (own, *own.parents)):
            if (limit := _read(directory / limit_file).strip()).isdigit():
                words = _read(directory / "memory.stat").split()
                cache = dict(zip(words[::2], words[1::2], strict=False)).get(cache_key, 0)
                yield int(limit), int(_read(directory / use_file) or 0) - int(cache)


def total() -> int:
    """Returns the bytes of RAM, or the tightest cgroup limit if that is lower."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroups())])


def available() -> int:
    """Returns the bytes that can still be allocated. The page cache counts as available."""
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _cgroups())])
