"""The LoRA layer of a mixture's routed experts, in place of vLLM's, which needs Triton's GEMMs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from vllm_arc.ops.moe.adapters import ExpertAdapters


class ExpertsWithLoRA(BaseLayerWithLoRA):
    """Holds the adapters' slots for a MoE layer, whose own op applies them.

    vllm_arc.loading.expert_adapters brings an adapter into the form that `set_lora` takes.
    """

    def __init__(self, base_layer: Any) -> None:
        super().__init__()
        self._shared_experts = base_layer._shared_experts  # vLLM walks to its layers through here
        self.base_layer = base_layer

    def __setattr__(self, name: str, value: Any) -> None:
        """Hands on what vLLM means for the base layer, such as the LoRA layer of its router."""
        base = self._modules.get("base_layer")
        if base is not None and name in base._modules:
            setattr(base, name, value)
        else:
            super().__setattr__(name, value)

    @classmethod
    def can_replace_layer(cls, source_layer: torch.nn.Module, **_: object) -> bool:
        return isinstance(source_layer, MoERunner)

    def create_lora_weights(self, max_loras: int, lora_config: Any, *_: object) -> None:
        self.rank = lora_config.max_expert_lora_rank or lora_config.max_lora_rank
        self._slots, self._dtype = max_loras, lora_config.lora_dtype

    def set_mapping(self, punica_wrapper: Any) -> None:
        experts = self.base_layer.routed_experts.quant_method.experts
        self.base_layer.adapters = ExpertAdapters.empty(
            experts, self._slots, self.rank, self._dtype, punica_wrapper.lora_indices
        )
        # vLLM shapes its dummy adapter, which is all zeros, by these.
        self.lora_a_stacked, self.lora_b_stacked = zip(*self.adapters.matrices(0), strict=True)
        self.n_slices = len(self.lora_a_stacked)

    def reset_lora(self, index: int) -> None:
        for factors in (self.adapters.gate_up, self.adapters.down):
            factors.a[index] = factors.b[index] = 0

    def set_lora(
        self, index: int, lora_a: Sequence[Tensor | None], lora_b: Sequence[Tensor | None]
    ) -> None:
        """Takes this rank's part of each projection's A [experts, rank, k] and its scaled B
        [experts, n, rank]."""
        self.reset_lora(index)
        for slots, *given in zip(self.adapters.matrices(index), lora_a, lora_b, strict=True):
            for slot, matrix in zip(slots, given, strict=True):
                if matrix is not None:
                    slot[:, : matrix.shape[-2], : matrix.shape[-1]].copy_(matrix, non_blocking=True)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.base_layer(*args, **kwargs)
