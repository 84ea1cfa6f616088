"""LoRA on the routed experts: each token's own adapter, for each expert that it has chosen."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.device.base import Kernel
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.launch_geometry import ceil_div, group_threads
from vllm_arc.ops.moe.experts import Experts

_EXPAND_THREADS = 128


def kernel_names(dtype: torch.dtype) -> list[str]:
    return [instance_name(op, dtype) for op in ("expert_lora_shrink", "expert_lora_expand")]


def _kernels(dtype: torch.dtype) -> list[Kernel]:
    return [current_device().kernels[name] for name in kernel_names(dtype)]


@dataclass(frozen=True)
class SortedRows:
    """Where sort_by_expert has put the token-expert pairs."""

    blocks: Tensor  # int32 [blocks, 4]
    tokens: Tensor  # int32 [pairs]
    block_rows: int


@dataclass(frozen=True)
class Factors:
    """The LoRA matrices of the gate and up projections, or of the down projection."""

    a: Tensor  # [adapters, experts, halves, rank, k]
    b: Tensor  # [adapters, experts, halves, rank, n], which is B transposed and scaled


@dataclass(frozen=True)
class ExpertAdapters:
    """The slots for a layer's adapters. What an adapter leaves out is zero."""

    gate_up: Factors
    down: Factors
    lora_indices: Tensor  # int64 [at least the step's tokens]: each one's slot, or negative

    @classmethod
    def empty(
        cls, experts: Experts, slots: int, rank: int, dtype: torch.dtype, lora_indices: Tensor
    ) -> "ExpertAdapters":
        device = current_device()
        rank += -rank % device.manifest.kernels[kernel_names(dtype)[0]].constants["ranks"]

        def factors(halves: int, *widths: int) -> Factors:
            shapes = ((slots, experts.count, halves, rank, width) for width in widths)
            return Factors(
                *(torch.zeros(s, dtype=dtype, device=device.torch_device) for s in shapes)
            )

        inner, down = experts.gate_up, experts.down
        gate_up = factors(1 if experts.ungated else 2, inner.k, inner.n)
        return cls(gate_up, factors(1, down.k, down.n), lora_indices)

    def matrices(self, slot: int) -> list[tuple[Tensor, Tensor]]:
        """Returns views of A [experts, rank, k] and B [experts, n, rank] for each projection, in
        the order gate, up, down."""
        return [
            (a, b.mT)
            for own in (self.gate_up, self.down)
            for a, b in zip(own.a[slot].unbind(1), own.b[slot].unbind(1), strict=True)
        ]

    def add(
        self,
        factors: Factors,  # `gate_up` or `down`
        y: Tensor,  # [halves, pairs, n]; with `weights`, [tokens, n]
        x: Tensor,  # [tokens, k] for `gate_up`, and [pairs, k] for `down`
        topk_ids: Tensor,  # int32 [tokens, top_k]
        order: SortedRows | None = None,  # of the pairs in x and y, unless that is topk_ids' own
        weights: Tensor | None = None,  # float32 [tokens, top_k], to sum a token's pairs with
    ) -> None:
        """Adds B A x to y. All operands are contiguous."""
        device, (shrink, expand) = current_device(), _kernels(y.dtype)
        (_, experts, halves, rank, k), n = factors.a.shape, factors.b.shape[-1]
        (tokens, top_k), pairs = topk_ids.shape, topk_ids.numel()
        if tokens > len(self.lora_indices) or (x.shape[1], y.shape[-1]) != (k, n):
            raise ValueError(
                f"x {list(x.shape)} and y {list(y.shape)} do not fit adapters of [{n}, {k}] for "
                f"{len(self.lora_indices)} tokens."
            )
        parts = ceil_div(order.block_rows, shrink.constants["rows"]) if order else 1
        items, lanes = len(order.blocks) * parts if order else pairs, device.manifest.subgroup_size
        rows: dict[str, object] = {"topk_ids": topk_ids}
        if order:
            rows = {"blocks": order.blocks, "tokens": order.tokens}
        rows |= {"lora_indices": self.lora_indices, "block_parts": parts}
        rows |= {"top_k": top_k, "experts": experts}
        shrunk = x.new_empty((pairs, halves * rank), dtype=torch.float32)
        groups = items * halves * rank // shrink.constants["ranks"]
        # K is split only as far as that fills the card.
        splits = min(ceil_div(device.card.threads, max(groups, 1)), shrink.constants["max_splits"])
        shrink.launch(
            groups,
            group_threads(device.card, lanes, min(splits * lanes, k // 8)),
            out=shrunk,
            x=x,
            a=factors.a,
            by_token=factors is self.gate_up,
            ranks=halves * rank,
            k=k,
            **rows,
        )
        threads = group_threads(device.card, lanes, min(n // 8, _EXPAND_THREADS))
        expand.launch(
            (items if weights is None else tokens) * halves * ceil_div(n, 8 * threads),
            threads,
            y=y,
            shrunk=shrunk,
            b=factors.b,
            weights=weights,
            pairs=pairs,
            halves=halves,
            rank=rank,
            n=n,
            **rows,
        )
