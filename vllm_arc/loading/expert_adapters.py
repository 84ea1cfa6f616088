"""Reads an adapter's matrices for a layer's routed experts, in either layout that PEFT saves.

An adapter has a pair of matrices for each projection of each expert, or a pair for each of the two
parameters in which Transformers stacks all experts. PEFT then lays the experts side by side along
the rank. The tensors name neither parameter, so they are told apart by their nesting, their shapes
and the targets in the adapter's config.
"""

from collections.abc import Callable, Iterator
from itertools import combinations, product
from typing import Any

from torch import Tensor
from vllm.lora.lora_weights import PackedLoRALayerWeights

Pair = tuple[Tensor, Tensor]  # A [experts, rank, k] and B [experts, n, rank]
Take = Callable[[str], Any]  # removes the weights with this suffix to the layer's name, if any
Scaling = Callable[[str], float | None]  # gives a stacked parameter's scale, if it is a target

_NAMES = ("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")


def _projections(layer: Any) -> list[tuple[tuple[str, str], tuple[int, int]]]:
    """Returns the possible names and the whole shape [n, k] of each projection."""
    method = layer.routed_experts.quant_method
    return list(zip(_NAMES, method.shapes, strict=True))[method.experts.ungated :]


def suffixes(layer: Any) -> list[str]:
    """Returns what may follow the layer's name in an adapter that has matrices for each expert."""
    names = [name for some, _ in _projections(layer) for name in some]
    return [f".{e}.{name}" for e, name in product(range(layer.moe_config.num_experts), names)]


def _misfit(suffix: str, weights: Any) -> ValueError:
    return ValueError(
        f"{suffix} is {list(weights.lora_b.shape)} x {list(weights.lora_a.shape)}, which does not "
        "fit this model. Serve the base model that it was trained on."
    )


def _one_by_one(layer: Any, take: Take) -> Iterator[Pair | None]:
    """Yields each projection. An expert with a lower rank, or with no matrices, is padded."""
    count = layer.moe_config.num_experts
    for names, (n, k) in _projections(layer):
        given = [
            (e, name, w) for e, name in product(range(count), names) if (w := take(f".{e}.{name}"))
        ]
        if not given:
            yield None
            continue
        rank, like = max(len(w.lora_a) for *_, w in given), given[0][2].lora_a
        all_a, all_b = like.new_zeros(count, rank, k), like.new_zeros(count, n, rank)
        for expert, name, weights in given:
            a, b = weights.lora_a, weights.lora_b
            if a.shape != (len(a), k) or b.shape != (n, len(a)):
                raise _misfit(f".{expert}.{name}", weights)
            all_a[expert, : len(a)], all_b[expert, :, : len(a)] = a, b * weights.scaling
        yield all_a, all_b


def _unstack(weights: Any, count: int, shape: tuple[int, int], flipped: bool) -> Pair | None:
    """Returns the experts' matrices, or None unless `weights` adapt a parameter of that shape."""
    a, b = weights.lora_a, weights.lora_b
    if a.dim() != 2 or b.shape[1:] != (len(a),) or len(a) % count:
        return None
    a, b = a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)
    a, b = (b.mT, a.mT) if flipped else (a, b)
    return (a, b) if (b.shape[1], a.shape[2]) == shape else None


def _stacked(layer: Any, take: Take, scaling: Scaling) -> list[Pair | None]:
    """Returns each projection. With both parameters, the down projection is the outer wrapper."""
    *inner, (_, down_shape) = _projections(layer)
    halves, (hidden, width), count = len(inner), down_shape, layer.moe_config.num_experts
    first = "gate_up_proj" if halves == 2 else "up_proj"
    shapes = {first: (halves * width, hidden), "down_proj": down_shape}
    if not (given := [weights for suffix in (".base_layer", "") if (weights := take(suffix))]):
        return [None] * (halves + 1)
    scales = {name: scale for name in shapes if (scale := scaling(name)) is not None}
    readings = list(combinations(scales, len(given)))
    # Older releases of PEFT exchange the roles of A and B, unless the parameter is transposed.
    for flipped, names in product((False, True), readings):
        pairs = [_unstack(w, count, shapes[n], flipped) for n, w in zip(names, given, strict=True)]
        if all(pairs):
            break
    else:
        raise _misfit("", given[0])
    # vLLM has matched alpha_pattern with the file's own names, taking the outer wrapper for the
    # down projection and the inner one for gate_up_proj.
    for name, assumed, weights in zip(
        names[::-1], ("down_proj", "gate_up_proj"), given[::-1], strict=False
    ):
        scales[name] = weights.scaling if name == assumed else scales[name]
    found = {n: (p[0], p[1] * scales[n]) for n, p in zip(names, pairs, strict=True) if p}
    if first not in found:
        return [*[None] * halves, found["down_proj"]]
    a, b = found[first]
    # gpt-oss's activation takes the gate and up projections from alternate rows.
    alternate = layer.routed_experts.quant_method.experts.activation == "clamped_swiglu"
    parts = (b[:, ::2], b[:, 1::2]) if alternate else b.chunk(halves, dim=1)
    return [*((a, part) for part in parts), found.get("down_proj")]


def read(layer: Any, take: Take, scaling: Scaling) -> PackedLoRALayerWeights | None:
    """Returns this rank's part of an adapter for `layer`, an ExpertsWithLoRA, if it has any.

    Raises ValueError with a message that continues the layer's name.
    """
    separate, stacked = list(_one_by_one(layer, take)), _stacked(layer, take, scaling)
    if any(separate) and any(stacked):
        raise ValueError(" has matrices both for single experts and for all of them at once.")
    if not any(pairs := separate if any(separate) else stacked):
        return None
    if (rank := max(pair[0].shape[1] for pair in pairs if pair)) > layer.rank:
        raise ValueError(f" has rank {rank}. Raise --max-expert-lora-rank to that.")
    experts, span = layer.routed_experts.quant_method.own_part()
    whole = slice(None)
    inputs, outputs = [*[whole] * (len(pairs) - 1), span], [*[span] * (len(pairs) - 1), whole]
    a = [pair and pair[0][experts, :, k] for pair, k in zip(pairs, inputs, strict=True)]
    b = [pair and pair[1][experts, n] for pair, n in zip(pairs, outputs, strict=True)]
    return PackedLoRALayerWeights("", rank, [], a, b, [1] * len(pairs))
