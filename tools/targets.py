"""Tile sizes of each target. They become compile-time constants and reach the launch planners
through the manifest, so this table is the only place that states them."""

from collections.abc import Mapping
from dataclasses import dataclass

HEAD_SIZES = (64, 96, 128, 192, 256, 512)


@dataclass(frozen=True)
class AttentionTiling:
    """See csrc/attention/attention.hpp."""

    slice: int  # head dimensions per sub-group
    keys: int  # per step
    teams: int = 1
    tiles: int = 1  # of queries per team
    stages: int = 1  # steps held in local memory
    resident: int = 1  # decode: work-groups that a core holds at once
    large_registers: bool = False


@dataclass(frozen=True)
class GemvTiling:
    rows: int
    width: int  # weight rows (dense) or tiles (quantized) per work-group
    max_splits: int  # sub-groups that may share K
    large_registers: bool = False


@dataclass(frozen=True)
class Target:
    name: str
    header: str
    subgroup_size: int
    tile_columns: int
    xmx: bool
    prefill: Mapping[int, AttentionTiling]
    decode: Mapping[int, AttentionTiling]
    dense_gemv: tuple[GemvTiling, ...]
    quantized_gemv: tuple[GemvTiling, ...]


def _xmx_target(name: str, subgroup_size: int, tiles: int) -> Target:
    # A register holds one fp32 value per lane on both generations, so the same tilings fit.
    def prefill(dims: int, keys: int, teams: int) -> AttentionTiling:
        return AttentionTiling(dims, keys, teams, large_registers=True)

    return Target(
        name=name,
        header=f"xe/targets/{name}.hpp",
        subgroup_size=subgroup_size,
        tile_columns=subgroup_size,
        xmx=True,
        prefill={
            64: prefill(64, 64, 8),
            96: prefill(96, 32, 8),
            128: prefill(128, 32, 8),
            192: prefill(96, 32, 4),
            256: prefill(128, 32, 4),
            512: prefill(128, 16, 4),
        },
        decode={size: AttentionTiling(32, 32 if size <= 128 else 16, resident=2 if size > 256 else 4) for size in HEAD_SIZES},
        dense_gemv=(GemvTiling(1, 4, 16), GemvTiling(4, 4, 16)),
        quantized_gemv=(
            GemvTiling(1, tiles, 32),
            GemvTiling(8, tiles, 16),
            GemvTiling(16, tiles, 16, large_registers=True),
        ),
    )


def _generic_attention(head_size: int, teams: int) -> AttentionTiling:
    # Meteor Lake needs two registers for one value of a 16-wide sub-group.
    return AttentionTiling(32, 16, teams if head_size <= 128 else 1, resident=4, large_registers=True)


TARGETS = {
    target.name: target
    for target in (
        _xmx_target("xe2", subgroup_size=16, tiles=2),
        _xmx_target("xehpg", subgroup_size=8, tiles=2),
        Target(
            name="generic",
            header="xe/targets/generic.hpp",
            subgroup_size=16,
            tile_columns=16,
            xmx=False,
            prefill={size: _generic_attention(size, 4) for size in HEAD_SIZES},
            decode={size: _generic_attention(size, 1) for size in HEAD_SIZES},
            dense_gemv=(GemvTiling(1, 4, 16), GemvTiling(4, 4, 16, large_registers=True)),
            quantized_gemv=(
                GemvTiling(1, 2, 16, large_registers=True),
                GemvTiling(4, 1, 16, large_registers=True),
            ),
        ),
    )
}
