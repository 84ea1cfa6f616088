"""Remembers which link a group has chosen, for each set of cards, drivers and versions."""

import contextlib
import hashlib
import json
import logging
import os
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import pydantic
import torch

from vllm_arc import envs
from vllm_arc.device import current_device
from vllm_arc.parallel import oneccl
from vllm_arc.utils import atomic_write

logger = logging.getLogger(f"vllm.{__name__}")

_VARIABLES = ("CCL_", "FI_", "ZE_", "VLLM_ARC_COLLECTIVE", "VLLM_ARC_GRAPHS", "VLLM_ARC_RANK_")


class Verdict(pydantic.BaseModel, strict=True, extra="forbid"):
    """The result of a group's trials."""

    version: Literal[1]
    link: str | None  # a candidate's name, or None for plain host staging
    in_graphs: bool
    findings: list[str]  # a phrase about each link that was tried
    is_peer_unusable: bool


def identity() -> dict[str, Any]:
    """Returns what a verdict depends on at this rank. A change in any of it voids the verdict."""
    device, modules = current_device(), hashlib.sha256()
    for kernel in device.manifest.kernels.values():
        if kernel.family == "staging":
            modules.update(kernel.path.read_bytes())
    return {
        "card": [device.card.name, device.uuid],
        "driver": [device.driver, os.uname().release],
        "versions": [metadata.version("vllm-arc"), str(torch.__version__), oneccl.version()],
        "kernels": modules.hexdigest(),
        "variables": {k: v for k, v in sorted(os.environ.items()) if k.startswith(_VARIABLES)},
    }


def path_of(everything: object) -> Path:
    """Returns the file of the verdict that depends on `everything`, which JSON must hold."""
    digest = hashlib.sha256(json.dumps(everything).encode()).hexdigest()
    return envs.cache_directory() / "links" / f"{digest[:24]}.json"


def load(path: Path) -> Verdict | None:
    """Returns the stored verdict. A damaged file, or one of another version, counts as none."""
    try:
        return Verdict.model_validate_json(path.read_bytes())
    except (OSError, ValueError):
        return None


def forget(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def store(path: Path, verdict: Verdict) -> None:
    """Stores a verdict, and only warns if the cache is not writable."""
    try:
        atomic_write.write_whole(path, verdict.model_dump_json(indent=2))
    except OSError as error:
        logger.warning(
            "The choice of a link could not be kept (%s), so every start will try them all. "
            "Set VLLM_CACHE_ROOT to a writable directory.",
            error,
        )
