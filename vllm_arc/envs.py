"""Reads and validates the environment variables of vllm-arc."""

import math
import os
from collections.abc import Callable
from pathlib import Path

DEVICES = ("auto", "xpu", "cpu")
KERNELS = ("auto", "xe2", "xehpg", "generic")
GRAPHS = ("auto", "native", "sycl", "list")
TUNE = ("auto", "stored", "off", "short", "full", "again")
COLLECTIVES = ("auto", "host", "peer", "kernels", "copies")
_NO_LIMIT = 1e6  # seconds; the longest timeout, which also stands for none


def _choice(name: str, allowed: tuple[str, ...]) -> str:
    value = os.environ.get(name, "").strip().lower() or "auto"
    if value not in allowed:
        raise ValueError(f"{name}={os.environ[name]!r} is not valid. Use {' or '.join(allowed)}.")
    return value


def device() -> str:
    """Returns which device to serve on: one of `DEVICES`."""
    return _choice("VLLM_ARC_DEVICE", DEVICES)


def kernels() -> str:
    """Returns which kernel target to use: one of `KERNELS`."""
    return _choice("VLLM_ARC_KERNELS", KERNELS)


def kernel_directory() -> Path | None:
    """Returns the directory that replaces the shipped kernels, with a subdirectory per target."""
    value = os.environ.get("VLLM_ARC_KERNEL_DIR")
    return Path(value) if value else None


def graphs() -> str:
    """Returns which kind of graph to record steps with: one of `GRAPHS`."""
    return _choice("VLLM_ARC_GRAPHS", GRAPHS)


def selftest() -> bool:
    """Returns whether the kernels are checked when an engine starts."""
    return _choice("VLLM_ARC_SELFTEST", ("auto", "off")) == "auto"


def tune() -> str:
    """Returns what a start does about tuned plans: one of `TUNE`."""
    return _choice("VLLM_ARC_TUNE", TUNE)


def collectives() -> str:
    """Returns which links between cards are tried: one of `COLLECTIVES`."""
    return _choice("VLLM_ARC_COLLECTIVES", COLLECTIVES)


def collective_graphs() -> bool:
    """Returns whether a step's graph may hold its collectives."""
    return _choice("VLLM_ARC_COLLECTIVE_GRAPHS", ("auto", "off")) == "auto"


def _seconds(name: str) -> float | None:
    if not (text := os.environ.get(name, "").strip()):
        return None
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= _NO_LIMIT:
        raise ValueError(
            f"{name}={text!r} is not valid. Use a number of seconds, or 0 for no limit."
        )
    return seconds


def step_timeout() -> float | None:
    """Returns a step's time limit in seconds: 0 for no limit, None for the device's default."""
    return _seconds("VLLM_ARC_STEP_TIMEOUT")


def rank_timeout() -> float:
    """Returns how many seconds a rank waits for the others to start, or for a link's check."""
    seconds = _seconds("VLLM_ARC_RANK_TIMEOUT")
    return 120.0 if seconds is None else seconds or _NO_LIMIT


def cache_directory() -> Path:
    """Returns our directory within vLLM's cache, without importing vLLM."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("VLLM_CACHE_ROOT") or caches / "vllm").expanduser() / "arc"


# The platform registers these with vLLM.
VARIABLES: dict[str, Callable[[], object]] = {
    "VLLM_ARC_DEVICE": device,
    "VLLM_ARC_KERNELS": kernels,
    "VLLM_ARC_KERNEL_DIR": kernel_directory,
    "VLLM_ARC_GRAPHS": graphs,
    "VLLM_ARC_SELFTEST": selftest,
    "VLLM_ARC_TUNE": tune,
    "VLLM_ARC_STEP_TIMEOUT": step_timeout,
    "VLLM_ARC_RANK_TIMEOUT": rank_timeout,
    "VLLM_ARC_COLLECTIVES": collectives,
    "VLLM_ARC_COLLECTIVE_GRAPHS": collective_graphs,
}
