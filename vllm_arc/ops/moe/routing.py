"""Top-k routing of tokens to experts."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.device.manifest import catalog_facts
from vllm_arc.ops.kernel_lookup import DType, instance_name
from vllm_arc.ops.sampling import logits_suffix
from vllm_arc.ops.tensors import dense_rows

_KERNEL_SIZES = catalog_facts().router_sizes
MAX_EXPERTS = _KERNEL_SIZES[-1]


@functools.cache
def _kernel_name(dtype: DType, experts: int) -> str:
    size = next(size for size in _KERNEL_SIZES if size >= experts)
    return instance_name("route", dtype, experts=size)


@dataclass(frozen=True)
class Routing:
    """How a layer chooses its experts. The fields are arguments of csrc/moe/route.hpp."""

    experts: int
    top_k: int
    renormalize: bool = True
    sigmoid: bool = False  # or else softmax
    groups: int = 1  # of neighbouring experts; only the best `top_groups` are chosen from
    top_groups: int = 1
    scale: float = 1.0
    bias: Tensor | None = None  # float32 [experts]: counts for the choice, not for the weights
    expert_scales: Tensor | None = None  # float32 [experts]

    def __post_init__(self) -> None:
        if not (
            0 < self.top_groups <= self.groups <= self.experts <= MAX_EXPERTS
            and self.experts % self.groups == 0
            and 0 < self.top_k <= self.experts // self.groups * self.top_groups
            and all(
                t is None or t.shape == (self.experts,) for t in (self.bias, self.expert_scales)
            )
        ):
            raise ValueError(
                f"Cannot choose {self.top_k} of {self.experts} experts from {self.top_groups} of "
                f"{self.groups} groups. At most {MAX_EXPERTS} experts in equal groups are served."
            )

    def kernel_name(self, dtype: DType) -> str:
        """Returns the smallest routing kernel that holds the experts, for logits of `dtype`."""
        return _kernel_name(dtype, self.experts)


def route(logits: Tensor, by: Routing) -> tuple[Tensor, Tensor]:
    """Returns topk_ids (int32) and their weights (float32), each [tokens, top_k] and best first,
    for logits [tokens, experts]."""
    tokens, experts = logits.shape
    if experts != by.experts:
        raise ValueError(f"There are {experts} logits a token, but {by.experts} experts.")
    device, logits = current_device(), dense_rows(logits)
    topk_ids = logits.new_empty((tokens, by.top_k), dtype=torch.int32)
    weights = logits.new_empty((tokens, by.top_k), dtype=torch.float32)
    device.kernels[_kernel_name(logits_suffix(logits), experts)].launch(
        tokens,
        device.manifest.subgroup_size,
        topk_ids=topk_ids,
        weights=weights,
        logits=logits,
        logits_stride=logits.stride(0),
        **vars(by),
    )
    return topk_ids, weights
