"""A gated delta net layer between its projections: causal convolution, the delta rule and the gated
RMSNorm, over a ragged batch whose states are in pages.

For each value head, with unit keys k, queries q of length key_size ** -0.5, and values v:

    S = decay * S;  S += beta * (v - S k) k^T;  output = S q
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.device.manifest import catalog_facts
from vllm_arc.ops import launch_geometry
from vllm_arc.ops.arrivals import arrival_counters
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.launch_geometry import ceil_div, divider
from vllm_arc.ops.state_pages import (
    CONV_WIDTH,
    StateBatch,
    check_pages,
    page_arguments,
    page_entries,
    state_arguments,
)
from vllm_arc.ops.tensors import dense_rows

_CHUNK, _HEAD = catalog_facts().gdn_chunk_size, catalog_facts().gdn_head_size
HEAD_SIZES = range(8, _HEAD + 1, 8)
STEP_TOKENS = tuple(catalog_facts().gdn_step_tokens)  # of each instance of the step kernel
MAX_SHORT_TOKENS = STEP_TOKENS[-1]


@dataclass(frozen=True, slots=True)
class GatedDeltaParams:
    """The sizes and weights of one layer.

    Each token has two projections. The first holds its queries, keys, values and output gates, and
    the second its inputs to beta and to the decay. If `grouped`, each projection has those parts
    for the first key head and its value heads, then for the second, and so on.
    """

    key_heads: int
    key_size: int
    conv_weight: Tensor  # [CONV_WIDTH, channels]; the last row multiplies the newest token
    decay_rates: Tensor  # float32 [value heads]: log decay = -rate * softplus(input + bias)
    dt_bias: Tensor  # float32 [value heads]
    norm_weight: Tensor  # [value_size]
    epsilon: float
    grouped: bool = False
    sigmoid_gate: bool = False  # rather than SiLU
    beta_scale: float = 1.0

    def __post_init__(self) -> None:
        if self.key_size not in HEAD_SIZES or self.value_size not in HEAD_SIZES:
            raise ValueError(
                f"Gated delta heads of {self.key_size} and {self.value_size} are not multiples of "
                f"8 up to {_HEAD}."
            )
        if self.value_heads % self.key_heads or self.dt_bias.shape != self.decay_rates.shape:
            raise ValueError(
                f"{self.value_heads} value heads cannot share {self.key_heads} key heads evenly."
            )
        if (
            self.conv_weight.shape != (CONV_WIDTH, self.channels)
            or not self.conv_weight.is_contiguous()
        ):
            raise ValueError(
                f"The convolution must be [{CONV_WIDTH}, {self.channels}], "
                f"not {list(self.conv_weight.shape)}."
            )

    @property
    def value_heads(self) -> int:
        return self.decay_rates.shape[0]

    @property
    def value_size(self) -> int:
        return self.norm_weight.shape[0]

    @property
    def width(self) -> int:
        """The width of the output."""
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """The width of the convolution: queries, keys and values."""
        return 2 * self.key_heads * self.key_size + self.width


def kernel_names(dtype: torch.dtype, short_tokens: int = 1) -> list[str]:
    """Returns the step kernel and then the three kernels of the chunked form."""
    tokens = next(most for most in STEP_TOKENS if most >= short_tokens)
    stages = ("prepare_chunks", "scan_chunks", "gate_chunks")
    step = instance_name("delta_step", dtype, tokens=tokens)
    return [step, *(instance_name(stage, dtype) for stage in stages)]


def chunk_scratch(out: Tensor, rule: GatedDeltaParams, sequences: int) -> dict[str, Tensor]:
    """Allocates what the chunked kernels pass on, about as large as the first projection."""
    chunks = out.shape[0] // _CHUNK + sequences
    members = chunks * rule.value_heads
    return {
        "vectors": out.new_empty((chunks * rule.key_heads, _CHUNK, 2 * _HEAD)),
        "values": out.new_empty((members, rule.value_size, _CHUNK)),
        "matrices": out.new_empty((members, _CHUNK, 2 * _CHUNK)),
        "gates": out.new_empty((members, 3, _CHUNK), dtype=torch.float32),
    }


def _check(
    out: Tensor,
    projected: Tensor,
    gate_inputs: Tensor,
    conv_states: Tensor,
    states: Tensor,
    batch: StateBatch,
    rule: GatedDeltaParams,
) -> None:
    tokens = out.shape[0]
    widths = rule.width, rule.channels + rule.width, 2 * rule.value_heads
    shapes = out.shape, projected.shape, gate_inputs.shape
    if shapes != tuple((tokens, width) for width in widths) or out.stride(1) != 1:
        raise ValueError(
            f"The output and the projections must have rows of {widths}, not {shapes}."
        )
    shape = rule.value_heads, rule.value_size, rule.key_size
    check_pages(conv_states, states, batch, rule.channels, shape, rule.key_heads, MAX_SHORT_TOKENS)


def gated_delta(
    out: Tensor,
    projected: Tensor,
    gate_inputs: Tensor,
    conv_states: Tensor,
    states: Tensor,
    batch: StateBatch,
    rule: GatedDeltaParams,
) -> None:
    """Fills out [T, value_heads * value_size], and advances `conv_states` [pages, at least
    CONV_WIDTH - 1, channels] and `states` [pages, value_heads, value_size, key_size].

    `projected` [T, channels + width] and `gate_inputs` [T, 2 * value_heads] are the two
    projections. A sequence without earlier tokens starts from zero, whatever its pages hold. Rows
    of `out` that belong to no sequence are left alone.
    """
    _check(out, projected, gate_inputs, conv_states, states, batch, rule)
    device, sequences = current_device(), batch.kv_lens.shape[0]
    lanes, ratio = device.manifest.subgroup_size, rule.value_heads // rule.key_heads
    projected, gate_inputs = dense_rows(projected), dense_rows(gate_inputs)
    step, prepare, scan, gate = kernel_names(out.dtype, batch.short_tokens)
    shape = {
        "cu_q_lens": batch.cu_q_lens,
        "short_tokens": batch.short_tokens,
        "key_heads": rule.key_heads,
        "ratio": ratio,
        "key_size": rule.key_size,
        "value_size": rule.value_size,
    }
    pages, state = page_arguments(batch), state_arguments(states)
    inputs = {
        "projected": projected,
        "projected_stride": projected.stride(0),
        "grouped": rule.grouped,
    }
    input_stage = {
        "conv_states": conv_states,
        "window_page_stride": conv_states.stride(0),
        "conv_weight": rule.conv_weight,
        "gate_inputs": gate_inputs,
        "gate_stride": gate_inputs.stride(0),
        "decay_rates": rule.decay_rates,
        "dt_bias": rule.dt_bias,
        "beta_scale": rule.beta_scale,
    }
    output_stage = {
        "norm_weight": rule.norm_weight,
        "epsilon": rule.epsilon,
        "sigmoid_gate": rule.sigmoid_gate,
    }
    shape_and_out = {**shape, "out": out, "out_stride": out.stride(0)}

    if batch.has_short:
        kernel, groups = device.kernels[step], sequences * rule.value_heads
        kernel.launch(
            groups,
            launch_geometry.delta_step_threads(device.card, kernel.constants, lanes, groups),
            arrivals=arrival_counters(device),
            journals=batch.journals,
            page_entries=page_entries(rule.key_size, rule.value_size, states.dtype),
            by_ratio=divider(ratio),
            by_key_heads=divider(rule.key_heads),
            **shape_and_out,
            **pages,
            **inputs,
            **input_stage,
            **state,
            **output_stage,
        )
    if not batch.has_long:
        return
    scratch = chunk_scratch(out, rule, sequences)
    per_chunk = (
        scratch["vectors"].shape[0],
        launch_geometry.group_threads(device.card, lanes, _HEAD),
    )
    device.kernels[prepare].launch(
        *per_chunk, sequences=sequences, **scratch, **shape, **pages, **inputs, **input_stage
    )
    tiling = device.kernels[scan].constants
    blocks = ceil_div(rule.value_size, tiling["teams"] * device.manifest.tile_columns)
    device.kernels[scan].launch(
        sequences * rule.value_heads * blocks,
        tiling["teams"] * _HEAD // tiling["slice"] * lanes,
        **scratch,
        **shape_and_out,
        **pages,
        **state,
    )
    device.kernels[gate].launch(
        *per_chunk, sequences=sequences, **shape_and_out, **inputs, **output_stage
    )
