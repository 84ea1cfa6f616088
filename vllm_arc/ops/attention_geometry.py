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
# Splits that only even out the waves are few and long, and each adds this share to the time.
_EVENING_SPLITS, _SHORTEST_EVENING_SPLIT, _EVENING_COST = 4, 512, 0.08
# The Xe driver ends a job after 5 s. These are low estimates of one core's attention FLOP/s: a
# tenth of XMX's rate at 1.5 GHz, and 5% of the vector units' rate at 1.2 GHz.
CORE_OPERATIONS = {"xe2": 300e9, "xehpg": 300e9, "generic": 15e9}


def attention_subgroups(constants: Mapping[str, int]) -> int:
    """Returns the number of sub-groups in an attention kernel's work-group."""
    if "subgroups" in constants:
        return constants["subgroups"]
    return constants["teams"] * constants["head"] // constants["slice"]


def groups_per_launch(card: Card, target: str, operations: int) -> int:
    """Returns how many work-groups of `operations` FLOP each the card runs in about a second."""
    per_core = CORE_OPERATIONS.get(target, 1e15) / max(operations, 1)
    return card.cores * max(int(per_core), 1)


class DecodeSplits(NamedTuple):
    available: int  # splits in the grid
    wanted: int  # splits that a long enough sequence uses


def _wave(card: Card, constants: Mapping[str, int]) -> int:
    """Returns the number of decode's work-groups that run at once."""
    fitting = max(card.threads_per_core // attention_subgroups(constants), 1)
    return card.cores * min(constants["resident"], fitting)


def decode_splits(
    card: Card, constants: Mapping[str, int], units: int, keys: int, chosen: int = 0
) -> DecodeSplits:
    """Plans split-KV decode for `units` (sequence, KV head) pairs of at most `keys` keys.

    `keys` is the page table's capacity rather than a length, so the grid is the same at every step
    and can be captured in a graph. `chosen` is the tuner's number of splits, if it has one.
    """
    wave = _wave(card, constants)
    wanted = max(wave // units, 1)
    if units > wave and constants.get("packed"):
        # Dequantizing binds the cores, so a wave that is partly empty takes about as long as a full
        # one. Over a 16-bit cache, the few work-groups of a last wave get more bandwidth each.
        wanted = min(
            range(1, _EVENING_SPLITS + 1),
            key=lambda n: ceil_div(units * n, wave) / n * (1 + _EVENING_COST * (n - 1)),
        )
    wanted = min(chosen or wanted, ceil_div(keys, _SHORTEST_SPLIT), _MAX_SPLITS)
    # Spare splits let one long sequence in a batch of short ones use more than one core.
    balancing = min(ceil_div(keys, _LONGEST_SPLIT), _BALANCING_SPLITS, card.cores)
    return DecodeSplits(max(wanted, balancing), wanted)


def shortest_split(card: Card, constants: Mapping[str, int], units: int, wanted_splits: int) -> int:
    """Returns the fewest keys that are worth a split of their own, as a power of two."""
    evening = 1 < wanted_splits <= _EVENING_SPLITS and units > _wave(card, constants)
    return _SHORTEST_EVENING_SPLIT if evening else _SHORTEST_SPLIT


def decode_merges_itself(wanted_splits: int, shortest: int = _SHORTEST_SPLIT) -> bool:
    """Returns whether the decode kernel merges its splits, rather than a second launch. It does if
    short sequences are not split, for which that launch would be wasted."""
    return wanted_splits <= _SELF_MERGED_SPLITS or shortest > _SHORTEST_SPLIT
