"""The environment variables of vllm-arc."""

import os
from collections.abc import Callable
from pathlib import Path

DEVICES = ("auto", "xpu", "cpu")
KERNELS = ("auto", "xe2", "xehpg", "generic")


def _choice(name: str, allowed: tuple[str, ...]) -> str:
    value = os.environ.get(name, "").strip().lower() or "auto"
    if value not in allowed:
        raise ValueError(f"{name}={os.environ[name]!r} is not valid. Use {' or '.join(allowed)}.")
    return value


def device() -> str:
    return _choice("VLLM_ARC_DEVICE", DEVICES)


def kernels() -> str:
    return _choice("VLLM_ARC_KERNELS", KERNELS)


def kernel_directory() -> Path | None:
    """Kernels built elsewhere, in a directory per target, in place of the shipped ones."""
    value = os.environ.get("VLLM_ARC_KERNEL_DIR")
    return Path(value) if value else None


VARIABLES: dict[str, Callable[[], object]] = {
    "VLLM_ARC_DEVICE": device,
    "VLLM_ARC_KERNELS": kernels,
    "VLLM_ARC_KERNEL_DIR": kernel_directory,
}
