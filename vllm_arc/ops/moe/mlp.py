"""The experts' MLP and the weighted sum of their outputs. Nothing is read back to the host: the
launches depend on the number of tokens alone."""

import torch
from torch import Tensor

from vllm_arc import device
from vllm_arc.ops import plans
from vllm_arc.ops.moe.experts import ACTIVATIONS, Experts, Projection
from vllm_arc.ops.moe.offload import Offloaded
from vllm_arc.ops.plans import ceil_div
from vllm_arc.ops.tensors import packed_rows, suffix

_UNUSED = {"pairs_per_row": 1, "pairs_per_x": 1, "row_splits": 1, "addend_scale": 0.0}


class _Step:
    def __init__(self, experts: Experts, choices: Tensor) -> None:
        self._experts, self._choices = experts, choices
        self._where = {"records": experts.records}
        if isinstance(experts.records, Offloaded):
            addresses, self._spare = experts.records.fetch(choices)
            self._where = {"addresses": addresses}

    def _multiply(
        self, by: Projection, x: Tensor, rows: int, height: int, units: int, **work: object
    ) -> Tensor:
        """`units` work-groups for each block of outputs, on a kernel of `height` rows."""
        on, experts = device.current(), self._experts
        kernel, gated = on.kernel_for_rows(by.family, height), by is experts.gate_up
        depth = self._choices.shape[1] if "weights" in work else 1
        grid = plans.expert_product(
            on.card, kernel.constants, on.manifest.tile_columns, units, by.n, by.k, depth, gated
        )
        out = x.new_empty((rows, by.n))
        kernel.launch(
            grid.groups,
            grid.splits * on.manifest.subgroup_size,
            out=out,
            x=x,
            bias=by.bias,
            record_bytes=experts.record_bytes,
            n=by.n,
            k=by.k,
            activation=ACTIVATIONS.index(experts.activation) if gated else -1,
            **self._where,
            **by.layout,
            **(_UNUSED | work),
        )
        return out

    def by_pairs(self, x: Tensor, weights: Tensor, **addend: object) -> Tensor:
        choices, experts = self._choices, self._experts
        (tokens, top_k), pairs = choices.shape, choices.numel()
        hidden = self._multiply(
            experts.gate_up, x, pairs, 1, pairs, choices=choices, pairs_per_x=top_k
        )
        return self._multiply(
            experts.down,
            hidden,
            tokens,
            1,
            tokens,
            choices=choices,
            weights=weights,
            pairs_per_row=top_k,
            **addend,
        )

    def by_experts(self, x: Tensor, weights: Tensor, **addend: object) -> Tensor:
        on, choices, experts = device.current(), self._choices, self._experts
        (tokens, top_k), pairs, width = choices.shape, choices.numel(), x.shape[1]
        lanes = on.manifest.subgroup_size
        rows, first_rows = choices.new_empty(pairs), choices.new_empty(experts.count + 1)
        on.kernels["sort_by_expert"].launch(
            experts.count,
            plans.group_threads(on.card, lanes, pairs // 32),
            rows=rows,
            first_rows=first_rows,
            choices=choices,
            pairs=pairs,
        )
        out, ordered = x.new_empty(x.shape), x.new_empty((pairs, width))
        threads = plans.group_threads(on.card, lanes, width // 8)
        on.kernels["gather_rows"].launch(
            pairs,
            threads,
            out=ordered.view(torch.int32),
            x=x.view(torch.int32),
            rows=rows,
            top_k=top_k,
            words=width // 2,
        )
        # Routing is uneven, so plan for twice an expert's mean number of rows.
        height = min(max(2 * ceil_div(pairs, experts.count), 2), max(tokens, 2))
        for by in (experts.gate_up, experts.down):
            splits = ceil_div(height, on.kernel_for_rows(by.family, height).constants["rows"])
            ordered = self._multiply(
                by,
                ordered,
                pairs,
                height,
                experts.count * splits,
                first_rows=first_rows,
                row_splits=splits,
            )
        on.kernels[f"combine_experts_{suffix(x.dtype)}"].launch(
            tokens,
            threads,
            out=out,
            sorted=ordered,
            rows=rows,
            weights=weights,
            top_k=top_k,
            width=width,
            **addend,
        )
        return out


def expert_mlp(
    x: Tensor,
    experts: Experts,
    choices: Tensor,
    weights: Tensor,
    addend: Tensor | None = None,
    addend_scale: float = 1.0,
) -> Tensor:
    """For x [tokens, hidden] and what route() gives. `addend` is the shared experts' output.
    A choice of -1 is another rank's, and adds nothing."""
    if not (
        x.shape == (choices.shape[0], experts.gate_up.k)
        and choices.shape == weights.shape
        and (addend is None or addend.shape == x.shape)
    ):
        raise ValueError(
            f"x {list(x.shape)}, choices {list(choices.shape)}, their weights and the addend do "
            f"not fit experts of hidden size {experts.gate_up.k}."
        )
    step = _Step(experts, choices.contiguous())
    # While few pairs share an expert, reading it once for each costs less than sorting them.
    few = 2 * choices.numel() <= experts.count or x.shape[0] <= 1
    return (step.by_pairs if few else step.by_experts)(
        packed_rows(x),
        weights.contiguous(),
        addend=None if addend is None else packed_rows(addend),
        addend_scale=addend_scale,
    )
