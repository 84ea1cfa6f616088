"""LoRA on our kernels. vLLM still loads the adapters and wraps the layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.lora.punica_wrapper.punica_base import PunicaWrapperBase
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase

from vllm_arc.layers.kernel_report import LayerBinding
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.layers.rebinding import Rebinding
from vllm_arc.ops.lora import KERNEL_ROWS, add_lora, kernel_name, kernel_reads


class ArcPunicaWrapper(PunicaWrapperBase):
    """Adds each row's LoRA to a layer's output, where vLLM would launch its Punica kernels.

    It passes whole index buffers to the kernel, so a graph's padding rows read past the batch.
    The buffers therefore start with valid values, and stale ones do no harm.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._token_lora_indices.fill_(-1)
        self._sampler_indices.fill_(-1)
        self._embeddings_indices.zero_()

    @property
    def lora_indices(self) -> Tensor:
        """The whole buffer with each token's slot, or -1."""
        return self._token_lora_indices

    def update_metadata(self, *mapping: Any, **_: object) -> None:
        self._update_base_metadata(*mapping[:4])

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        a: Sequence[Tensor],
        b: Sequence[Tensor],
        scale: float,
        widths: Sequence[int],
        **_: object,
    ) -> None:
        """Adds x @ a.T @ b.T to each slice of y. vLLM has already folded `scale` into `b`."""
        for part, own_a, own_b in zip(y.split(list(widths), -1), a, b, strict=True):
            add_lora(part, x, own_a[:, 0], own_b[:, 0], self._token_lora_indices)

    def add_lora_embedding(self, y: Tensor, x: Tensor, b: Tensor, **_: object) -> None:
        add_lora(y, x, None, b[:, 0], self._token_lora_indices)

    def add_lora_logits(
        self, y: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: float, **_: object
    ) -> None:
        add_lora(y[:, : b.shape[2]], x, a[:, 0], b[:, 0], self._sampler_indices)

    def add_shrink(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError("vllm-arc does not serve fully sharded LoRA layers or classifier heads.")

    add_expand = apply_lora_full_linear = add_shrink


@dataclass(eq=False)
class LoRAOp(LayerOp):
    """Runs vLLM's own code for a base layer and its LoRAs, as a single node of a trace."""

    apply: Callable[..., Tensor]
    width: int
    dtype: torch.dtype

    def run(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Maps activations [..., k], or an embedding's token ids [...], to [..., width]."""
        return self.apply(x) if bias is None else self.apply(x, bias.data)

    def empty_outputs(self, x: Tensor, bias: Tensor | None = None) -> list[Tensor]:
        rows = x.shape[:-1] if x.is_floating_point() else x.shape
        return [x.new_empty((*rows, self.width), dtype=self.dtype)]


def bind(layer: Any, dtype: torch.dtype) -> LayerBinding | None:
    if not isinstance(layer, BaseLayerWithLoRA) or isinstance(layer.base_layer, MoERunner):
        return None  # moe.bind gives the experts their adapters
    op, width = None, getattr(layer, "input_size", 0)
    if isinstance(layer.base_layer, LinearBase):
        op = gemm = LoRAOp(layer.apply, sum(layer.output_slices), dtype)
        Rebinding.LORA_LINEAR.install(layer, lambda x, bias=None: gemm(x, bias))
    elif hasattr(layer.base_layer, "embedding_dim"):
        op = look_up = LoRAOp(layer.forward, layer.base_layer.embedding_dim, dtype)
        Rebinding.LORA_EMBEDDING.install(layer, lambda ids: look_up(ids))
        width = layer.lora_b_stacked.shape[-1]  # the kernel's input is a row of LoRA A
    where = f"above {KERNEL_ROWS} rows" if kernel_reads(width) else "at this width"
    return LayerBinding("LoRA", [kernel_name(dtype)], f"torch's matrix product {where}", op)
