"""Stores the self-test's results on disk, for each card, driver and build of the plugin."""

import hashlib
import json
import logging
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import torch

from vllm_arc import envs
from vllm_arc.device import current_device
from vllm_arc.selftest.checks import Result
from vllm_arc.utils import atomic_write

logger = logging.getLogger(f"vllm.{__name__}")


def identity() -> dict[str, str]:
    """Returns what a result depends on. A change in any of it voids the stored results."""
    device = current_device()
    modules = hashlib.sha256()
    for kernel in device.manifest.kernels.values():
        modules.update(kernel.path.read_bytes() if kernel.path.exists() else b"")
    return {
        "card": device.card.name,
        "driver": device.driver,
        "torch": torch.__version__,
        "vllm-arc": metadata.version("vllm-arc"),
        "kernels": f"{device.manifest.target} {modules.hexdigest()[:12]}",
    }


def _path() -> Path:
    digest = hashlib.sha256(json.dumps(identity()).encode()).hexdigest()
    return envs.cache_directory() / "selftest" / f"{digest[:24]}.json"


def load() -> dict[str, Result]:
    """Returns the stored results by the check's name. A damaged file counts as empty."""
    try:
        results = [Result(**entry) for entry in json.loads(_path().read_text())]
    except (OSError, ValueError, TypeError):
        return {}
    return {result.name: result for result in results}


def store(results: Iterable[Result]) -> None:
    """Adds to the stored results, and only warns if the cache is not writable."""
    merged = load() | {result.name: result for result in results}
    try:
        atomic_write.write_whole(_path(), json.dumps([vars(result) for result in merged.values()]))
    except OSError as error:
        logger.warning(
            "The self-test's results could not be kept (%s), so it will run at every start. "
            "Set VLLM_CACHE_ROOT to a writable directory.",
            error,
        )
