"""Maps a GGUF file, or all parts of a split one, into memory."""

import struct
import warnings
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from vllm_arc.gguf.paths import GgufError, is_gguf, part_names

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
_DOWNLOAD_AGAIN = "Download it again."
_REQUIRED: Any = object()


@dataclass(frozen=True)
class GgufTensor:
    """A tensor as the file stores it. Blocks never span rows, so rows can be picked freely."""

    type: str  # ggml's name, such as Q4_K
    data: Tensor  # floats [..., k], or blocks as uint8 [..., bytes of a row]
    column_order: Tensor | None = None  # if given, column i of the model is the file's column [i]
    scale: Tensor | None = None  # [1] or [experts], by which NVFP4's values are multiplied

    @property
    def shape(self) -> tuple[int, ...]:
        if self.type in FLOATS:
            return tuple(self.data.shape)
        kind = gguf.GGMLQuantizationType[self.type]
        return gguf.quant_shape_from_byte_shape(self.data.shape, kind)

    def __getitem__(self, rows: Any) -> "GgufTensor":
        return replace(self, data=self.data[rows])

    def floats(self) -> Tensor:
        """Returns the values in float32."""
        if self.type in FLOATS:
            return self.data.float()
        kind = gguf.GGMLQuantizationType[self.type]
        values = torch.from_numpy(gguf.dequantize(self.data.numpy(), kind))
        return values if self.scale is None else values * self.scale


@dataclass
class GgufFile:
    path: Path  # of the first part
    metadata: dict[str, Any]  # the model's own keys have lost the architecture's name in front
    tensors: dict[str, GgufTensor]

    @property
    def architecture(self) -> str:
        return self.get("general.architecture")

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        if (value := self.metadata.get(key, default)) is _REQUIRED:
            raise self.refusal(f"its metadata lacks {key}", _DOWNLOAD_AGAIN)
        return value

    def tensor(self, name: str) -> GgufTensor:
        if name not in self.tensors:
            raise self.refusal(f"it lacks the tensor {name}", _DOWNLOAD_AGAIN)
        return self.tensors[name]

    def refusal(self, problem: str, way_out: str) -> GgufError:
        return _refusal(self.path, problem, way_out)


def _refusal(path: Path, problem: str, way_out: str) -> GgufError:
    return GgufError(f"vllm-arc cannot load {path}: {problem}. {way_out}")


class _Reader(gguf.GGUFReader):
    """Reads an array in one piece. The library's own way takes tens of seconds on a vocabulary."""

    def __init__(self, path: Path) -> None:
        self._path = path
        super().__init__(path)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if self.byte_order != "I":
            raise _refusal(self._path, "it is big-endian", "Use a little-endian file.")
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        view, at = self.data.data, orig_offs + 12
        kind, count = struct.unpack_from("<IQ", view, orig_offs)
        if kind == gguf.GGUFValueType.STRING:
            values = []
            for _ in range(count):
                start = at + 8
                at = start + struct.unpack_from("<Q", view, at)[0]
                values.append(str(view[start:at], "utf-8", "replace"))
        else:
            numbers = np.frombuffer(view, self.gguf_scalar_to_np[kind], count, at)
            values, at = numbers.tolist(), at + count * numbers.itemsize
        return at - orig_offs, [values], [0], [gguf.GGUFValueType.ARRAY]

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        """Names what the library would report as a wrong shape or a bad number."""
        needed = 0
        for field in fields:
            *_, shape, (kind,), (offset,) = field.parts
            if kind not in gguf.GGML_QUANT_SIZES:
                problem = f"{field.name} has ggml's type {kind}, which the gguf package lacks"
                raise _refusal(self._path, problem, "Use another quantization of the model.")
            values, size = gguf.GGML_QUANT_SIZES[kind]
            end = int(start_offs) + int(offset) + prod(shape.tolist()) // values * size
            needed = max(needed, end)
        if needed > len(self.data):
            problem = f"it is truncated, with {len(self.data):,} of {needed:,} bytes"
            raise _refusal(self._path, problem, _DOWNLOAD_AGAIN)
        super()._build_tensors(start_offs, fields)

    def metadata(self) -> dict[str, Any]:
        array = [gguf.GGUFValueType.ARRAY]
        return {
            key: field.parts[-1] if field.types == array else field.contents()
            for key, field in self.fields.items()
        }


def _mapped(tensor: gguf.ReaderTensor) -> GgufTensor:
    with warnings.catch_warnings(action="ignore"):  # the mapping is read-only, and is only read
        data = torch.from_numpy(tensor.data)
    name = tensor.tensor_type.name
    return GgufTensor(name, data.view(FLOATS.get(name, data.dtype)))


def _open(path: Path) -> tuple[_Reader, dict[str, Any]]:
    """Returns the reader and the metadata of one part."""
    if not is_gguf(path):
        raise _refusal(path, "it is not a GGUF file", _DOWNLOAD_AGAIN)
    try:
        reader = _Reader(path)
        return reader, reader.metadata()
    except GgufError:
        raise
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        problem = f"its header is truncated or damaged ({error})"
        raise _refusal(path, problem, _DOWNLOAD_AGAIN) from None


def extents(path: Path, name: str) -> list[tuple[int, int]]:
    """Returns the offset and the size of the tensor `name`, if this part has it."""
    found = (tensor for tensor in _open(path)[0].tensors if tensor.name == name)
    return [(int(tensor.data_offset), int(tensor.n_bytes)) for tensor in found]


def _read_part(path: Path) -> GgufFile:
    reader, metadata = _open(path)
    prefix = f"{metadata.get('general.architecture')}."
    return GgufFile(
        path,
        {key.removeprefix(prefix): value for key, value in metadata.items()},
        {tensor.name: _mapped(tensor) for tensor in reader.tensors},
    )


def read(path: Path) -> GgufFile:
    """Reads the header of the file at `path`, which may be any part of a split file.

    Raises GgufError if the file is damaged or a part is missing.
    """
    paths = [path.with_name(name) for name in part_names(path.name)]
    if missing := [part.name for part in paths if not part.exists()]:
        problem = f"it has {len(paths)} parts, and lacks {', '.join(missing)}"
        raise _refusal(path, problem, "Put all parts into one directory.")
    whole, *others = parts = [_read_part(part) for part in paths]
    if (count := whole.get("split.count", 1)) > len(paths):
        way_out = f"Name the parts NAME-00001-of-{count:05}.gguf and so on, in one directory."
        raise whole.refusal(f"it is one of {count} parts", way_out)
    for part in others:
        whole.tensors |= part.tensors
    for number, part in enumerate(parts):
        stated = part.get("split.no", 0), part.get("split.tensors.count", len(whole.tensors))
        if stated != (number, len(whole.tensors)):
            raise whole.refusal("its parts do not belong together", "Download them again.")
    return whole
