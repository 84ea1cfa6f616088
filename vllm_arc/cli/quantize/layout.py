"""The compressed-tensors form of our load-time schemes: its config, and each layer's tensors."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from vllm_arc.cli.quantize.survey import Matrix
from vllm_arc.ops import quantize
from vllm_arc.ops.weight_formats import FP8, QuantizedWeight

BITS = {"sym_int4": 4, "sym_int8": 8, "fp8": 8}


@dataclass(frozen=True)
class Layout:
    settings: dict[str, Any]  # the quantization_config
    group_sizes: dict[str, int]  # by layer


def _refusal(architecture: str, problem: str) -> ValueError:
    return ValueError(
        f"vllm-arc cannot save a {architecture}, because {problem}. Serve it with --quantization "
        "instead"
    )


def _transformers_names(
    directory: Path, architecture: str, layers: Sequence[str]
) -> tuple[dict[str, str | None], set[str]]:
    """Returns Transformers' name for each of a checkpoint's layers, which is None for an expert
    that it stacks with the others, and the names of all its linear layers."""
    if (kind := getattr(transformers, architecture, None)) is None:
        raise _refusal(architecture, "Transformers has no such model")
    with torch.device("meta"):
        model = kind(kind.config_class.from_pretrained(directory))
    linear = {name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}
    transforms, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [one for one in transforms if isinstance(one, WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, WeightConverter)]
    names: dict[str, str | None] = {}
    for layer in layers:
        key, pattern = rename_source_key(
            f"{layer}.weight", renamings, converters, model.base_model_prefix, state
        )
        if key in state and pattern and "*" in pattern:
            names[layer] = None
        elif key.removesuffix(".weight") in linear and not pattern:
            names[layer] = key.removesuffix(".weight")
        else:
            what = "its experts one by one" if ".experts." in layer else f"a quantized {layer}"
            raise _refusal(architecture, f"Transformers could not load {what}")
    return names, linear


def _group(scheme: str, size: int, targets: list[str]) -> dict[str, Any]:
    weights = {
        "num_bits": BITS[scheme],
        "type": "float" if scheme == "fp8" else "int",
        "symmetric": True,
        "strategy": "group",
        "group_size": size,
        "dynamic": False,
    }
    return {"targets": targets, "weights": weights, "input_activations": None}


def describe(
    directory: Path,
    architecture: str,
    scheme: str,
    matrices: Sequence[Matrix],
    kept: Mapping[str, Tensor],
) -> Layout:
    """Lays out the checkpoint of `directory` anew, with the tensors `kept` as they are.

    Raises ValueError if Transformers could not load the result.
    """
    sizes = {}
    for matrix in matrices:
        k = matrix.view.shape[1]
        size = sizes[matrix.layer] = (
            FP8.group_sizes[0] if scheme == "fp8" else quantize.group_size_for(k)
        )
        if k % size:
            problem = f"{matrix.layer} has rows of {k}, which groups of {size} do not divide"
            raise _refusal(architecture, problem)
    names, linear = _transformers_names(directory, architecture, list(sizes))
    experts = [layer for layer, name in names.items() if name is None]
    if experts and scheme == "fp8":
        raise ValueError(
            "Transformers cannot load experts in FP8 with grouped scales. Use --scheme sym_int8"
        )
    # Transformers reads all experts by the group that targets every linear layer.
    usual = (
        min(sizes[layer] for layer in experts)
        if experts
        else Counter(sizes.values()).most_common()[0][0]
    )
    sizes |= dict.fromkeys(experts, usual)
    groups = [_group(scheme, usual, ["Linear"])]
    for size in sorted(set(sizes.values()) - {usual}):
        targets = [name for layer, name in names.items() if name and sizes[layer] == size]
        groups.append(_group(scheme, size, targets))
    if not experts:
        groups.reverse()  # compressed-tensors warns of each name that follows the general target
    # Other engines also have linear layers where Transformers has none: routers and an MTP layer.
    others = {
        n.removesuffix(".weight") for n, t in kept.items() if n.endswith(".weight") and t.dim() == 2
    }
    others = {name for name in others if "mtp" not in name.split(".")}
    ignored = sorted((linear | others) - set(names.values()))
    ignored += ["re:.*lm_head$"]  # a multimodal model's has a longer name in vLLM
    ignored += [r"re:(.*\.)?mtp\..*"] * any("mtp" in name.split(".") for name in kept)
    settings = {
        "quant_method": "compressed-tensors",
        "format": "naive-quantized" if scheme == "fp8" else "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": ignored,
    }
    return Layout(settings, sizes)


def tensors_of(weight: QuantizedWeight, group_size: int) -> dict[str, Tensor]:
    """Returns a layer's tensors, on the host. `group_size` divides the weight's own."""
    codes = weight.codes.contiguous()
    scales = weight.scales.repeat_interleave(weight.group_size // group_size, dim=1).cpu()
    if weight.format is FP8:
        return {"weight": codes.cpu().view(torch.float8_e4m3fn), "weight_scale": scales}
    # A word holds its codes from the lowest bits up, each with half of its range added, as ours do.
    octets = codes if weight.format.bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    return {
        "weight_packed": octets.cpu().view(torch.int32),
        "weight_scale": scales,
        "weight_shape": torch.tensor(codes.shape),
    }
