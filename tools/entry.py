"""Turns a kernel instance into a translation unit and a manifest entry.

A kernel is a struct whose fields are its arguments. They are read from the header, and the
translation unit asserts the layout derived here, so Python and C++ cannot disagree about it.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tools.catalog import Instance

CSRC = Path(__file__).resolve().parents[1] / "csrc"

_FIELD = re.compile(r"^  (?:(?:In|Out)<(\w+)>|(i64|i32|u32|f32)) (\w+);", re.MULTILINE)
# The code in Python's struct module, and the size, of each scalar type.
_SCALARS = {"i64": ("q", 8), "i32": ("i", 4), "u32": ("I", 4), "f32": ("f", 4)}
TORCH_DTYPES = {
    "void": None,
    "bool": "bool",
    "i8": "int8",
    "u8": "uint8",
    "i32": "int32",
    "u32": "int32",
    "i64": "int64",
    "u64": "uint64",
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
}


@dataclass(frozen=True)
class Entry:
    """What the build makes of one instance."""

    source: str  # the C++ translation unit
    manifest: dict[str, Any]  # the fields of vllm_arc.device.manifest.KernelInfo


def _layout(instance: Instance) -> tuple[list[tuple[str, str, int, str | None]], int]:
    """Returns each field's name, struct code, offset and torch dtype, and the struct's size."""
    text = (CSRC / instance.header).read_text()
    body = text[text.index(f"struct {instance.struct} {{") :].split("\n};")[0]
    fields = []
    offset = 0
    for pointee, scalar, name in _FIELD.findall(body):
        kind, size = _SCALARS[scalar] if scalar else ("P", 8)
        dtype = TORCH_DTYPES[instance.types.get(pointee, pointee)] if pointee else None
        offset += -offset % size
        fields.append((name, kind, offset, dtype))
        offset += size
    return fields, offset + -offset % 8


def render(instance: Instance) -> Entry:
    """Returns the translation unit that compiles `instance`, and its entry in the manifest."""
    fields, size = _layout(instance)
    lines = [f'#include "{header}"' for header in instance.headers]
    lines += ["namespace arc {", "struct Config {"]
    lines += [
        f"  template <class W> using Format = {name}<W>;"
        if alias == "Format"
        else f"  using {alias} = {name};"
        for alias, name in instance.types.items()
    ]
    lines += [
        f"  static constexpr int k{name.title().replace('_', '')} = {value};"
        for name, value in instance.constants.items()
    ]
    lines += ["};", *(f"static_assert({condition});" for condition in instance.assertions)]
    lines += ["}", f"using Kernel = arc::{instance.struct}<arc::Config>;"]
    lines += [
        f"static_assert(__builtin_offsetof(Kernel, {name}) == {offset});"
        for name, _, offset, _ in fields
    ]
    lines += [f"static_assert(sizeof(Kernel) == {size});", f"XE_ENTRY({instance.name}, Kernel)"]
    manifest = {
        "op": instance.op,
        "variant": dict(instance.variant),
        "row_family": instance.row_family,
        "alternative_to": instance.alternative_to,
        "family": instance.family,
        "constants": dict(instance.constants),
        "large_registers": instance.large_registers,
        "uses_tile": instance.uses_tile,
        "fields": fields,
        "bytes": size,
    }
    return Entry("\n".join(lines) + "\n", manifest)
