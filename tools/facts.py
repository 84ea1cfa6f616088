"""Collects the sizes and formats that all targets share, for the `facts` of a manifest.

Each is stated once, in the catalog or in a C++ header. The package reads them back as
`vllm_arc.device.manifest.CatalogFacts`, which says what each one means.
"""

import re
from typing import Any

from tools import catalog, targets
from tools.entry import CSRC, TORCH_DTYPES


def _find(header: str, pattern: str, what: str) -> str:
    code = re.sub(r"//.*", "", (CSRC / header).read_text())
    found = re.findall(pattern, code)
    if len(found) != 1:
        raise SystemExit(f"The manifest needs exactly one {what} in csrc/{header}.")
    return found[0]


def _constant(header: str, name: str) -> int:
    pattern = rf"constexpr int {name} = (\d+);"
    return int(_find(header, pattern, f"`constexpr int {name} = <number>;`"))


def _enum(header: str, name: str) -> dict[str, int]:
    """Returns the value of each enumerator, by its name in C++."""
    body = _find(header, rf"enum {name}\b[^{{]*\{{([^}}]*)\}}", f"`enum {name}`")
    values, value = {}, -1
    for enumerator, explicit in re.findall(r"(\w+)(?:\s*=([^,]+))?", body):
        value = values[enumerator] = int(explicit) if explicit else value + 1
    return values


def _python_name(enumerator: str) -> str:
    return catalog.snake_case(enumerator.removeprefix("k"))


def _weight_format(name: str, row: catalog.FormatRow) -> dict[str, Any]:
    return {
        "bits": row.bits,
        "group_sizes": row.group_sizes,
        "scale_dtype": TORCH_DTYPES[row.scale] if row.scale else None,
        "integer": row.integer,
        "kernels": catalog.kernel_format(name),
        "coding": row.coding and _python_name(row.coding),
    }


def _kv_coding(enumerator: str, code: int) -> dict[str, int]:
    bits, scale_bytes = catalog.KV_CODING_SIZES[enumerator]
    return {"code": code, "bits": bits, "scale_bytes": scale_bytes}


def collect() -> dict[str, Any]:
    """Returns the fields of CatalogFacts, in a form that JSON can hold."""
    activations = _enum("fused/activations.hpp", "Activation")
    codings = _enum("attention/packed_block.hpp", "Coding")
    return {
        "weight_formats": {
            name: _weight_format(name, row) for name, row in catalog.WEIGHT_FORMATS.items()
        },
        "scale_codings": {
            _python_name(name): code
            for name, code in _enum("gemm/block_scales.hpp", "ScaleCoding").items()
        },
        "k_tile_size": _constant("gemm/formats.hpp", "kKTileSize"),
        "no_activation": activations.pop("kNoActivation"),
        "activations": {_python_name(name): code for name, code in activations.items()},
        "head_sizes": targets.HEAD_SIZES,
        "packed_head_sizes": targets.PACKED_HEAD_SIZES,
        "mla_head_size": targets.MLA_HEAD_SIZE,
        "narrow_sizes": targets.NARROW_SIZES,
        "kv_codings": {
            _python_name(name): _kv_coding(name, code) for name, code in codings.items()
        },
        "kv_strip": _constant("attention/packed_block.hpp", "kStrip"),
        "shortest_split": _constant("attention/splits.hpp", "kShortest"),
        "longest_split": _constant("attention/splits.hpp", "kLongest"),
        "router_sizes": catalog.ROUTER_SIZES,
        "gdn_head_size": _constant("gdn/sequence.hpp", "kHead"),
        "gdn_chunk_size": _constant("gdn/sequence.hpp", "kChunk"),
        "gdn_conv_width": _constant("gdn/convolution.hpp", "kConvWidth"),
        "gdn_step_tokens": catalog.GDN_STEP_TOKENS,
        "mamba_steps": catalog.MAMBA_STEPS,
    }
