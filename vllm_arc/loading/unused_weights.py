"""Finds the tensors of a checkpoint that a model's loader has silently dropped."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vllm_arc.loading.tensor_order import block_of

# Calling one of these on a tensor does not count as using it.
_QUERIES = ("__get__", "__len__", "dim", "size", "numel", "element_size", "is_floating_point")
# Tensors that checkpoints often hold and that a model may drop.
_SPARE = re.compile(
    r"inv_freq$|(cos|sin)_cached$|position_ids$|masked_bias$|_extra_state$|num_batches_tracked$"
    # These serve only an fp8 cache, or attention that computes in fp8.
    r"|\.([qkv]|kv|prob)_(scale|zero_point)$|\.(q|[kv]_cache)\.scale$"
    r"|\.([qkv]_proj\.|prob_)output_scale$"
    # A drafter's map from the model's vocabulary to its own, which only its training needs.
    r"|^t2d$"
)
# The config keys that count the multi-token prediction (MTP) layers after the model's own.
_DRAFT_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")


@dataclass
class Use:
    """What a loader has done with one tensor."""

    shape: torch.Size
    bias: Tensor | None  # kept, because a bias of zeros may be dropped
    whole: bool = False
    narrowed: tuple[int, int] | None = None  # a dimension, and how far along it was read

    @property
    def touched(self) -> bool:
        return self.whole or self.narrowed is not None


class _TrackedTensor(Tensor):
    """A tensor that records in `use` whatever reads it. Operations on it give plain tensors."""

    use: Use

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        name = function.__name__
        if name == "narrow" and len(args) == 4:
            tensor, dim, start, length = args
            tensor.use.narrowed = max(tensor.use.narrowed or (0, 0), (dim, start + length))
        elif name not in _QUERIES or isinstance(result, Tensor):
            for given in (*args, *(kwargs or {}).values()):
                for tensor in given if isinstance(given, list | tuple) else (given,):
                    mark_used(tensor)
        return result


def mark_used(tensor: object) -> None:
    """Counts a tracked tensor as used.

    This is also called for a tensor that a model drops by name, since vLLM knows that to be spare.
    """
    if isinstance(tensor, _TrackedTensor):
        tensor.use.whole = True


class Ledger:
    """Records how a model's loader uses each tensor of a checkpoint."""

    def __init__(self) -> None:
        self._uses: dict[str, Use] = {}

    def watch(self, name: str, tensor: Tensor) -> Tensor:
        """Returns a tracked alias of `tensor`, to give to the model's loader."""
        watched = tensor.as_subclass(_TrackedTensor)
        bias = tensor.clone() if name.endswith(".bias") and tensor.dim() == 1 else None
        watched.use = self._uses[name] = Use(tensor.shape, bias)
        return watched

    def too_large(self) -> list[str]:
        """Returns the names of the tensors that are larger than the config implies.

        The loader has read only a first part of each. Only the last tensor parallel rank can tell.
        """
        return [
            name
            for name, use in self._uses.items()
            if not use.whole and use.narrowed and use.narrowed[1] < use.shape[use.narrowed[0]]
        ]

    def unused(self, text_config: Any, model_is_partial: bool) -> Iterator[str]:
        """Yields the names of the tensors that the loader has dropped and should not have.

        A partial model, such as a pipeline stage or one without its vision tower, may leave whole
        blocks out. It must still use every tensor of the blocks that it has.
        """
        in_use = {block_of(name) for name, use in self._uses.items() if use.touched}
        first = getattr(text_config, "num_hidden_layers", 0)
        drafts = max(getattr(text_config, key, 0) or 0 for key in _DRAFT_LAYERS)
        draft_blocks = tuple(f"layers.{layer}" for layer in range(first, first + drafts))
        for name, use in self._uses.items():
            if use.touched or _SPARE.search(name):
                continue
            # Old GPT models keep their causal mask under that name.
            if name.endswith(".bias") and (use.bias is None or not use.bias.any()):
                continue
            block = block_of(name)
            # An unused LM head is fine: if the model needs one, missing_weights reports it.
            known = name.endswith("lm_head.weight") or "mtp" in name.split(".")
            if block in in_use or not (model_is_partial or known or block.endswith(draft_blocks)):
                yield name
