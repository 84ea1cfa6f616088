"""Finds the GGUF file that a model's name stands for, and downloads it from the hub if need be."""

import re
from pathlib import Path

import huggingface_hub
from vllm.transformers_utils.repo_utils import get_model_path, hf_api, list_repo_files

from vllm_arc.gguf.paths import PART, GgufError, is_gguf, part_names
from vllm_arc.utils.progress import DownloadBar

_TAGGED = re.compile(r"(?P<source>[^:]+):(?P<tag>\w[\w./-]*)")
# A vision tower, an importance matrix or a draft, which repositories keep beside the model.
_COMPANION = re.compile(r"mmproj|imatrix\.gguf$|(^|/)mtp-", re.IGNORECASE)


def names_gguf(model: str) -> bool:
    """Returns whether `model` is a GGUF file, or has the form REPOSITORY:TAG or DIRECTORY:TAG."""
    path = Path(model)
    return not path.is_dir() and (
        model.endswith(".gguf") or is_gguf(path) or bool(_TAGGED.fullmatch(model))
    )


def _models_among(files: list[str]) -> list[str]:
    """Returns the GGUF models among `files`, a split one by its first part."""
    wanted = (name for name in files if name.endswith(".gguf") and not _COMPANION.search(name))
    return sorted({part_names(name)[0] for name in wanted})


def choose(source: str, tag: str, files: list[str]) -> str:
    """Returns the model whose name ends in `tag`, in any case."""
    models = _models_among(files)
    ending = re.escape(PART.sub("", tag).removesuffix(".gguf"))
    stems = {name: PART.sub("", name).removesuffix(".gguf") for name in models}
    found = [name for name in models if re.search(rf"(^|[-._/]){ending}$", stems[name], re.I)]
    # Q4_K_M stands for Unsloth's UD-Q4_K_M only where there is no plain one.
    found = [name for name in found if not re.search(rf"UD-{ending}$", stems[name], re.I)] or found
    if len(found) != 1:
        problem = "several GGUF files" if found else "no GGUF file"
        choices = f"Choose among {', '.join(found or models)}." if models else "It has none at all."
        raise GgufError(f"{source} has {problem} for '{tag}'. {choices}")
    return found[0]


def locate(
    model: str, revision: str | None, download_dir: str | None, token: str | bool | None
) -> Path:
    """Returns the local path of the file, for a `model` that names_gguf() accepts."""
    # Links are not resolved, because a split file's parts are found by their names.
    if (path := Path(model).absolute()).is_file():
        return path
    if not (match := _TAGGED.fullmatch(model)):
        raise GgufError(f"There is no file {path}. For one on the hub, write REPOSITORY:Q4_K_M.")
    source = match["source"]
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        source = get_model_path(source, revision)
    name = choose(source, match["tag"], list_repo_files(source, revision=revision, token=token))
    if not Path(source).is_dir():
        source = hf_api().snapshot_download(
            source,
            revision=revision,
            allow_patterns=part_names(name),
            cache_dir=download_dir,
            token=token,
            tqdm_class=DownloadBar,
        )
    return Path(source, name).absolute()


def refuse_without_tag(model: str, revision: str | None, token: str | bool | None) -> None:
    """Raises GgufError if `model` is a directory or a repository whose only weights are GGUF."""
    if Path(model).is_dir():
        files = [path.name for path in Path(model).iterdir()]
    elif model.lower().endswith("gguf"):
        files = list_repo_files(model, revision=revision, token=token)
    else:
        return
    if any(name.endswith((".safetensors", ".bin", ".pt")) for name in files):
        return
    if models := _models_among(files):
        raise GgufError(
            f"{model} holds GGUF files. Choose one by the end of its name, as in {model}:Q4_K_M. "
            f"It has {', '.join(models)}."
        )
