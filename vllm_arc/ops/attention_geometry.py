"""Chooses the grids of attention. See launch_geometry.py for the arguments."""

from collections.abc import Mapping
from typing import NamedTuple

from vllm_arc.device.cards import Card
from vllm_arc.device.manifest import catalog_facts
from vllm_arc.ops.launch_geometry import ceil_div

_MAX_SPLITS = 256
_SHORTEST_SPLIT, _LONGEST_SPLIT = catalog_facts().shortest_split, catalog_facts().longest_split
_BALANCING_SPLITS = 16
_SELF_MERGED_SPLITS = 1
# The Xe driver ends a job after 5 s. These are low estimates of one core's attention FLOP/s: a
# tenth of XMX's rate at 1.5 GHz, and 5% of the vector units' rate at 1.2 GHz.
CORE_OPERATIONS = {"xe2": 300e9, "xehpg": 300e9, "generic": 15e9}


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


def decode_splits(
    card: Card, constants: Mapping[str, int], units: int, keys: int, chosen: int = 0
) -> DecodeSplits:
    """Plans split-KV decode for `units` (sequence, KV head) pairs of at most `keys` keys.

    `keys` is the page table's capacity rather than a length, so the grid is the same at every step
    and can be captured in a graph. `chosen` is the tuner's number of splits, if it has one.
    """
    resident = card.cores * min(
        constants["resident"], max(card.threads_per_core // attention_subgroups(constants), 1)
    )
    wanted = min(chosen or max(resident // units, 1), ceil_div(keys, _SHORTEST_SPLIT), _MAX_SPLITS)
    # Spare splits let one long sequence in a batch of short ones use more than one core.
    balancing = min(ceil_div(keys, _LONGEST_SPLIT), _BALANCING_SPLITS, card.cores)
    return DecodeSplits(max(wanted, balancing), wanted)


def decode_merges_itself(wanted_splits: int) -> bool:
    """Returns whether the decode kernel merges its splits, rather than a second launch."""
    return wanted_splits <= _SELF_MERGED_SPLITS
