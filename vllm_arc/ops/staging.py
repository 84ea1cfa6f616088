"""One round of a collective through shared host memory. csrc/staging/slots.hpp explains rounds."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.device.base import Device
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.launch_geometry import ceil_div, group_threads
from vllm_arc.ops.tensors import is_aligned

SUMMED_DTYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}
_PIECE_BYTES = 16
_ROW_PIECES = 512  # of a work-group's share of a sum


class Norm(NamedTuple):
    """An RMSNorm that multiplies by weight + weight_offset."""

    weight: Tensor | None  # [width]
    epsilon: float
    weight_offset: float = 0.0


def can_normalize(x: Tensor, norm: Norm) -> bool:
    """Returns whether Slots.sum() can also take that norm of the rows of x [..., width]."""
    fits = x.dtype in (torch.float16, torch.bfloat16) and x.shape[-1] % 8 == 0
    weight = norm.weight
    return fits and (weight is None or (weight.shape == x.shape[-1:] and is_aligned(weight)))


@dataclass(eq=False)
class Slots:
    """A rank's view of the shared memory. All tensors that its methods take are contiguous."""

    flags: Tensor  # int32 [ranks, 2 or more]: the last round, and whether the rank gave up
    data: Tensor  # uint8 [2, ranks, bytes of a slot]
    rank: int
    # A link is checked with the kernels of this device, so it keeps them if the process changes.
    device: Device = field(default_factory=current_device)

    def __post_init__(self) -> None:
        # The rounds so far, whether this rank has given up, and a count of work-groups.
        self.state = torch.zeros(3, dtype=torch.int32, device=self.device.torch_device)

    def _launch(self, name: str, groups: int, pieces: int, x: Tensor, **arguments: object) -> None:
        ranks, slot_bytes = len(self.flags), self.data.shape[-1]
        if x.nbytes > slot_bytes or not x.is_contiguous():
            raise ValueError(f"A round takes a contiguous tensor of at most {slot_bytes} bytes.")
        device = self.device
        device.kernels[name].launch(
            groups,
            group_threads(device.card, device.manifest.subgroup_size, pieces),
            x=x,
            slots=self.data,
            state=self.state,
            slot_bytes=slot_bytes,
            rank=self.rank,
            ranks=ranks,
            **arguments,
        )

    def _copy(self, name: str, x: Tensor, **arguments: object) -> None:
        pieces = ceil_div(x.nbytes, _PIECE_BYTES)
        groups = min(max(ceil_div(pieces, _ROW_PIECES), 1), 2 * self.device.card.cores)
        self._launch(name, groups, pieces, x, bytes=x.nbytes, **arguments)

    def publish(self, x: Tensor, polls: int = 0) -> None:
        """Starts a round with this rank's part. The card then reads the other ranks' flags up to
        `polls` times. With none, the caller must wait for them before gather() or sum()."""
        self._copy(
            "publish_slot", x, flags=self.flags, flag_words=self.flags.stride(0), polls=polls
        )

    def gather(self, out: Tensor, x: Tensor) -> None:
        """Fills the rows of `out` [ranks, x.numel()], which may lie apart, with the round's parts.

        `x` is what this rank has published.
        """
        # An integer may be an index, which must stay within bounds.
        poison = 0xFFFFFFFF if x.is_floating_point() else 0
        stride = out.stride(0) * out.element_size()
        self._copy("gather_slots", x, out=out, out_stride=stride, poison=poison)

    def sum(
        self,
        out: Tensor,
        x: Tensor,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        residual_out: Tensor | None = None,
    ) -> None:
        """Fills `out` with the sum of the round's parts, of which this rank's is `x`.

        With `norm`, it is the RMSNorm of that sum plus any `residual`, and `residual_out` gets what
        was normalized. The tensors are then [rows, width] and 16-byte aligned.
        """
        per_piece = _PIECE_BYTES // x.element_size()
        width = x.shape[-1] if norm else _ROW_PIECES * per_piece
        self._launch(
            instance_name("sum_slots", SUMMED_DTYPES[x.dtype]),
            ceil_div(x.numel(), width),
            ceil_div(min(width, x.numel()), per_piece),
            x,
            out=out,
            residual_out=residual_out,
            residual=residual,
            weight=norm.weight if norm else None,
            count=x.numel(),
            width=width,
            normalizes=norm is not None,
            epsilon=norm.epsilon if norm else 0.0,
            weight_offset=norm.weight_offset if norm else 0.0,
        )
