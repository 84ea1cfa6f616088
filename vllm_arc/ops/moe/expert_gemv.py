"""The experts' MLP in decode: a GEMV for each token-expert pair, in two launches.

Gate and up projections of different formats take two more, and LoRA adapters another four.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.device.base import Kernel
from vllm_arc.device.manifest import catalog_facts
from vllm_arc.ops import choices, deferred_norm, gemm_geometry
from vllm_arc.ops.deferred_norm import NO_NORM, DeferredNorm, NormWeights
from vllm_arc.ops.kernel_lookup import row_family
from vllm_arc.ops.launch_geometry import K_TILE_SIZE
from vllm_arc.ops.moe.adapters import ExpertAdapters
from vllm_arc.ops.moe.experts import Experts, Projection
from vllm_arc.ops.packed_gemm import OUTPUT_MULTIPLE
from vllm_arc.ops.quantized_linear import PackedWeight
from vllm_arc.ops.tensors import packed_rows


@dataclass(frozen=True)
class SharedExperts:
    """The shared experts' linear layers, which the kernel reads as `count` more experts."""

    gate_up: PackedWeight
    down: PackedWeight
    count: int


def max_tokens(experts: Experts, top_k: int) -> int:
    """While few pairs share an expert, reading it once for each costs less than sorting them."""
    # Without a matrix instruction, the grouped GEMM also pays for the empty rows of its tiles.
    pairs = (
        2 * experts.count if current_device().manifest.target == "generic" else experts.count // 2
    )
    return max(pairs // top_k, 1)


def as_shared_experts(experts: Experts, gate_up: object, down: object) -> SharedExperts | None:
    """Returns None unless the two weights are whole experts in the routed ones' format."""
    if not isinstance(gate_up, PackedWeight) or not isinstance(down, PackedWeight) or experts.up:
        return None
    hidden, width = experts.gate_up.k, experts.gate_up.n
    count = down.k // width
    formats = [
        (
            row_family("experts", one.dtype, format=one.format.kernels, group=one.group_size),
            one.format.scale_coding,
        )
        for one in (gate_up, down)
    ]
    fits = (
        formats
        == [(one.family, one.layout["scale_coding"]) for one in (experts.gate_up, experts.down)]
        and (gate_up.n, gate_up.k) == (2 * count * width, hidden)
        and (down.n, down.k) == (hidden, count * width)
        # Each part must start on a tile of the packed layout.
        and width % (OUTPUT_MULTIPLE if count == 1 else K_TILE_SIZE) == 0
    )
    return SharedExperts(gate_up, down, count) if fits else None


@choices.tunable
def expert_gemv(
    x: Tensor | DeferredNorm,  # [tokens, hidden]
    experts: Experts,
    topk_ids: Tensor,  # int32 [tokens, top_k]
    weights: Tensor,  # float32 [tokens, top_k]
    shared: Tensor | SharedExperts | None = None,  # their output [tokens, hidden], or their weights
    shared_scale: float = 1.0,
    shared_gate: Tensor | None = None,  # [tokens, 1], logits whose sigmoid multiplies that output
    residual: Tensor | None = None,  # [tokens, hidden], given with `norm`
    norm: NormWeights | None = None,
    adapters: ExpertAdapters | None = None,  # not with a deferred norm, or shared experts' weights
) -> tuple[Tensor, DeferredNorm | None]:
    """Returns the layer's output plus the residual, and the `norm` of that sum."""
    device, values, facts = current_device(), deferred_norm.values_of(x), catalog_facts()
    (tokens, top_k), columns = topk_ids.shape, device.manifest.tile_columns
    check_operands(values, experts, topk_ids, weights, shared, shared_gate)
    experts = experts.apart if adapters else experts
    folded = shared if isinstance(shared, SharedExperts) else None
    slots = top_k + (folded.count if folded else 0)
    common: dict[str, Any] = NO_NORM | {
        "topk_ids": topk_ids.contiguous(),
        "record_bytes": experts.record_bytes,
        "top_k": top_k,
        "shared_count": slots - top_k,
        "shared_scale": shared_scale,
        "square_count": 0,
    }
    records, _spare = experts.locate(common["topk_ids"])
    common |= records

    def plan(by: Projection) -> tuple[Kernel, int]:
        """Returns the kernel, and the tuner's number of splits or else 0."""
        op = "expert down" if by is experts.down else "expert gate_up"
        if choice := choices.look_up(device, op, by.family, tokens, by.n, by.k, slots):
            return device.kernels[choice.kernel], choice.splits
        return device.kernel_for_rows(by.family, 1), 0

    def launch(by: Projection, also: PackedWeight | None, out: Tensor, **own: Any) -> None:
        (kernel, splits), gated = plan(by), experts.is_gated(by)
        grid = gemm_geometry.expert_gemv(
            device.card,
            kernel.constants,
            columns,
            len(out),
            by.n,
            by.k,
            slots if by is experts.down else 1,
            gated,
        )
        grid = gemm_geometry.with_splits(device.card, kernel.constants, grid, splits, gated)
        own |= by.layout | {"out": out, "bias": by.bias, "n": by.n, "k": by.k}
        own["activation"] = facts.activations[experts.activation] if gated else facts.no_activation
        own["ungated"] = experts.ungated and by is experts.gate_up and not adapters
        if also:
            own |= {
                "shared_packed": also.words,
                "shared_scales": also.scales,
                "shared_zeros": also.zeros,
            }
        kernel.launch(grid.groups, grid.splits * device.manifest.subgroup_size, **common | own)

    if isinstance(x, DeferredNorm):
        inputs = x.consumer_arguments(with_hidden=False, with_squares=True)
    else:
        inputs = {"x": packed_rows(x)}
    if experts.up or adapters:
        halves = values.new_empty((len(experts.inner), tokens * slots, experts.gate_up.n))
        for half, by in zip(halves, experts.inner, strict=True):
            launch(by, None, half, **inputs)
        if adapters:
            adapters.add(adapters.gate_up, halves, inputs["x"], common["topk_ids"])
        activated = experts.activate(halves)
    else:
        activated = values.new_empty((tokens * slots, experts.gate_up.n))
        launch(experts.gate_up, folded.gate_up if folded else None, activated, **inputs)

    out, deferred = values.new_empty(values.shape), None
    inputs = {"x": activated, "weights": weights.contiguous()}
    if isinstance(shared, Tensor):
        inputs["addend"] = packed_rows(shared)
    if shared_gate is not None:
        inputs["shared_gate"] = shared_gate.contiguous()
    if residual is not None and norm is not None:
        tiles = plan(experts.down)[0].constants["tiles"]
        deferred, producing = deferred_norm.produce(out, residual, norm, tiles * columns)
        inputs |= producing
    launch(experts.down, folded.down if folded else None, out, **inputs)
    if adapters:
        adapters.add(adapters.down, out, activated, common["topk_ids"], weights=inputs["weights"])
    return out, deferred


def check_operands(
    x: Tensor,
    experts: Experts,
    topk_ids: Tensor,
    weights: Tensor,
    shared: object,
    shared_gate: Tensor | None,
) -> None:
    """Raises ValueError unless the shapes are those that expert_gemv() states."""
    if not (
        x.shape == (topk_ids.shape[0], experts.gate_up.k)
        and topk_ids.shape == weights.shape
        and (not isinstance(shared, Tensor) or shared.shape == x.shape)
        and (shared_gate is None or shared_gate.shape == (len(x), 1))
    ):
        raise ValueError(
            f"x {list(x.shape)}, choices {list(topk_ids.shape)}, their weights and the addend do "
            f"not fit experts of hidden size {experts.gate_up.k}."
        )
