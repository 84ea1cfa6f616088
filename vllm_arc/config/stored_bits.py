"""Reads from a checkpoint's quantization_config how many bits each layer's weights take.

Tools leave some layers in 16 bits, and in a hybrid those may be half of the checkpoint's size.
Where a config is unclear, the result is the smaller width.
"""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

Settings = dict[str, Any]

# Each tool's key for the layers that it has left alone.
_KEPT = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules", "exclude")


def _widths(settings: Any) -> Iterator[float]:
    """Yields the bits per weight, with scales, of every format that `settings` names."""
    if not isinstance(settings, dict):
        return
    name = str(settings.get("quant_algo") or settings.get("dtype") or settings.get("quant_method"))
    bits = next((settings[key] for key in ("bits", "w_bit", "num_bits") if key in settings), None)
    if isinstance(bits, int):
        group = settings.get("group_size") or settings.get("q_group_size")
        is_float = "fp" in str(settings.get("data_type")) or settings.get("type") == "float"
        yield bits + (
            (8 if is_float else 16) / group if isinstance(group, int) and group > 0 else 0
        )
    elif "fp4" in name.lower():
        yield 4.5 if "nvfp4" in name.lower() else 4.25
    elif "fp8" in name.lower():
        yield 8
    for key, value in settings.items():
        if not re.search("activation|_tensors|kv_cache", key):
            yield from _widths(value)


def _matches(patterns: Iterable[str], layer: str) -> bool:
    """Returns whether a pattern names `layer` or a module that holds it.

    A multimodal checkpoint has `language_model` in the names, before or after `model`.
    """
    layer = layer.replace("language_model.", "")
    names = layer, f"language_model.{layer}", layer.replace("model.", "model.language_model.", 1)
    dotted = [f".{name}." for name in names]
    for pattern in patterns:
        if pattern.startswith("re:"):
            found = any(re.match(pattern[3:], name) for name in names)
        elif "*" in pattern:
            found = any(fnmatchcase(name, f"*.{pattern}.*") for name in dotted)
        else:
            found = any(f".{pattern.strip('.')}." in name for name in dotted)
        if found:
            return True
    return False


def bits_of(settings: Settings, layer: str) -> float:
    """Returns the bits per weight of a linear layer, by its name in Transformers."""
    settings = settings.get("quantization", settings)  # ModelOpt's side file nests them
    kept = [pattern for key in _KEPT for pattern in settings.get(key) or ()]
    kept += [f"re:{key[2:]}" for key in settings.get("dynamic") or () if key.startswith("-:")]
    if _matches(kept, layer):
        return 16
    groups = list((settings.get("config_groups") or {}).values())
    named = [group for group in groups if _matches(group.get("targets") or (), layer)]
    own = settings.get("extra_config") or settings.get("quantized_layers") or {}
    named += [one for name, one in own.items() if _matches([name], layer)]
    general = [group for group in groups if "Linear" in (group.get("targets") or ())]
    for candidates in (named, general, [settings]):
        if widths := [width for one in candidates for width in _widths(one)]:
            return min(widths)
    return 4
