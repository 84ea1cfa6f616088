"""Explains a checkpoint file that cannot be read."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from safetensors import SafetensorError, safe_open
from vllm.config import VllmConfig


def _unreadable_files(config: VllmConfig) -> Iterator[str]:
    model = config.model_config
    folder = Path(model.model)
    if not folder.is_dir():
        where = {"revision": model.revision, "cache_dir": config.load_config.download_dir}
        cached = huggingface_hub.try_to_load_from_cache(model.model, "config.json", **where)
        folder = Path(cached).parent if isinstance(cached, str) else folder
    for path in sorted(folder.glob("*.safetensors")):
        try:
            with safe_open(path, "pt"):
                pass
        except SafetensorError:
            yield str(path)


@contextlib.contextmanager
def naming_damaged_files(config: VllmConfig) -> Iterator[None]:
    """Turns a safetensors error, which names no file, into one that names the damaged files."""
    try:
        yield
    except SafetensorError as error:
        files = ", ".join(_unreadable_files(config)) or f"A file of {config.model_config.model}"
        raise ValueError(
            f"{files} is truncated or damaged ({error}). Delete it and download it again."
        ) from None
