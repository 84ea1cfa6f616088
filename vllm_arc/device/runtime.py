"""Loads the SYCL runtime and the launcher that is linked against it."""

import ctypes
import functools
import importlib
from importlib import metadata
from pathlib import Path
from types import ModuleType

from vllm_arc.device.errors import DeviceError


def library(distribution: str, name: str) -> Path | None:
    """Returns the path of a shared library that a Python distribution installed, if it did."""
    try:
        files = metadata.files(distribution) or []
    except metadata.PackageNotFoundError:
        return None
    return next((Path(str(file.locate())).resolve() for file in files if file.name == name), None)


@functools.cache
def launcher() -> ModuleType:
    """Returns the launcher's extension module, after loading the SYCL runtime that it needs."""
    try:
        # torch's xpu build has loaded the same file already. The launcher binds to that copy by its
        # name, so the two share one runtime and the launcher can use torch's queues.
        if sycl := library("intel-sycl-rt", "libsycl.so.9"):
            ctypes.CDLL(str(sycl))
        return importlib.import_module("vllm_arc._launcher")
    except (ImportError, OSError) as error:
        raise DeviceError(
            f"vllm-arc's launcher did not load: {error}. It needs intel-sycl-rt 2026.1 or a later "
            "2026 release, and no other oneAPI runtime on LD_LIBRARY_PATH. In a checkout, run "
            "`make setup`."
        ) from error
