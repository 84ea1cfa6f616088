"""The experts' MLP for many tokens: a sort by expert, two grouped GEMMs and the weighted sum."""

import functools
from collections.abc import Mapping

from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.device.base import Device, Kernel
from vllm_arc.device.manifest import catalog_facts
from vllm_arc.ops import choices
from vllm_arc.ops.gemm_geometry import grouped_teams, tiled_columns
from vllm_arc.ops.kernel_lookup import instance_name
from vllm_arc.ops.launch_geometry import ceil_div, group_threads
from vllm_arc.ops.moe.adapters import ExpertAdapters, SortedRows
from vllm_arc.ops.moe.experts import Experts

_ACTIVATION_CODES, _NO_ACTIVATION = catalog_facts().activations, catalog_facts().no_activation


@functools.lru_cache(maxsize=1024)
def _kernel_for_rows(device: Device, family: str, rows: int) -> Kernel:
    return device.kernel_for_rows(family, rows)


def grouped_mlp(
    x: Tensor,  # [tokens, hidden]
    experts: Experts,
    topk_ids: Tensor,  # [tokens, top_k]
    weights: Tensor,  # [tokens, top_k]
    records: Mapping[str, object],  # the kernel's `records` or `addresses`
    addend: Mapping[str, object],  # the kernel's `addend` and `addend_scale`
    adapters: ExpertAdapters | None = None,
) -> Tensor:
    """Returns what expert_mlp() does, for contiguous operands."""
    experts = experts.apart if adapters else experts
    device, projections = (
        current_device(),
        [experts.gate_up, experts.down, *filter(None, [experts.up])],
    )
    (count, top_k), pairs, width = topk_ids.shape, topk_ids.numel(), x.shape[1]
    lanes = device.manifest.subgroup_size
    # Routing is uneven, so plan for twice an expert's mean number of rows.
    expected = min(2 * ceil_div(pairs, experts.count), count)
    kernels = [_kernel_for_rows(device, one.tiled_family, expected) for one in projections]
    family, sizes = experts.gate_up.tiled_family, (experts.gate_up.n, width, top_k, experts.count)
    if choice := choices.look_up(device, "grouped experts", family, count, *sizes):
        kernels[0] = device.kernels[choice.kernel]
        kernels[1] = kernels[0] if experts.down.tiled_family == family else kernels[1]
    block_rows = min(kernel.constants["rows"] for kernel in kernels)
    row_blocks = pairs // block_rows + experts.count
    rows, tokens = topk_ids.new_empty(pairs), topk_ids.new_empty(pairs)
    blocks = topk_ids.new_empty((row_blocks, 4))
    device.kernels["sort_by_expert"].launch(
        experts.count,
        group_threads(device.card, lanes, pairs // 8),
        rows=rows,
        tokens=tokens,
        blocks=blocks,
        topk_ids=topk_ids,
        pairs=pairs,
        top_k=top_k,
        block_rows=block_rows,
    )

    def project(which: int, x: Tensor, out: Tensor) -> Tensor:
        projection, kernel = projections[which], kernels[which]
        gated = experts.is_gated(projection)
        columns = tiled_columns(kernel.constants, device.manifest.tile_columns)
        teams = grouped_teams(device.card, kernel.constants, block_rows, projection.k)
        kernel.launch(
            row_blocks * ceil_div(projection.n << gated, columns),
            teams * kernel.constants["subgroups"] * lanes,
            out=out,
            x=x,
            bias=projection.bias,
            blocks=blocks,
            tokens=None if projection is experts.down else tokens,
            record_bytes=experts.record_bytes,
            rows=pairs,
            n=projection.n,
            k=projection.k,
            block_rows=block_rows,
            row_blocks=row_blocks,
            split_stages=ceil_div(projection.k, kernel.constants["depth"]),
            team_shift=teams.bit_length() - 1,
            activation=_ACTIVATION_CODES[experts.activation] if gated else _NO_ACTIVATION,
            **records,
            **projection.layout,
        )
        return out

    order = SortedRows(blocks, tokens, block_rows)
    halves = x.new_empty((len(experts.inner), pairs, experts.gate_up.n))
    for which, half in zip((0, 2), halves, strict=False):
        project(which, x, half)
    if adapters:
        adapters.add(adapters.gate_up, halves, x, topk_ids, order)
    activated = halves[0] if experts.is_gated(experts.gate_up) else experts.activate(halves)
    del halves, half
    x = project(1, activated, x.new_empty((pairs, experts.down.n)))
    if adapters:
        adapters.add(adapters.down, x, activated, topk_ids, order)
    del activated
    out = x.new_empty((count, width))
    device.kernels[instance_name("combine_experts", x.dtype)].launch(
        count,
        group_threads(device.card, lanes, width // 8),
        out=out,
        sorted=x,
        rows=rows,
        weights=weights,
        top_k=top_k,
        width=width,
        **addend,
    )
    return out
