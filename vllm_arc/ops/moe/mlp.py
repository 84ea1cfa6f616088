"""The experts' MLP and the weighted sum of their outputs.

Nothing is read back to the host. The launches depend on the number of tokens alone, so a graph can
capture them.
"""

from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.device.manifest import catalog_facts
from vllm_arc.ops import launch_geometry
from vllm_arc.ops.moe.experts import Experts, Projection
from vllm_arc.ops.moe.grouped import grouped_mlp
from vllm_arc.ops.moe.offload import OffloadedExperts
from vllm_arc.ops.tensors import packed_rows

_ACTIVATION_CODES, _NO_ACTIVATION = catalog_facts().activations, catalog_facts().no_activation
_DEFAULT_ARGUMENTS = {"pairs_per_row": 1, "pairs_per_x": 1, "row_splits": 1, "addend_scale": 0.0}


class _Forward:
    """One forward pass. It keeps any offloaded experts on the device for as long as it lives."""

    def __init__(self, experts: Experts, topk_ids: Tensor) -> None:
        self._experts, self._topk_ids = experts, topk_ids
        self._weight_arguments = {"records": experts.records}
        if isinstance(experts.records, OffloadedExperts):
            addresses, self._spare = experts.records.fetch(topk_ids)
            self._weight_arguments = {"addresses": addresses}

    def _gemm(
        self,
        projection: Projection,
        x: Tensor,
        rows: int,
        tile_rows: int,
        units: int,
        **work: object,
    ) -> Tensor:
        """Launches `units` work-groups for each block of outputs, on a kernel of `tile_rows`."""
        device, experts = current_device(), self._experts
        kernel, gated = (
            device.kernel_for_rows(projection.family, tile_rows),
            projection is experts.gate_up,
        )
        depth = self._topk_ids.shape[1] if "weights" in work else 1
        grid = launch_geometry.expert_gemm(
            device.card,
            kernel.constants,
            device.manifest.tile_columns,
            units,
            projection.n,
            projection.k,
            depth,
            gated,
        )
        out = x.new_empty((rows, projection.n))
        kernel.launch(
            grid.groups,
            grid.splits * device.manifest.subgroup_size,
            out=out,
            x=x,
            bias=projection.bias,
            record_bytes=experts.record_bytes,
            n=projection.n,
            k=projection.k,
            activation=_ACTIVATION_CODES[experts.activation] if gated else _NO_ACTIVATION,
            **self._weight_arguments,
            **projection.layout,
            **(_DEFAULT_ARGUMENTS | work),
        )
        return out

    def by_pairs(self, x: Tensor, weights: Tensor, **addend: object) -> Tensor:
        """Runs a GEMV for each token-expert pair, in two launches."""
        topk_ids, experts = self._topk_ids, self._experts
        (tokens, top_k), pairs = topk_ids.shape, topk_ids.numel()
        hidden = self._gemm(
            experts.gate_up, x, pairs, 1, pairs, topk_ids=topk_ids, pairs_per_x=top_k
        )
        return self._gemm(
            experts.down,
            hidden,
            tokens,
            1,
            tokens,
            topk_ids=topk_ids,
            weights=weights,
            pairs_per_row=top_k,
            **addend,
        )

    def by_experts(self, x: Tensor, weights: Tensor, **addend: object) -> Tensor:
        """Sorts the token-expert pairs by expert, runs grouped GEMMs, and combines the results."""
        return grouped_mlp(
            x, self._experts, self._topk_ids, weights, self._weight_arguments, addend
        )


def expert_mlp(
    x: Tensor,
    experts: Experts,
    topk_ids: Tensor,
    weights: Tensor,
    addend: Tensor | None = None,
    addend_scale: float = 1.0,
) -> Tensor:
    """Returns the layer's output for x [tokens, hidden], given route()'s results [tokens, top_k].

    `addend` [tokens, hidden] is the shared experts' output. An id of -1 stands for an expert of
    another rank, and adds nothing.
    """
    if not (
        x.shape == (topk_ids.shape[0], experts.gate_up.k)
        and topk_ids.shape == weights.shape
        and (addend is None or addend.shape == x.shape)
    ):
        raise ValueError(
            f"x {list(x.shape)}, choices {list(topk_ids.shape)}, their weights and the addend do "
            f"not fit experts of hidden size {experts.gate_up.k}."
        )
    step = _Forward(experts, topk_ids.contiguous())
    # While few pairs share an expert, reading it once for each costs less than sorting them.
    few = 2 * topk_ids.numel() <= experts.count or x.shape[0] <= 1
    return (step.by_pairs if few else step.by_experts)(
        packed_rows(x),
        weights.contiguous(),
        addend=None if addend is None else packed_rows(addend),
        addend_scale=addend_scale,
    )
