"""Graphs through torch's device module: torch.xpu.XPUGraph on Arc."""

from collections.abc import Callable
from typing import Any

import torch

from vllm_arc.device.graphs import Graph


def signed(address: int) -> int:
    """torch takes addresses as int64, and those of an Intel GPU can exceed 2^63."""
    return address - (address >> 63 << 64)


class GpuGraph(Graph):
    def __init__(self, piecewise: bool, new_piece: Callable[[], Any], pool: object) -> None:
        super().__init__(piecewise)
        self._new_piece, self._pool = new_piece, pool

    def _begin(self) -> None:
        self._piece = self._new_piece()
        self._piece.capture_begin(pool=self._pool)

    def _end(self) -> None:
        self._piece.capture_end()
        self.steps.append(self._piece.replay)

    def _alias(self, tensor: torch.Tensor) -> torch.Tensor:
        # Holding the tensor would keep every layer's activations allocated for every bucket. The
        # pool keeps the address valid for as long as a piece exists.
        storage = tensor.untyped_storage()
        unowned = torch._C._construct_storage_from_data_pointer(
            signed(storage.data_ptr()), tensor.device, storage.nbytes()
        )
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(unowned, *layout)
