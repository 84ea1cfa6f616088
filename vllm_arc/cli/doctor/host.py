"""The machine as the doctor reads it: its files and its Python packages. Nothing is loaded."""

import os
import re
import sys
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

_SYSTEM_LIBRARIES = (
    "/usr/local/lib",
    "/usr/local/lib64",
    "/usr/local/lib/x86_64-linux-gnu",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
)


def numbers(version: str) -> tuple[int, ...]:
    """Returns the leading numbers of a version, such as (6, 17, 0) of 6.17.0-20-generic."""
    match = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, match[0].split("."))) if match else ()


def on_library_path(name: str) -> list[Path]:
    """Returns the copies of a library on LD_LIBRARY_PATH, in the order that they are tried."""
    listed = os.environ.get("LD_LIBRARY_PATH")
    paths = (Path(directory, name) for directory in re.split("[:;]", listed)) if listed else ()
    return [path for path in paths if os.path.isfile(path)]


@dataclass(frozen=True)
class Host:
    """A machine's file system under `root`, and the Python packages on `python_path`."""

    root: Path = Path("/")
    python_path: list[str] = field(default_factory=lambda: list(sys.path))

    def path(self, name: str) -> Path:
        return self.root / name.lstrip("/")

    def has(self, name: str) -> bool:
        return os.path.exists(self.path(name))

    @property
    def linux(self) -> str:
        """Returns the Linux kernel's release."""
        try:
            return self.path("/proc/sys/kernel/osrelease").read_text().strip()
        except OSError:
            return "unknown"

    @property
    def wsl(self) -> bool:
        return "microsoft" in self.linux.lower() or self.has("/dev/dxg")

    @property
    def container(self) -> bool:
        return self.has("/.dockerenv") or self.has("/run/.containerenv")

    def libraries(self, name: str) -> list[Path]:
        """Returns the distinct files behind a library's name, the one that gets loaded first."""
        system = [self.path(d) / name for d in _SYSTEM_LIBRARIES if self.has(f"{d}/{name}")]
        return list(dict.fromkeys(path.resolve() for path in (*on_library_path(name), *system)))

    def package(self, name: str) -> metadata.Distribution | None:
        return next(iter(metadata.distributions(name=name, path=self.python_path)), None)

    def version(self, name: str) -> str | None:
        package = self.package(name)
        return package.version if package else None

    @property
    def runtime_directory(self) -> Path | None:
        """Returns where Intel's packages have put their libraries, outside site-packages."""
        package = self.package("intel-sycl-rt")
        for file in (package.files or []) if package else []:
            if file.name.startswith("libsycl.so"):
                return Path(str(file.locate())).parent.resolve()
        return None
