"""Launch geometry. These are pure functions of a card and a problem, so they can be tested for
cards that are not there."""

from collections.abc import Mapping
from typing import NamedTuple

from vllm_arc.device.cards import Card
from vllm_arc.device.manifest import catalog_facts

K_TILE_SIZE = catalog_facts().k_tile_size
_MAX_GROUP_THREADS = 512
_MAX_SPLITS = 256
_SHORTEST_SPLIT, _LONGEST_SPLIT = catalog_facts().shortest_split, catalog_facts().longest_split
_BALANCING_SPLITS = 16
# The Xe driver ends a job after 5 s. These are estimates of what one core does in a second of
# attention, on the low side: a tenth of XMX's rate at 1.5 GHz, and 5% of the vector units' at 1.2.
CORE_OPERATIONS = {"xe2": 300e9, "xehpg": 300e9, "generic": 15e9}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def group_threads(card: Card, subgroup_size: int, items: int) -> int:
    """Threads of a work-group that loops over `items`. A CPU core gains nothing from more than
    one sub-group."""
    most = min(card.threads_per_core, _MAX_GROUP_THREADS // subgroup_size)
    return max(min(ceil_div(items, subgroup_size), most), 1) * subgroup_size


class GemvGrid(NamedTuple):
    groups: int
    splits: int  # sub-groups per work-group, which share K
    row_blocks: int


def _gemv(
    card: Card, constants: Mapping[str, int], rows: int, blocks: int, steps: int, halves: int
) -> GemvGrid:
    """Splits the `steps` along K enough to fill the card, and then as little as will finish in
    the same number of rounds. A gated product has sub-groups for each of its two `halves`."""
    row_blocks = ceil_div(rows, constants["rows"])
    groups = blocks * row_blocks
    most = max(min(min(constants["max_splits"], card.threads_per_core) // halves, steps), 1)
    if per_core := constants.get("per_core"):
        # As many as still let all work-groups run in one wave.
        wanted = max(per_core // ceil_div(groups, card.cores), 2) // halves
        rounds = ceil_div(steps, min(wanted, most))
    else:
        # Cores hold fewer work-groups than sub-groups, so very small work-groups leave them idle.
        wanted = ceil_div(max(ceil_div(card.threads, groups), 4), halves)
        rounds = max(steps // min(wanted, most), ceil_div(steps, most))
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
    # A step is two 16-byte loads a lane, which are in flight together.
    steps = ceil_div(k, 16 * subgroup_size)
    return _gemv(card, constants, rows, ceil_div(n, constants["outputs"]), steps, 1 + gated)


def quantized_gemv(
    card: Card,
    constants: Mapping[str, int],
    tile_columns: int,
    rows: int,
    n: int,
    k: int,
    gated: bool = False,
) -> GemvGrid:
    blocks = ceil_div(n, constants["tiles"] * tile_columns)
    return _gemv(card, constants, rows, blocks, ceil_div(k, K_TILE_SIZE), 1 + gated)


def expert_gemm(
    card: Card,
    constants: Mapping[str, int],
    tile_columns: int,
    units: int,
    n: int,
    k: int,
    depth: int,
    gated: bool,
) -> GemvGrid:
    """`units` rows or blocks of rows, each of which adds up the products of `depth` experts."""
    blocks, halves = ceil_div(n, constants["tiles"] * tile_columns), 1 + gated
    if constants["rows"] > 1:  # sub-groups share the outputs, not K
        most = max(min(constants["max_splits"], card.threads_per_core) // halves, 1)
        groups = ceil_div(blocks, most)
        return GemvGrid(units * groups, halves * ceil_div(blocks, groups), 1)
    grid = _gemv(
        card, constants, 1, max(units * blocks, 1), depth * ceil_div(k, K_TILE_SIZE), halves
    )
    return grid._replace(groups=units * blocks)


def attention_subgroups(constants: Mapping[str, int]) -> int:
    return constants["teams"] * constants["head"] // constants["slice"]


def groups_per_launch(card: Card, target: str, operations: int) -> int:
    """How many work-groups of that much arithmetic take about a second."""
    per_core = CORE_OPERATIONS.get(target, 1e15) / max(operations, 1)
    return card.cores * max(int(per_core), 1)


class DecodeSplits(NamedTuple):
    available: int  # in the grid
    wanted: int  # by a sequence that is long enough


def decode_splits(card: Card, constants: Mapping[str, int], units: int, keys: int) -> DecodeSplits:
    """How to split `units` (sequence, KV head) pairs of at most `keys` keys. `keys` is the page
    table's capacity, not a length, so the grid is the same at every step."""
    resident = card.cores * min(
        constants["resident"], max(card.threads_per_core // attention_subgroups(constants), 1)
    )
    wanted = min(max(resident // units, 1), ceil_div(keys, _SHORTEST_SPLIT), _MAX_SPLITS)
    # Spare splits let one long sequence in a batch of short ones use more than one core.
    balancing = min(ceil_div(keys, _LONGEST_SPLIT), _BALANCING_SPLITS, card.cores)
    return DecodeSplits(max(wanted, balancing), wanted)
