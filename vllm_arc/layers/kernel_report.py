"""Records what serves each kind of layer, for the start-up log and the self-test."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from vllm_arc.layers.layer_op import LayerOp


@dataclass(frozen=True)
class LayerBinding:
    """Describes how one layer is served."""

    what: str  # the kind of layer, as the log names it
    kernels: Sequence[str]  # empty if none of our kernels serves it
    note: str = ""
    op: LayerOp | None = None
    weight_bytes: int = 0  # the bytes of weights that a decode step reads
    scratch_bytes: int = 0  # the memory that even a small step may allocate, if that is large
    repacked: bool = False  # whether its weights now live outside the layer's parameters


@dataclass
class KernelReport:
    """Sums up the bindings of a model's layers."""

    counts: Counter[tuple[str, tuple[str, ...], str]] = field(default_factory=Counter)
    on_torch: Counter[str] = field(default_factory=Counter)
    ops: dict[str, LayerOp] = field(default_factory=dict)
    weight_bytes: int = 0
    scratch_bytes: int = 0
    repacked: dict[str, None] = field(default_factory=dict)  # the kinds of repacked layers

    def add(self, name: str, served: LayerBinding) -> None:
        self.weight_bytes += served.weight_bytes
        self.scratch_bytes = max(self.scratch_bytes, served.scratch_bytes)
        if served.repacked:
            self.repacked[served.what] = None
        if served.op:
            served.op.name = name
            self.ops[name] = served.op
        self.counts[served.what, tuple(served.kernels), served.note] += 1

    def add_unserved(self, layer: torch.nn.Module) -> None:
        """Counts a layer that computes something itself, rather than holding other layers."""
        holds_layers = any(type(child).__name__ != "ApplyRotaryEmb" for child in layer.children())
        inert = type(layer).__name__ in (
            "ApplyRotaryEmb",
            "Dropout",
            "Identity",
            "LogitsProcessor",
            "ModuleList",
        )
        inert |= type(layer).__name__ in ("PPMissingLayer", "StageMissingLayer")
        inert |= type(layer).__name__.endswith(
            ("RoutedExperts", "TopKRouter", "TopKBiasRouter", "RoutingRouter")
        )
        if not holds_layers and not inert:
            self.on_torch[type(layer).__name__] += 1

    def kernel_names(self) -> set[str]:
        return {name for _, kernels, _ in self.counts for name in kernels}

    def lines(self) -> list[str]:
        """Returns the log's lines. Ops note their fallbacks as they run, so run a step first."""
        lines = [
            f"{what} x{count}: {'; '.join(filter(None, [', '.join(kernels), note]))}"
            for (what, kernels, note), count in self.counts.items()
        ]
        fallbacks = Counter(op.fallback for op in self.ops.values() if op.fallback)
        lines += [
            f"on torch's own operations after all: {why} x{n}" for why, n in fallbacks.items()
        ]
        if self.on_torch:
            names = ", ".join(f"{name} x{count}" for name, count in self.on_torch.items())
            lines.append(f"on torch's own operations: {names}")
        return lines
