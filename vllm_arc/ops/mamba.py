"""A Mamba-2 layer between its projections: causal convolution, the selective state update and the
gated RMSNorm, over a ragged batch whose states are in pages.

For each head, with its input x, its time step dt, and the B and C of its group:

    S = exp(-rate * dt) * S + dt * x B^T;  output = S C + D x
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.device.manifest import catalog_facts
from vllm_arc.ops import launch_geometry
from vllm_arc.ops.arrivals import arrival_counters
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.launch_geometry import ceil_div, divider, group_threads
from vllm_arc.ops.state_pages import (
    CONV_WIDTH,
    StateBatch,
    check_pages,
    page_arguments,
    page_entries,
    state_arguments,
)
from vllm_arc.ops.tensors import dense_rows, is_aligned

_CHUNK, _HEAD = catalog_facts().gdn_chunk_size, catalog_facts().gdn_head_size
STEPS = tuple(catalog_facts().mamba_steps)  # the most tokens and the largest state of each kernel
HEAD_SIZES = range(8, _HEAD + 1, 8)
STATE_SIZES = range(8, max(size for _, size in STEPS) + 1, 8)


@dataclass(frozen=True, slots=True)
class MambaParams:
    """The sizes and weights of one layer. A token's projection is its output gates [width], the
    convolution's inputs x, B and C [channels], and the inputs of dt [heads]."""

    groups: int
    head_size: int
    state_size: int
    conv_weight: Tensor  # [CONV_WIDTH, channels]; the last row multiplies the newest token
    conv_bias: Tensor  # [channels]
    decay_rates: Tensor  # float32 [heads]: -A
    dt_bias: Tensor  # float32 [heads]: dt = softplus(input + bias), within dt_limits
    skips: Tensor  # float32 [heads]: D
    dt_limits: tuple[float, float] = (0.0, math.inf)

    def __post_init__(self) -> None:
        if self.head_size not in HEAD_SIZES or self.state_size not in STATE_SIZES:
            raise ValueError(
                f"Mamba-2 heads of {self.head_size} and states of {self.state_size} are not "
                f"multiples of 8 up to {HEAD_SIZES[-1]} and {STATE_SIZES[-1]}."
            )
        if self.heads % self.groups or not self.dt_bias.shape == self.skips.shape == (self.heads,):
            raise ValueError(f"{self.heads} heads cannot share {self.groups} groups evenly.")
        shapes = self.conv_weight.shape, self.conv_bias.shape
        if shapes != ((CONV_WIDTH, self.channels), (self.channels,)) or not (
            self.conv_weight.is_contiguous()
        ):
            raise ValueError(
                f"The convolution must be [{CONV_WIDTH}, {self.channels}] with a bias, "
                f"not {list(self.conv_weight.shape)}."
            )

    @property
    def heads(self) -> int:
        return self.decay_rates.shape[0]

    @property
    def width(self) -> int:
        """The width of the output."""
        return self.heads * self.head_size

    @property
    def channels(self) -> int:
        """The width of the convolution."""
        return self.width + 2 * self.groups * self.state_size


@dataclass(frozen=True, slots=True)
class GatedNorm:
    """Computes RMSNorm(y * SiLU(gate)) * weight over each group of the output."""

    weight: Tensor | None  # [width]; None for the gate alone
    epsilon: float
    gate_last: bool = False  # RMSNorm(y) * weight * SiLU(gate) instead

    def arguments(self, width: int) -> dict[str, object]:
        """Returns the kernels' arguments, for an output of that width."""
        if self.weight is not None and (
            self.weight.shape != (width,) or not is_aligned(self.weight)
        ):
            raise ValueError(
                f"An output of {width} must match its norm's weight, which is aligned."
            )
        return {"norm_weight": self.weight, "epsilon": self.epsilon, "gate_last": self.gate_last}


def max_short_tokens(state_size: int) -> int:
    """Returns the most tokens of one sequence that a step kernel takes."""
    return max(tokens for tokens, size in STEPS if size >= state_size)


def kernel_names(dtype: torch.dtype, state_size: int, short_tokens: int = 1) -> list[str]:
    """Returns the step kernel, the two kernels of the chunked form, and the norm's."""
    tokens, size = next(step for step in STEPS if step[0] >= short_tokens and step[1] >= state_size)
    step = instance_name("mamba_step", dtype, tokens=tokens, state=size)
    return [
        step,
        *(instance_name(op, dtype) for op in ("mamba_prepare", "mamba_scan", "gated_norm")),
    ]


def chunk_scratch(out: Tensor, params: MambaParams, sequences: int) -> dict[str, Tensor]:
    """Allocates what the chunked kernels pass on, which is smaller than the projection."""
    scan = current_device().manifest.kernels[instance_name("mamba_scan", out.dtype)]
    spare = scan.constants["stages"] + 1  # which it reads ahead into
    chunks, parts = out.shape[0] // _CHUNK + sequences + spare, ceil_div(params.state_size, _HEAD)
    return {
        "vectors": out.new_empty((chunks, params.groups, parts, _CHUNK, 2 * _HEAD)),
        "values": out.new_empty((chunks, params.width, _CHUNK)),
        # A row starts on a cache line.
        "matrices": out.new_empty((chunks, _CHUNK, ceil_div(params.heads, 2) * 2 * _CHUNK)),
        "gates": out.new_empty((chunks, params.heads, 3, _CHUNK), dtype=torch.float32),
    }


def gated_norm(
    out: Tensor,
    projected: Tensor,
    norm: GatedNorm,
    groups: int,
    all_reduce: Callable[[Tensor], Tensor] | None = None,
    ranks: int = 1,
) -> None:
    """Norms out [T, width] in place, with the gates in projected[:, :width].

    If each group is spread over several `ranks`, `all_reduce` must sum a tensor over them.
    """
    device, (tokens, width) = current_device(), out.shape
    size, projected = width // groups, dense_rows(projected)
    if width % (8 * groups) or not is_aligned(out) or projected[:, :width].shape != out.shape:
        raise ValueError(
            f"An output of {list(out.shape)} must have a gate for each value, and aligned rows of "
            f"{groups} groups that are each a multiple of 8 wide."
        )

    def launch(**squares: Tensor | None) -> None:
        device.kernels[instance_name("gated_norm", out.dtype)].launch(
            tokens * groups,
            group_threads(device.card, device.manifest.subgroup_size, size // 8),
            out=out,
            out_stride=out.stride(0),
            projected=projected,
            projected_stride=projected.stride(0),
            groups=groups,
            size=size,
            by_count=1 / (size * ranks),
            **norm.arguments(width),
            **squares,
        )

    if all_reduce is None:
        return launch()
    own = out.new_empty((tokens, groups), dtype=torch.float32)
    launch(squares_out=own)
    launch(squares=all_reduce(own))


def mamba2(
    out: Tensor,
    projected: Tensor,
    conv_states: Tensor,
    states: Tensor,
    batch: StateBatch,
    params: MambaParams,
    norm: GatedNorm | None,
) -> None:
    """Fills out [T, width], and advances `conv_states` [pages, at least CONV_WIDTH - 1, channels]
    and `states` [pages, heads, head_size, state_size].

    `projected` is [T, width + channels + heads]. Without `norm`, the output is neither gated nor
    normed. A sequence without earlier tokens starts from zero, whatever its pages hold. Rows of
    `out` that belong to no sequence have no meaning.
    """
    widths = params.width, params.width + params.channels + params.heads
    if (out.shape, projected.shape) != tuple((len(out), n) for n in widths) or not is_aligned(out):
        raise ValueError(
            f"The output and the projection must have rows of {widths}, the first aligned, "
            f"not {list(out.shape)} and {list(projected.shape)}."
        )
    sizes, most = (params.head_size, params.state_size), max_short_tokens(params.state_size)
    shape = params.heads, *sizes
    check_pages(conv_states, states, batch, params.channels, shape, params.groups, most)
    device, sequences, projected = current_device(), batch.kv_lens.shape[0], dense_rows(projected)
    lanes, ratio = device.manifest.subgroup_size, params.heads // params.groups
    step, prepare, scan, _ = kernel_names(out.dtype, params.state_size, batch.short_tokens)
    common = {
        **page_arguments(batch),
        "cu_q_lens": batch.cu_q_lens,
        "short_tokens": batch.short_tokens,
        "key_heads": params.groups,
        "ratio": ratio,
        "key_size": params.state_size,
        "value_size": params.head_size,
    }
    inputs = {
        "projected": projected,
        "projected_stride": projected.stride(0),
        "conv_states": conv_states,
        "window_page_stride": conv_states.stride(0),
        "conv_weight": params.conv_weight,
        "conv_bias": params.conv_bias,
        "decay_rates": params.decay_rates,
        "dt_bias": params.dt_bias,
        "skips": params.skips,
        "dt_min": params.dt_limits[0],
        "dt_max": params.dt_limits[1],
    }
    outputs = {**state_arguments(states), "out": out, "out_stride": out.stride(0)}

    normed = False
    if batch.has_short:
        kernel, groups = device.kernels[step], sequences * params.groups
        span, threads, can_norm = launch_geometry.mamba_step(
            device.card, kernel.constants, lanes, groups, ratio, params.head_size
        )
        normed = can_norm and norm is not None and not batch.has_long
        kernel.launch(
            groups * ratio // span,
            threads,
            arrivals=arrival_counters(device),
            journals=batch.journals,
            page_entries=page_entries(*sizes, states.dtype),
            span=span,
            sharers=ratio // span,
            by_sharers=divider(ratio // span),
            by_value_size=divider(params.head_size),
            by_key_heads=divider(params.groups),
            norms=normed,
            **(norm or GatedNorm(None, 0.0)).arguments(params.width),
            **common,
            **inputs,
            **outputs,
        )
    if batch.has_long:
        scratch = chunk_scratch(out, params, sequences)
        chunks, parts = len(out) // _CHUNK + sequences, scratch["vectors"].shape[2]
        common |= {**scratch, "parts": parts, "matrix_pitch": scratch["matrices"].shape[2]}
        threads = group_threads(device.card, lanes, device.kernels[prepare].constants["threads"])
        blocks = ceil_div(params.width, threads)
        device.kernels[prepare].launch(
            chunks * (params.groups + blocks),
            threads,
            sequences=sequences,
            value_blocks=blocks,
            **common,
            **inputs,
        )
        tiling = device.kernels[scan].constants
        blocks = ceil_div(params.head_size, tiling["teams"] * device.manifest.tile_columns)
        threads = tiling["teams"] * _HEAD // tiling["slice"] * lanes
        for part in range(parts):
            device.kernels[scan].launch(
                sequences * params.heads * blocks, threads, part=part, **common, **outputs
            )
    if norm and not normed:
        gated_norm(out, projected, norm, params.groups)
