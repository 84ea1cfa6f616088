"""The experts' MLP and the weighted sum of their outputs.

Nothing is read back to the host. The launches depend on the number of tokens alone, so a graph can
capture them.
"""

import torch
from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.device.manifest import catalog_facts
from vllm_arc.ops import launch_geometry
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.launch_geometry import ceil_div
from vllm_arc.ops.moe.expert_gemv import check_operands, expert_gemv, max_tokens
from vllm_arc.ops.moe.experts import Experts, Projection
from vllm_arc.ops.moe.offload import OffloadedExperts
from vllm_arc.ops.tensors import packed_rows

_ACTIVATION_CODES, _NO_ACTIVATION = catalog_facts().activations, catalog_facts().no_activation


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
        grid = launch_geometry.expert_gemm(
            device.card,
            kernel.constants,
            device.manifest.tile_columns,
            units,
            projection.n,
            projection.k,
            1,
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
            **work,
        )
        return out

    def by_experts(self, x: Tensor, weights: Tensor, **addend: object) -> Tensor:
        """Sorts the token-expert pairs by expert, runs grouped GEMMs, and combines the results."""
        device, topk_ids, experts = current_device(), self._topk_ids, self._experts
        (tokens, top_k), pairs, width = topk_ids.shape, topk_ids.numel(), x.shape[1]
        lanes = device.manifest.subgroup_size
        rows, first_rows = topk_ids.new_empty(pairs), topk_ids.new_empty(experts.count + 1)
        device.kernels["sort_by_expert"].launch(
            experts.count,
            launch_geometry.group_threads(device.card, lanes, pairs // 32),
            rows=rows,
            first_rows=first_rows,
            topk_ids=topk_ids,
            pairs=pairs,
        )
        out, sorted_rows = x.new_empty(x.shape), x.new_empty((pairs, width))
        threads = launch_geometry.group_threads(device.card, lanes, width // 8)
        device.kernels["gather_rows"].launch(
            pairs,
            threads,
            out=sorted_rows.view(torch.int32),
            x=x.view(torch.int32),
            rows=rows,
            top_k=top_k,
            words=width // 2,
        )
        # Routing is uneven, so plan for twice an expert's mean number of rows.
        tile_rows = min(max(2 * ceil_div(pairs, experts.count), 2), max(tokens, 2))
        for projection in (experts.gate_up, experts.down):
            splits = ceil_div(
                tile_rows, device.kernel_for_rows(projection.family, tile_rows).constants["rows"]
            )
            sorted_rows = self._gemm(
                projection,
                sorted_rows,
                pairs,
                tile_rows,
                experts.count * splits,
                first_rows=first_rows,
                row_splits=splits,
            )
        device.kernels[instance_name("combine_experts", x.dtype)].launch(
            tokens,
            threads,
            out=out,
            sorted=sorted_rows,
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
    topk_ids: Tensor,
    weights: Tensor,
    addend: Tensor | None = None,
    addend_scale: float = 1.0,
    shared_gate: Tensor | None = None,
) -> Tensor:
    """Returns the layer's output for x [tokens, hidden], given route()'s results [tokens, top_k].

    `addend` [tokens, hidden] is the shared experts' output, which is multiplied by the sigmoid of
    `shared_gate` [tokens, 1]. An id of -1 stands for an expert of another rank, and adds nothing.
    """
    if len(x) <= max_tokens(experts, topk_ids.shape[1]):
        return expert_gemv(x, experts, topk_ids, weights, addend, addend_scale, shared_gate)[0]
    check_operands(x, experts, topk_ids, weights, addend, shared_gate)
    return _Forward(experts, topk_ids.contiguous()).by_experts(
        packed_rows(x),
        weights.contiguous(),
        addend=None if addend is None else packed_rows(addend),
        addend_scale=addend_scale,
        shared_gate=None if shared_gate is None else shared_gate.contiguous(),
    )
