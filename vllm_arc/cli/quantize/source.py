"""Finds the files of the checkpoint that is to be quantized, and the shapes of its tensors."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from safetensors import SafetensorError, safe_open
from torch import Tensor
from vllm.transformers_utils.repo_utils import hf_api

INDEX = "model.safetensors.index.json"
# Weights in any format, and the config that would make vLLM look for Mistral's own format.
_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.onnx", "*.h5", "*.msgpack")
_NOT_COPIED = (*_WEIGHTS, "*.ot", "*.tflite", "*.index.json", "params.json", "config.json", ".*")
# Sentence Transformers' modules, and further chat templates.
_COPIED_DIRECTORY = re.compile(r"\d+_\w+|additional_chat_templates")


@dataclass(frozen=True)
class Checkpoint:
    directory: Path
    files: dict[str, Path]  # by the name of each tensor
    tensors: dict[str, Tensor]  # on the meta device

    def read(self, name: str) -> Tensor:
        """Returns the tensor, mapped from its file. Its pages are let go with the tensor."""
        with safe_open(self.files[name], "pt") as file:
            return file.get_tensor(name)

    def companions(self) -> list[Path]:
        """Returns the tokenizer, the licence and the other files that a copy should keep."""
        return [
            path
            for path in sorted(self.directory.iterdir())
            if (
                _COPIED_DIRECTORY.fullmatch(path.name)
                if path.is_dir()
                else not any(map(path.match, _NOT_COPIED))
            )
        ]


def directory_of(model: str, revision: str | None, with_weights: bool) -> Path:
    """Returns the model's directory, after downloading what it lacks."""
    if (path := Path(model).expanduser()).is_dir():
        return path
    if path.name == "config.json" and path.is_file():
        return path.parent
    unwanted = [*_WEIGHTS[with_weights:], "consolidated*", "original/*", "onnx/*", "openvino/*"]
    try:
        return Path(hf_api().snapshot_download(model, revision=revision, ignore_patterns=unwanted))
    except (
        ValueError,
        huggingface_hub.errors.HTTPError,
        huggingface_hub.errors.EntryNotFoundError,
    ) as error:
        raise ValueError(
            f"{model} is no directory, and could not be had from Hugging Face "
            f"({type(error).__name__}). Check the name and the connection"
        ) from None


def open_checkpoint(directory: Path) -> Checkpoint:
    if (index := directory / INDEX).exists():
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        paths = [directory / name for name in names]
    else:
        paths = sorted(directory.glob("model*.safetensors"))
    if not paths:
        raise ValueError(
            f"{directory} has no model.safetensors. Other formats are not read, so save the model "
            "again with Transformers' save_pretrained()"
        )
    files: dict[str, Path] = {}
    tensors = {}
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    if files.setdefault(name, path) != path:
                        raise ValueError(f"Both {files[name]} and {path} hold {name}")
                    tensors[name] = file.get_tensor(name).to("meta")
        except SafetensorError as error:
            raise ValueError(f"{path} is truncated or damaged ({error})") from None
    return Checkpoint(directory, files, tensors)
