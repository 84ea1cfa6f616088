"""Caches traces on disk, so that Dynamo runs only at a model's first start.

A trace is stored before fusion and holds no weights. A stale or damaged one is traced again.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path

import torch
from vllm import envs as vllm_envs
from vllm.config import VllmConfig
from vllm.logger import init_logger

from vllm_arc import envs
from vllm_arc.compilation.trace_format import Trace, module_tensors
from vllm_arc.device import current_device
from vllm_arc.utils import atomic_write

logger = init_logger(f"vllm.{__name__}")

_PACKAGE = Path(__file__).resolve().parents[1]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()


def _file_digests(paths: Iterable[Path | str]) -> dict[str, str]:
    # Code that was compiled from a string has no file.
    found = (path for path in map(Path, paths) if path.is_file())
    return {str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in found}


def _describe(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype, value.device
    return value if isinstance(value, bool | int | float | str | None) else type(value)


def key(config: VllmConfig, module: torch.nn.Module, arguments: Mapping[str, object]) -> str:
    """Returns a digest of all that a trace depends on, except the model's source files.

    Those are known only after tracing, so the entry lists them and `load` checks them.
    """
    return _digest(
        [
            [metadata.version(name) for name in ("vllm", "transformers")],
            torch.__version__,
            # This versions the format: an entry that other code wrote is never opened.
            _file_digests(_PACKAGE.rglob("*.py")),
            current_device().manifest.target,
            config.compile_factors(),
            config.model_config.hf_config.to_json_string(),
            config.compilation_config.splitting_ops,
            # The ops look their tuned plans up as they run, so a trace holds none.
            vllm_envs.compile_factors() | {"VLLM_ARC_TUNE": None},
            {name: _describe(value) for name, value in arguments.items()},
            {name: _describe(value) for name, value in module_tensors(module).items()},
            # Dynamo bakes numbers into the graph, and a checkpoint may have supplied them.
            {
                prefix: (
                    type(layer),
                    {name: _describe(value) for name, value in vars(layer).items()},
                )
                for prefix, layer in module.named_modules()
            },
        ]
    )


def _path(entry: str) -> Path:
    return envs.cache_directory() / "traces" / f"{entry}.json"


def load(entry: str) -> Trace | None:
    """Returns the trace stored under the key `entry`, if it is intact and current."""
    if vllm_envs.VLLM_DISABLE_COMPILE_CACHE:
        return None
    try:
        stored = json.loads(_path(entry).read_text())
        intact = stored["digest"] == _digest(stored["trace"])
        current = stored["sources"] == _file_digests(stored["sources"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return stored["trace"] if intact and current else None


def store(entry: str, trace: Trace, sources: Iterable[Path]) -> None:
    """Stores `trace` under the key `entry`, with digests of the files that Dynamo traced."""
    if vllm_envs.VLLM_DISABLE_COMPILE_CACHE:
        return
    content = {"sources": _file_digests(sources), "digest": _digest(trace), "trace": trace}
    try:
        atomic_write.write_whole(_path(entry), json.dumps(content))
    except OSError as error:
        logger.warning(
            "The trace could not be cached (%s). Set VLLM_CACHE_ROOT to a writable directory.",
            error,
        )
