"""Finds the files that describe a model, without downloading its weights."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from safetensors import SafetensorError, safe_open
from vllm.transformers_utils.repo_utils import get_hf_file_bytes, hf_api

from vllm_arc.gguf import locate
from vllm_arc.gguf.paths import is_gguf

PLACEHOLDER = "MODEL"
_HUB_URL = re.compile(r"^(https://)?(huggingface|hf)\.co/([^/]+/[^/?#]+).*")
_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Source:
    name: str  # for `vllm serve`
    readable: str  # for vLLM to read the config from here
    chat_template: str | None = None  # None if it is not known
    tensor_names: tuple[str, ...] = ()  # none if they are not known


def _json(path: Path, content: bytes) -> dict:
    try:
        settings = json.loads(content)
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{path} does not hold a JSON object.")
    return settings


def _checkpoint(name: str, revision: str | None) -> Source:
    """Describes a directory or a repository."""

    def read(file: str) -> bytes | None:
        return get_hf_file_bytes(file, name, revision)

    def settings(file: str) -> dict:
        return _json(Path(name, file), read(file) or b"{}")

    if not (settings("config.json") or read("params.json")):
        locate.refuse_without_tag(name, revision, None)
        if Path(name).is_dir():
            raise ValueError(f"{name} has no config.json. Name the directory of one model.")
        raise ValueError(
            f"{name} is no file or directory, and Hugging Face gave no config.json for it. Check "
            "the name and the connection. A gated model needs `hf auth login`."
        )
    template = (read("chat_template.jinja") or b"").decode() or None
    for file in ("chat_template.json", "tokenizer_config.json"):
        if not template and (found := settings(file)):
            template = str(found.get("chat_template") or "")
    names = tuple(settings(_INDEX).get("weight_map", ()))
    if not names and (single := Path(name, "model.safetensors")).is_file():
        try:
            with safe_open(single, "pt") as file:
                names = tuple(file.keys())
        except SafetensorError as error:
            raise ValueError(f"{single} is truncated or damaged ({error}).") from None
    return Source(name, name, template, names)


def _gguf(name: str, revision: str | None, scratch: Path) -> Source:
    from vllm_arc.gguf import dialects, remote

    repository, _, tag = name.rpartition(":")
    is_remote = repository and not (Path(name).exists() or Path(repository).exists())
    if is_remote and not huggingface_hub.constants.HF_HUB_OFFLINE:
        try:
            files = hf_api().list_repo_files(repository, revision=revision)
        except (OSError, ValueError, huggingface_hub.errors.HTTPError) as error:
            raise ValueError(
                f"Hugging Face gave no files for {repository} ({type(error).__name__}). Write "
                "OWNER/REPOSITORY:TAG, or for an Ollama model the path that `ollama show "
                "--modelfile` gives."
            ) from None
        path = remote.headers(repository, locate.choose(repository, tag, files), revision, scratch)
    else:
        path = locate.locate(name, revision, None, None)
    return Source(name, str(path), dialects.read(path).get("tokenizer.chat_template", ""))


def find(given: str, revision: str | None, scratch: Path) -> Source:
    """Describes what the user has named. Files that stand in for it are written to `scratch`."""
    path = Path(given).expanduser()
    name = str(path) if path.exists() else _HUB_URL.sub(r"\3", given.strip())
    name = f"./{name}" if name.startswith("-") else name
    if not path.is_file() or is_gguf(path) or path.suffix == ".gguf":
        return (
            _gguf(name, revision, scratch)
            if locate.names_gguf(name)
            else _checkpoint(name, revision)
        )
    has_weights = any(file.suffix in (".safetensors", ".bin") for file in path.parent.iterdir())
    if has_weights and (path.name == "config.json" or path.suffix in (".safetensors", ".bin")):
        return _checkpoint(str(path.parent.absolute()), revision)
    settings = _json(path, path.read_bytes())
    if "model_type" not in settings:
        raise ValueError(f"{path} is not a model's config.json, since it has no model_type.")
    (scratch / "config.json").write_text(json.dumps(settings))
    return Source(PLACEHOLDER, str(scratch))
