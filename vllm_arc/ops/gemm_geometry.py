"""Chooses the grids of the GEMVs and the tiled GEMM. See launch_geometry.py for the arguments."""

from collections.abc import Mapping
from typing import NamedTuple

from vllm_arc.device.cards import Card
from vllm_arc.ops.launch_geometry import K_TILE_SIZE, ceil_div

# The costs that the tiled GEMM's plan weighs, in the time of one core's multiply-adds. They are
# fitted to an H100, and are assumed for Arc.
_DECODING_ROWS = 24  # decoding a weight takes as long as multiplying it by this many rows
_START_DEPTH = 256  # a work-group's start and end take as long as this much of K
_VACANCY_COST = 0.2  # in work-groups, for each that a core lacks to hide latency with
_LAUNCH_COST, _PARTIAL_SUM_COST = 2e6, 500
_XE2_PARTIAL_SUM_COST = 800  # Battlemage multiplies more in the time that it moves a byte
_MAX_K_SPLITS = 16


class GemvGrid(NamedTuple):
    groups: int  # work-groups
    splits: int  # sub-groups per work-group, which share K
    row_blocks: int


def most_gemv_splits(card: Card, constants: Mapping[str, int], gated: bool) -> int:
    """Returns how many sub-groups may share K, in each half of a `gated` GEMV."""
    return max(min(constants["max_splits"], card.threads_per_core) // (1 + gated), 1)


def with_splits(
    card: Card, constants: Mapping[str, int], grid: GemvGrid, splits: int, gated: bool
) -> GemvGrid:
    """Returns the grid with the tuner's number of splits, unless that is 0."""
    splits = min(splits, most_gemv_splits(card, constants, gated))
    return grid._replace(splits=splits * (1 + gated)) if splits else grid


def _gemv(
    card: Card, constants: Mapping[str, int], rows: int, blocks: int, steps: int, halves: int
) -> GemvGrid:
    """Splits the `steps` along K enough to fill the card, and then uses the fewest splits that
    finish in the same number of rounds. A GEMV with a gated activation has sub-groups for each of
    its two `halves`."""
    row_blocks = ceil_div(rows, constants["rows"])
    groups = blocks * row_blocks
    limit = max(min(min(constants["max_splits"], card.threads_per_core) // halves, steps), 1)
    if per_core := constants.get("per_core"):
        # Take as many splits as still let all work-groups run in one wave.
        wanted = max(per_core // ceil_div(groups, card.cores), 2) // halves
        rounds = ceil_div(steps, min(wanted, limit))
    else:
        # Cores hold fewer work-groups than sub-groups, so very small work-groups leave them idle.
        wanted = ceil_div(max(ceil_div(card.threads, groups), 4), halves)
        rounds = max(steps // min(wanted, limit), ceil_div(steps, limit))
    return GemvGrid(groups, halves * ceil_div(steps, rounds), row_blocks)


def dense_gemv(
    card: Card,
    constants: Mapping[str, int],
    subgroup_size: int,
    rows: int,
    n: int,
    k: int,
    gated: bool = False,
) -> GemvGrid:
    """Plans x [rows, k] times a 16-bit weight. If `gated`, `n` counts the gate's outputs only."""
    # A step is two 16-byte loads per lane, which are in flight together.
    blocks, steps = ceil_div(n, constants["outputs"]), ceil_div(k, 16 * subgroup_size)
    if blocks <= card.cores:  # a router, say, whose time is all latency
        steps = ceil_div(k, 8 * subgroup_size)
    return _gemv(card, constants, rows, blocks, steps, 1 + gated)


def quantized_gemv(
    card: Card,
    constants: Mapping[str, int],
    tile_columns: int,
    rows: int,
    n: int,
    k: int,
    gated: bool = False,
) -> GemvGrid:
    """Plans x [rows, k] times a packed weight. If `gated`, `n` counts the gate's outputs only."""
    blocks = ceil_div(n, constants["tiles"] * tile_columns)
    return _gemv(card, constants, rows, blocks, ceil_div(k, K_TILE_SIZE), 1 + gated)


def expert_gemv(
    card: Card,
    constants: Mapping[str, int],
    tile_columns: int,
    rows: int,
    n: int,
    k: int,
    depth: int,
    gated: bool,
) -> GemvGrid:
    """Plans `rows` rows of output, each of which sums the outputs of `depth` experts."""
    groups = rows * ceil_div(n, constants["tiles"] * tile_columns)
    steps = depth * ceil_div(k, K_TILE_SIZE << constants.get("ahead", 0))
    grid = _gemv(card, constants, 1, max(groups, 1), steps, 1 + gated)
    return grid._replace(groups=groups)


class TiledGrid(NamedTuple):
    groups: int  # work-groups
    block_rows: int
    splits: int  # work-groups that share K
    split_stages: int  # stages of K that each takes
    cost: float  # in the time that a core takes for one multiply-add


def tiled_columns(constants: Mapping[str, int], tile_columns: int) -> int:
    """Returns the weight rows that a work-group of the tiled GEMM takes."""
    return constants["subgroups"] * constants["tiles"] * tile_columns


def tiled_grid(
    card: Card,
    constants: Mapping[str, int],
    tile_columns: int,
    rows: int,
    n: int,
    k: int,
    row_blocks: int,
    splits: int,
) -> TiledGrid:
    """Returns the grid with at most that many blocks of rows and splits of K, and its cost."""
    step, columns = constants["row_step"], tiled_columns(constants, tile_columns)
    block_rows = ceil_div(rows, row_blocks * step) * step
    stages = ceil_div(k, constants["depth"])
    split_stages = ceil_div(stages, splits)
    splits = ceil_div(stages, split_stages)
    groups = ceil_div(rows, block_rows) * ceil_div(n, columns) * splits
    in_turn = ceil_div(groups, card.cores)
    load = in_turn + _VACANCY_COST * max(constants["groups_per_core"] - in_turn, 0)
    depth = split_stages * constants["depth"] + _START_DEPTH
    cost = load * (block_rows + _DECODING_ROWS) * columns * depth
    if splits > 1:
        per_sum = _XE2_PARTIAL_SUM_COST if card.target == "xe2" else _PARTIAL_SUM_COST
        cost += _LAUNCH_COST + per_sum * splits * rows * n / card.cores
    return TiledGrid(groups, block_rows, splits, split_stages, cost)


def tiled_gemm(
    card: Card, constants: Mapping[str, int], tile_columns: int, rows: int, n: int, k: int
) -> TiledGrid:
    """Plans x [rows, k] times a packed weight [n, k], whose n counts both gate and up."""
    fewest = ceil_div(rows, constants["rows"])
    grids = (
        tiled_grid(card, constants, tile_columns, rows, n, k, row_blocks, splits)
        for row_blocks in (fewest, fewest + 1)
        for splits in range(1, 1 + (_MAX_K_SPLITS if n % 16 == 0 else 1))
    )
    return min(grids, key=lambda grid: grid.cost)
