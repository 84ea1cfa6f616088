"""Chooses the grids of the GEMVs and the tiled GEMM. See launch_geometry.py for the arguments."""

from collections.abc import Mapping
from typing import NamedTuple

from vllm_arc.device.cards import Card
from vllm_arc.ops.launch_geometry import K_TILE_SIZE, ceil_div

_MAX_K_SPLITS = 16
# A prefetching GEMV that needs several waves takes this many splits, which shorten the last one.
_SPLITS_IN_WAVES = 4


class _Costs(NamedTuple):
    """What the tiled GEMM's plan weighs. The unit is the time of one multiply-add in one core."""

    decoding_rows: int  # decoding a weight takes as long as multiplying it by this many rows
    start_depth: int  # a team's start and end take as long as this much of K
    vacancy: float  # in work-groups, for each that a core lacks to hide latency with
    launch: float
    partial_sum: float  # for each core, like the next
    byte: float = 0  # of DRAM traffic
    lock_step: float = 0  # the share that a work-group loses at barriers if it has a core to itself
    spare_rows: float = 0  # what a block costs more, in rows, for each that its tiling has to spare


# Arc's costs are fitted to some 40 estimates of the cycle model for Xe2, and 100 for Alchemist.
_ARC_COSTS = {
    "xe2": _Costs(12, 220, 0.30, 8e6, 570, byte=142, lock_step=0.18),
    "xehpg": _Costs(13, 190, 0.52, 7e6, 620, byte=154, lock_step=0.10, spare_rows=0.3),
}
_H100_COSTS = _Costs(24, 256, 0.2, 2e6, 500)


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
    limit = max(min(most_gemv_splits(card, constants, halves == 2), steps), 1)
    if per_core := constants.get("per_core"):
        # Take as many splits as still let all work-groups run in one wave.
        fitting = per_core // ceil_div(groups, card.cores)
        if constants["prefetch"] and fitting < 2 + halves:
            fitting = _SPLITS_IN_WAVES
        wanted = max(fitting, 2) // halves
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
    teams: int = 1  # sets of sub-groups that share a work-group's stages


def tiled_columns(constants: Mapping[str, int], tile_columns: int) -> int:
    """Returns the weight rows that a work-group of the tiled GEMM takes."""
    return constants["subgroups"] * constants["tiles"] * tile_columns


def team_counts(constants: Mapping[str, int], block_rows: int, k: int) -> list[int]:
    """Returns the numbers of teams that SLM has room for, and that share K's stages equally."""
    most = min(constants["teams"], constants["slm_rows"] // block_rows)
    stages = ceil_div(k, constants["depth"])
    return [1 << bits for bits in range(most.bit_length()) if stages % (1 << bits) == 0]


def _arc_cost(
    card: Card,
    constants: Mapping[str, int],
    grid: TiledGrid,
    columns: int,
    problem: tuple[int, ...],
) -> float:
    """Returns the time of the GEMM's own launch, from its waves and its DRAM traffic."""
    costs, (rows, n, k) = _ARC_COSTS[card.target], problem
    # These kernels have large registers, which halve a core's threads.
    room = card.threads_per_core / 2 / (grid.teams * constants["subgroups"])
    resident = min(max(int(room), 1), constants["groups_per_core"])
    in_turn = ceil_div(grid.groups, card.cores)
    load = in_turn + costs.vacancy * max(ceil_div(in_turn, resident) * room - in_turn, 0)
    load *= 1 + costs.lock_step / min(in_turn, resident)
    # The last block is shorter, which helps the cores that get it.
    mean_rows = (rows + -rows % constants["row_step"]) / ceil_div(rows, grid.block_rows)
    height = (grid.block_rows + mean_rows) / 2 + costs.decoding_rows
    height += costs.spare_rows * (constants["rows"] - grid.block_rows)
    depth = grid.split_stages * constants["depth"] + costs.start_depth * grid.teams
    stored = 2 if grid.splits == 1 else 4 * grid.splits
    size = n * k * constants["bits"] / 8 + rows * (2 * k + stored * n)
    # The two overlap, but not perfectly where they are close.
    return ((load * height * columns * depth) ** 5 + (costs.byte * size / card.cores) ** 5) ** 0.2


def _h100_cost(card: Card, constants: Mapping[str, int], grid: TiledGrid, columns: int) -> float:
    costs, in_turn = _H100_COSTS, ceil_div(grid.groups, card.cores)
    load = in_turn + costs.vacancy * max(constants["groups_per_core"] - in_turn, 0)
    depth = grid.split_stages * constants["depth"] + costs.start_depth
    return load * (grid.block_rows + costs.decoding_rows) * columns * depth


def tiled_grid(
    card: Card,
    constants: Mapping[str, int],
    tile_columns: int,
    rows: int,
    n: int,
    k: int,
    row_blocks: int,
    splits: int,
    teams: int = 1,
) -> TiledGrid:
    """Returns the grid with at most that many blocks of rows, splits and teams, and its cost."""
    step, columns = constants["row_step"], tiled_columns(constants, tile_columns)
    block_rows = ceil_div(rows, row_blocks * step) * step
    teams = max(count for count in team_counts(constants, block_rows, k) if count <= teams)
    stages = ceil_div(k, constants["depth"])
    split_stages = ceil_div(stages, splits * teams) * teams
    splits = ceil_div(stages, split_stages)
    groups = ceil_div(rows, block_rows) * ceil_div(n, columns) * splits
    grid = TiledGrid(groups, block_rows, splits, split_stages, 0, teams)
    if costs := _ARC_COSTS.get(card.target):
        cost = _arc_cost(card, constants, grid, columns, (rows, n, k))
    else:
        costs, cost = _H100_COSTS, _h100_cost(card, constants, grid, columns)
    if splits > 1:
        cost += costs.launch + costs.partial_sum * splits * rows * n / card.cores
    return grid._replace(cost=cost)


def tiled_gemm(
    card: Card, constants: Mapping[str, int], tile_columns: int, rows: int, n: int, k: int
) -> TiledGrid:
    """Plans x [rows, k] times a packed weight [n, k], whose n counts both gate and up."""
    fewest = ceil_div(rows, constants["rows"])
    most_blocks, most_splits = fewest + 1, _MAX_K_SPLITS if n % 16 == 0 else 1
    if card.target in _ARC_COSTS:
        most_blocks += 1  # which may make the work-groups a multiple of the cores
        # Splits beyond those that fill the card never pay, and the host has to weigh each.
        groups = fewest * ceil_div(n, tiled_columns(constants, tile_columns))
        most_splits = min(most_splits, ceil_div(constants["groups_per_core"] * card.cores, groups))
    grids = (
        tiled_grid(card, constants, tile_columns, rows, n, k, row_blocks, splits, teams)
        for row_blocks in range(fewest, most_blocks + 1)
        for splits in range(1, most_splits + 1)
        for teams in team_counts(constants, 1, k)
    )
    return min(grids, key=lambda grid: grid.cost)


def grouped_teams(card: Card, constants: Mapping[str, int], block_rows: int, k: int) -> int:
    """Returns the fewest teams with which a grouped GEMM's work-groups fill a core, or the most."""
    threads = constants["groups_per_core"] * constants["subgroups"]
    counts = team_counts(constants, block_rows, k)
    return next((one for one in counts if 2 * one * threads >= card.threads_per_core), counts[-1])
