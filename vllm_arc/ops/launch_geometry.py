"""Chooses grid and work-group sizes. gemm_geometry.py and attention_geometry.py do so for theirs.

These are pure functions of a card and a problem, so they can be tested without the card.
`constants` are those that the kernel was compiled with, from the manifest.
"""

from collections.abc import Mapping
from typing import NamedTuple

from vllm_arc.device.cards import Card
from vllm_arc.device.manifest import catalog_facts

K_TILE_SIZE = catalog_facts().k_tile_size
_MAX_GROUP_THREADS = 512
_SCAN_SUBGROUPS, _TILES_PER_PART = 4, 16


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


def delta_step_threads(
    card: Card, constants: Mapping[str, int], subgroup_size: int, groups: int
) -> int:
    """Returns the work-group size of the gated delta step.

    The largest is quickest. But where work-groups share a core, it must hold at least two, so that
    one loads its state while another computes.
    """
    threads = constants["sharing_threads"] if groups > card.cores else _MAX_GROUP_THREADS
    return group_threads(card, subgroup_size, threads)


class MambaStepGrid(NamedTuple):
    span: int  # the heads that a work-group takes
    threads: int
    norms: bool  # whether the step applies the gated norm itself


def mamba_step(
    card: Card,
    constants: Mapping[str, int],
    subgroup_size: int,
    groups: int,  # of all sequences together
    ratio: int,  # heads in a group
    head_size: int,
) -> MambaStepGrid:
    """Plans the Mamba-2 step.

    A work-group takes the fewest heads with which the card holds all work-groups at once, because
    each further wave would wait for its convolution again. Applying the norm saves a launch, but
    makes each work-group wait for its stores, which would delay such a wave.
    """
    most = min(constants["heads"], constants["value_dims"] // head_size)
    resident = card.cores * constants.get("groups_per_core", 1)
    spans = [span for span in range(1, most + 1) if ratio % span == 0]
    fitting = [span for span in spans if groups * ratio // span <= resident]
    span = min(fitting, default=spans[-1])
    lanes = span * head_size // constants["passes"] * constants["team_lanes"]
    threads = group_threads(card, subgroup_size, min(lanes, constants["threads"]))
    return MambaStepGrid(span, threads, constants["tokens"] == 1 and bool(fitting))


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
