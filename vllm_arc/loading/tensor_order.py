"""Puts a checkpoint's tensors in an order that does not depend on how its files were written."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import torch
from safetensors import safe_open
from torch import Tensor

NamedTensor = tuple[str, Tensor]


def block_of(name: str) -> str:
    """Returns the numbered block that holds a tensor, such as `model.layers.3`, or its module."""
    for index, part in enumerate(parts := name.split(".")):
        if part.isdigit():
            return ".".join(parts[: index + 1])
    return name.rpartition(".")[0]


def tensor_names(path: str) -> list[str]:
    """Returns the names in a safetensors or torch.save file, without loading its data."""
    if path.endswith(".safetensors"):
        with safe_open(path, "pt") as file:
            return list(file.keys())
    return list(torch.load(path, map_location="meta", weights_only=True))


def _sorted_once_each(tensors: list[NamedTensor]) -> list[NamedTensor]:
    """Sorts tensors by name and drops duplicates. Duplicates that differ are an error."""
    distinct: dict[str, Tensor] = {}
    for name, tensor in tensors:
        first = distinct.setdefault(name, tensor)
        if first is not tensor and not (first.dtype == tensor.dtype and torch.equal(first, tensor)):
            raise ValueError(
                f"vllm-arc cannot load this checkpoint: two of its files hold different values of "
                f"{name}. Remove the file that does not belong to it."
            )
    return sorted(distinct.items())


def whole_blocks(
    tensors: Iterable[NamedTensor], names: Iterable[str]
) -> Iterator[list[NamedTensor]]:
    """Yields the tensors block by block, each block once all of its `names` have arrived.

    Tensors of a safetensors file are only mapped, so holding them back takes no memory.
    """
    expected = Counter(map(block_of, names))
    held: dict[str, list[NamedTensor]] = defaultdict(list)
    for name, tensor in tensors:
        held[block := block_of(name)].append((name, tensor))
        if len(held[block]) == expected[block]:
            yield _sorted_once_each(held.pop(block))
    # vLLM leaves some tensors unread, such as another rank's experts.
    while held:
        yield _sorted_once_each(held.pop(next(iter(held))))
