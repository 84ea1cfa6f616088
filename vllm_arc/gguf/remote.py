"""Copies what describes a GGUF file from the hub, and leaves its weights there."""

from pathlib import Path

import huggingface_hub
from vllm.transformers_utils.repo_utils import hf_api

from vllm_arc.gguf import reader
from vllm_arc.gguf.paths import part_names

_HEADER_BYTES = 32 << 20  # about twice what the largest vocabularies take
_READ_FOR_THE_CONFIG = "rope_freqs.weight"


def _copy(url: str, path: Path, start: int, count: int) -> None:
    headers = huggingface_hub.utils.build_hf_headers() | {
        "Range": f"bytes={start}-{start + count - 1}"
    }
    with (
        huggingface_hub.get_session().stream("GET", url, headers=headers) as reply,
        path.open("r+b") as file,
    ):
        huggingface_hub.hf_raise_for_status(reply)
        file.seek(start if reply.status_code == 206 else 0)  # a mirror may ignore the range
        for piece in reply.iter_bytes():
            file.write(piece)
            if file.tell() >= start + count:
                break


def headers(repository: str, name: str, revision: str | None, directory: Path) -> Path:
    """Writes each part of the file `name` as a sparse file of its full size, in which the weights
    are zeros. Returns the path of the first."""
    parts = part_names(name)
    directory.mkdir(exist_ok=True)
    for part in parts:
        url = huggingface_hub.hf_hub_url(repository, part, revision=revision)
        size, path = hf_api().get_hf_file_metadata(url=url).size, directory / Path(part).name
        with path.open("wb") as file:
            file.truncate(size)
        _copy(url, path, 0, min(size, _HEADER_BYTES))
        for start, count in reader.extents(path, _READ_FOR_THE_CONFIG):
            _copy(url, path, start, count)
    return directory / Path(parts[0]).name
