"""Chooses grid and work-group sizes.

These are pure functions of a card and a problem, so they can be tested without the card.
`constants` are those that the kernel was compiled with, from the manifest.
"""

from collections.abc import Mapping
from typing import NamedTuple

from vllm_arc.device.cards import Card
from vllm_arc.device.manifest import catalog_facts

K_TILE_SIZE = catalog_facts().k_tile_size
_MAX_GROUP_THREADS = 512
_MAX_SPLITS = 256
_SHORTEST_SPLIT, _LONGEST_SPLIT = catalog_facts().shortest_split, catalog_facts().longest_split
_BALANCING_SPLITS = 16
_SELF_MERGED_SPLITS = 1
_SCAN_SUBGROUPS, _TILES_PER_PART = 4, 16
# The Xe driver ends a job after 5 s. These are low estimates of one core's attention FLOP/s: a
# tenth of XMX's rate at 1.5 GHz, and 5% of the vector units' rate at 1.2 GHz.
CORE_OPERATIONS = {"xe2": 300e9, "xehpg": 300e9, "generic": 15e9}
# The costs that the tiled GEMM's plan weighs, in the time of one core's multiply-adds. They are
# fitted to an H100, and are assumed for Arc.
_DECODING_ROWS = 24  # decoding a weight takes as long as multiplying it by this many rows
_START_DEPTH = 256  # a work-group's start and end take as long as this much of K
_VACANCY_COST = 0.2  # in work-groups, for each that a core lacks to hide latency with
_LAUNCH_COST, _PARTIAL_SUM_COST = 2e6, 500
_XE2_PARTIAL_SUM_COST = 800  # Battlemage multiplies more in the time that it moves a byte
_MAX_K_SPLITS = 16


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def divider(d: int) -> int:
    """Returns the argument with which a kernel divides by `d`: see csrc/xe/divide.hpp."""
    shift = (d - 1).bit_length()
    return shift << 32 | ceil_div(1 << 31 + shift, d)


def group_threads(card: Card, subgroup_size: int, items: int) -> int:
    """Returns the size of a work-group that loops over `items`. On the CPU device that is one
    sub-group, since a core gains nothing from more."""
    limit = min(card.threads_per_core, _MAX_GROUP_THREADS // subgroup_size)
    return max(min(ceil_div(items, subgroup_size), limit), 1) * subgroup_size


class GemvGrid(NamedTuple):
    groups: int  # work-groups
    splits: int  # sub-groups per work-group, which share K
    row_blocks: int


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


def attention_subgroups(constants: Mapping[str, int]) -> int:
    """Returns the number of sub-groups in an attention kernel's work-group."""
    return constants["teams"] * constants["head"] // constants["slice"]


def groups_per_launch(card: Card, target: str, operations: int) -> int:
    """Returns how many work-groups of `operations` FLOP each the card runs in about a second."""
    per_core = CORE_OPERATIONS.get(target, 1e15) / max(operations, 1)
    return card.cores * max(int(per_core), 1)


class DecodeSplits(NamedTuple):
    available: int  # splits in the grid
    wanted: int  # splits that a long enough sequence uses


def decode_splits(card: Card, constants: Mapping[str, int], units: int, keys: int) -> DecodeSplits:
    """Plans split-KV decode for `units` (sequence, KV head) pairs of at most `keys` keys.

    `keys` is the page table's capacity rather than a length, so the grid is the same at every step
    and can be captured in a graph.
    """
    resident = card.cores * min(
        constants["resident"], max(card.threads_per_core // attention_subgroups(constants), 1)
    )
    wanted = min(max(resident // units, 1), ceil_div(keys, _SHORTEST_SPLIT), _MAX_SPLITS)
    # Spare splits let one long sequence in a batch of short ones use more than one core.
    balancing = min(ceil_div(keys, _LONGEST_SPLIT), _BALANCING_SPLITS, card.cores)
    return DecodeSplits(max(wanted, balancing), wanted)


def decode_merges_itself(wanted_splits: int) -> bool:
    """Returns whether the decode kernel merges its splits, rather than a second launch."""
    return wanted_splits <= _SELF_MERGED_SPLITS


def delta_step_threads(
    card: Card, constants: Mapping[str, int], subgroup_size: int, groups: int
) -> int:
    """Returns the work-group size of the gated delta step.

    The largest is quickest. But where work-groups share a core, it must hold at least two, so that
    one loads its state while another computes.
    """
    threads = constants["sharing_threads"] if groups > card.cores else _MAX_GROUP_THREADS
    return group_threads(card, subgroup_size, threads)


class SamplerGrid(NamedTuple):
    """The work-groups of the sampler's kernels. Parts are work-groups per row of logits."""

    scan_parts: int
    scan_threads: int
    row_parts: int  # for the passes of top-p, and for ranks
    row_threads: int  # of a work-group that reads tokens
    pick_threads: int  # of one that reads only the tiles' summaries


def sampler(card: Card, subgroup_size: int, rows: int, tiles: int) -> SamplerGrid:
    """Plans for `rows` of logits that have `tiles` tiles each."""
    rows, subgroups = max(rows, 1), min(card.threads_per_core, _SCAN_SUBGROUPS, tiles)
    # Beyond a few waves, a sub-group takes several tiles, and loads its request's settings once.
    scan_parts = min(ceil_div(tiles, subgroups), ceil_div(4 * card.threads, rows * subgroups))
    # Sharing a row costs launches and histograms in global memory, so it must gain much.
    row_parts = min(2 * card.cores // rows, tiles // _TILES_PER_PART)
    return SamplerGrid(
        scan_parts,
        subgroups * subgroup_size,
        row_parts if row_parts >= 4 else 1,
        group_threads(card, subgroup_size, 32 * tiles),
        group_threads(card, subgroup_size, min(tiles, 16 * subgroup_size)),
    )
