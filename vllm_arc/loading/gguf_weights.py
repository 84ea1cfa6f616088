"""Streams a GGUF file's tensors to a model, in the form that its layers take."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from vllm.config import ModelConfig
from vllm.logger import init_logger
from vllm.model_executor.models.utils import extract_layer_index

from vllm_arc.gguf import dialects, tensors
from vllm_arc.gguf.reader import FLOATS, GgufTensor
from vllm_arc.loading.tensor_order import NamedTensor
from vllm_arc.quantization import ggml_types, gguf_sizes
from vllm_arc.quantization.moe_method import ExpertsMethod
from vllm_arc.quantization.table_method import TableMethod

logger = init_logger(f"vllm.{__name__}")


def _for_a_layer(name: str, tensor: GgufTensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """Returns the tensor by its name, and beside it what a layer needs to read its blocks."""
    if tensor.type in FLOATS:
        return {name: tensor.data if name.endswith("A_log") else tensor.data.to(dtype)}
    found = {name: tensor.data, f"{name}_type": ggml_types.as_tensor(tensor.type)}
    if tensor.column_order is not None:
        found[f"{name}_column_order"] = tensor.column_order
    if tensor.scale is not None:
        found[f"{name}_scale"] = tensor.scale
    return found


def _load_experts(
    method: ExpertsMethod, projection: int, leaf: str, tensor: GgufTensor, dtype: torch.dtype
) -> None:
    for name, values in _for_a_layer(leaf, tensor, dtype).items():
        each = values.expand(len(tensor.data), -1) if name == "weight_type" else values
        method.load_projection(projection, name, each.unbind())


def by_block(
    path: Path, model: torch.nn.Module, config: ModelConfig
) -> Iterator[list[NamedTensor]]:
    """Yields the tensors of one block after another, for the model's own loader.

    Experts go straight to their layers, because each model's loader wants another layout of them.
    """
    file, is_mtp = dialects.read(path), config.hf_config.model_type.endswith("_mtp")
    methods = {name: getattr(layer, "quant_method", None) for name, layer in model.named_modules()}
    experts = {
        extract_layer_index(name): method
        for name, method in methods.items()
        if isinstance(method, ExpertsMethod)
    }
    if is_mtp:
        for method in methods.values():
            if isinstance(method, TableMethod):
                method.leave_empty()
    else:
        sizes = gguf_sizes.sizes_of(file)
        logger.info("%s", sizes.summary())
        if sizes.converted:
            logger.warning("%s", sizes.cost())
    for block in tensors.by_block(file, draft=is_mtp):
        others: dict[str, Tensor] = {}
        for name, tensor in block.items():
            if not (match := tensors.EXPERTS.fullmatch(name)):
                others |= _for_a_layer(name, tensor, config.dtype)
            elif own := experts.get(extract_layer_index(match["layer"])):  # or another stage's
                _load_experts(own, int(match["projection"]), match["leaf"], tensor, config.dtype)
        yield sorted(others.items())
