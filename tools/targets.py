"""The tile sizes of each target, which is one build of all kernels for a kind of device.

They become compile-time constants and reach the launch planners through the manifest, so this table
is the only place that states them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

# Every target has attention kernels for these head sizes. A smaller head runs on the next larger.
HEAD_SIZES = (64, 96, 128, 192, 256, 512)
PACKED_HEAD_SIZES = (64, 128, 256, 512)  # over a quantized KV cache
MLA_HEAD_SIZE = 576  # the tilings under this size are those of MLA
# The keys and values of MLA once they are decompressed, which one more prefill kernel takes.
NARROW_SIZES = (192, 128)


@dataclass(frozen=True)
class AttentionTiling:
    """How a work-group of csrc/attention/prefill.hpp divides its work among sub-groups."""

    slice: int  # head dimensions per sub-group
    keys: int  # keys per step of the loop over the sequence
    teams: int = 1  # sets of sub-groups, each of which covers the whole head for its own queries
    tiles: int = 1  # tiles of queries per team
    stages: int = 1  # steps whose keys and values are in shared local memory (SLM) at once
    resident: int = 1  # no prefill kernel reads this; decode has it in DecodeTiling
    large_registers: bool = False
    ahead: bool = False  # start each step's loads a step early; for a 16-bit cache, only on XMX


@dataclass(frozen=True)
class DecodeTiling:
    """How a work-group of csrc/attention/decode.hpp divides its work among sub-groups."""

    subgroups: int
    slice: int  # head dimensions per sub-group; the slices must cover the head
    keys: int  # keys per step of the loop over the sequence
    resident: int  # work-groups that a launch plans to keep on a core at once
    tiles: int = 1  # of queries
    stages: int = 1  # without XMX: steps whose keys and values are in SLM at once
    large_registers: bool = False
    ahead: bool = False  # quantized cache: hold the next step's codes instead of prefetching them


@dataclass(frozen=True)
class GemvTiling:
    """The part of a GEMV or a skinny GEMM that one work-group computes."""

    rows: int  # rows of the activations
    width: int  # weight rows (dense) or tiles (quantized) per work-group
    max_splits: int  # sub-groups that may share K
    large_registers: bool = False
    ahead: bool = False  # quantized: load the next K tile before multiplying this one
    per_core: int = 0  # quantized: sub-groups that a core holds, where that is known
    prefetch: bool = False  # quantized: ask the caches for the next K tile and its part of x
    groups_per_core: int = 0  # dense: that the registers must leave room for, where that is known


@dataclass(frozen=True)
class GemmTiling:
    """The part of a GEMM that one work-group of csrc/gemm/tiled_gemm.hpp computes."""

    rows: int  # the most rows of the activations
    row_step: int  # the loop over K is compiled for each multiple of this many rows
    subgroups: int
    tiles: int  # column tiles of the weight per sub-group
    depth: int  # values along K in a stage
    stages: int = 2  # that are in SLM at once
    groups_per_core: int = 1  # the most work-groups that a core holds at once
    large_registers: bool = False
    teams: int = 1  # the most sets of `subgroups` that share K in a work-group; a power of two
    slm_rows: int = 0  # that SLM holds for all teams together, if that is more than `rows`
    ahead: int = 0  # stages by which the weights are prefetched; with 0, registers hold the next


@dataclass(frozen=True)
class ScanTiling:
    """How a work-group of scan_chunks.hpp, in csrc/gdn/ or csrc/mamba/, divides a state."""

    slice: int  # key dimensions per sub-group
    teams: int  # sets of sub-groups, each of which takes one tile of the value dimensions
    stages: int = 1  # chunks that are in SLM at once
    groups_per_core: int = 0  # nvcc's launch bound on work-groups per core; 0 sets none


@dataclass(frozen=True)
class Alternative:
    """A second tiling of some kernels, which runs only where the tuner finds it faster.

    Each kernel that matches is built once more. It must take the same problems and the same packed
    weights as before.
    """

    label: str  # ends the names of the new instances
    kernels: str  # a regular expression for whole names of instances
    constants: Mapping[str, int] = field(default_factory=dict)  # as tools/catalog.py names them
    large_registers: bool | None = None  # None leaves it as it is


@dataclass(frozen=True)
class Target:
    """One build of the catalog. "Packed" attention is that over a quantized KV cache."""

    name: str
    header: str  # implements the primitives of csrc/xe/ for this target
    subgroup_size: int
    tile_columns: int  # N of one matrix multiply instruction
    xmx: bool
    prefill: Mapping[int, AttentionTiling]  # by head size, as are the next three
    decode: Mapping[int, DecodeTiling]
    packed_prefill: Mapping[int, AttentionTiling]
    packed_decode: Mapping[int, DecodeTiling]
    dense_gemv: tuple[GemvTiling, ...]
    quantized_gemv: Mapping[int, tuple[GemvTiling, ...]]  # by the bits per weight
    experts: tuple[GemvTiling, ...]  # the one-row GEMV; a grouped GEMM is the tiled one
    scan: ScanTiling
    skinny_rows: int  # the most for the GEMVs; more that are not `tiled_rows` go to oneDNN
    plain_experts: tuple[GemvTiling, ...] = ()  # replaces `experts` for 16-bit weights
    crowded_formats: tuple[str, ...] = ()  # 4-bit formats that spill, and so get 8-bit tilings
    tiled_gemm: Mapping[int, tuple[GemmTiling, ...]] = field(default_factory=dict)  # by the bits
    tiled_rows: range = range(0)  # for which a linear layer takes the tiled GEMM
    narrow_prefill: AttentionTiling | None = None  # for NARROW_SIZES; by default as for their keys
    delta_step_threads: int = 512  # the largest such work-group of which a core holds two
    alternatives: tuple[Alternative, ...] = ()
    # By a format's name, replacing `quantized_gemv`.
    format_gemv: Mapping[str, tuple[GemvTiling, ...]] = field(default_factory=dict)
    mamba_scan: ScanTiling = ScanTiling(32, teams=2, stages=2)


def _xmx_prefill(dims: int, keys: int, teams: int, stages: int = 2) -> AttentionTiling:
    return AttentionTiling(dims, keys, teams, stages=stages, large_registers=True, ahead=True)


def _xmx_packed_prefill(dims: int, keys: int, teams: int, stages: int = 2) -> AttentionTiling:
    return replace(_xmx_prefill(dims, keys, teams, stages), ahead=False)


def _xe2_decode(size: int) -> DecodeTiling:
    # With large registers, a core holds 32 sub-groups.
    subgroups = -(-size // 64)
    return DecodeTiling(subgroups, 64, 16, resident=32 // subgroups, large_registers=True)


def _xehpg_decode(size: int, threads: int = 64) -> DecodeTiling:
    # EU fusion needs an even number of sub-groups. With large registers, a core holds 64.
    subgroups = 2 * -(-size // 64)
    return DecodeTiling(subgroups, 32, 16, resident=threads // subgroups, large_registers=True)


def _decode_alternatives(
    label: str, op: str, threads: int, tiles: int = 1, large_registers: bool = True
) -> Iterator[Alternative]:
    """Yields slices of 32 for heads of 128 and 256, with `threads` sub-groups on a core."""
    for size in (128, 256):
        shape = {"subgroups": size // 32, "slice": 32, "resident": threads * 32 // size}
        yield Alternative(label, rf"{op}_\w+_{size}", {**shape, "tiles": tiles}, large_registers)


_XMX_DENSE_GEMV = (GemvTiling(1, 4, 16), GemvTiling(4, 4, 16))


def _xmx_quantized_gemv(tiles: int, per_core: int, max_rows: int = 32) -> tuple[GemvTiling, ...]:
    # With more splits, SLM would limit the work-groups of a core.
    tall = GemvTiling(8, tiles, 8, large_registers=True, per_core=per_core, prefetch=True)
    return (
        GemvTiling(1, tiles, 32, prefetch=True),
        tall,
        replace(tall, rows=16),
        *(replace(tall, rows=rows, width=1) for rows in range(24, max_rows + 1, 8)),
    )


def _xmx_tiled(subgroups: int, depth: int, ahead: int, rows: int = 64) -> GemmTiling:
    # Two tiles a sub-group halve the reads of SLM. Their accumulators take half the registers.
    # Four work-groups' 32 KiB are all the SLM of a core.
    return GemmTiling(
        *(rows, 8, subgroups, 2, depth),
        groups_per_core=4,
        large_registers=True,
        teams=4,
        slm_rows=(32 << 10) // (2 * depth * 2),
        ahead=ahead,
    )


# This is an estimate. Dequantizing for oneDNN moves nine times the bytes of an int4 weight, which
# takes about as long as four passes of the 32-row kernel.
_XMX_SKINNY_ROWS = 128

# A narrower work-group spreads a small weight more evenly over the cores, but reads x more often.
NARROW_GEMV = Alternative("narrow", r"gemv_int4_\w+_g128_1", {"tiles": 1})
# A driver's compiler may treat the loops of more heights better than ours does.
FINE_TILED = Alternative("fine", r"tiled_int4_\w+_g128_64", {"row_step": 8})

XE2 = Target(
    name="xe2",
    header="xe/targets/xe2.hpp",
    subgroup_size=16,
    tile_columns=16,
    xmx=True,
    prefill={
        64: _xmx_prefill(64, 64, 16),
        96: _xmx_prefill(96, 32, 16),
        128: _xmx_prefill(128, 32, 16),
        192: _xmx_prefill(96, 32, 16),
        256: _xmx_prefill(128, 32, 16),
        512: _xmx_prefill(128, 16, 8),
        MLA_HEAD_SIZE: _xmx_prefill(96, 16, 5),
    },
    decode={size: _xe2_decode(size) for size in (*HEAD_SIZES, MLA_HEAD_SIZE)},
    packed_prefill={
        64: _xmx_packed_prefill(64, 64, 16),
        128: _xmx_packed_prefill(128, 16, 8),  # with 32 keys, dequantizing spills
        256: _xmx_packed_prefill(128, 16, 16),
        512: _xmx_packed_prefill(128, 16, 8),
    },
    packed_decode={size: _xe2_decode(size) for size in PACKED_HEAD_SIZES},
    dense_gemv=_XMX_DENSE_GEMV,
    quantized_gemv={4: _xmx_quantized_gemv(2, 32), 8: _xmx_quantized_gemv(1, 32)},
    experts=(GemvTiling(1, 1, 32),),
    tiled_gemm={
        # The narrower work-groups spread a small weight over all the cores.
        4: (_xmx_tiled(4, 64, ahead=2, rows=48), _xmx_tiled(8, 64, ahead=2)),
        8: (_xmx_tiled(8, 32, ahead=2),),
        # Memory binds 16-bit weights, so a tall block that reads them once is worth more.
        16: (GemmTiling(128, 32, 16, 1, 32, groups_per_core=2, large_registers=True),),
    },
    tiled_rows=range(17, 513),
    scan=ScanTiling(64, teams=4),
    mamba_scan=ScanTiling(64, teams=4, stages=2),
    skinny_rows=_XMX_SKINNY_ROWS,
    alternatives=(
        NARROW_GEMV,
        # Work-groups of half the queries are faster for a short prompt, and slower for a long one.
        Alternative("small", r"prefill_\w+_256", {"keys": 16, "teams": 8}),
        # The estimates are the same with twice the threads and half the registers.
        *_decode_alternatives("small", "decode", 64, large_registers=False),
        # With drafts, a second tile of queries halves the dequantizing.
        *_decode_alternatives("wide", "packed_decode", 32, tiles=2),
    ),
)

XEHPG = Target(
    name="xehpg",
    header="xe/targets/xehpg.hpp",
    subgroup_size=8,
    tile_columns=8,
    xmx=True,
    prefill={
        64: _xmx_prefill(64, 64, 32),
        96: _xmx_prefill(96, 32, 32),
        128: _xmx_prefill(128, 32, 32),
        192: _xmx_prefill(96, 16, 16),
        256: _xmx_prefill(128, 16, 16),
        512: _xmx_prefill(128, 16, 8, stages=1),
        MLA_HEAD_SIZE: _xmx_prefill(96, 16, 8, stages=1),
    },
    # Half the threads keep the memory busy, with half the splits to merge.
    decode={
        size: _xehpg_decode(size, 32 if size <= 256 else 64)
        for size in (*HEAD_SIZES, MLA_HEAD_SIZE)
    },
    packed_prefill={
        # Dequantizing leaves registers only for slices of 64.
        64: _xmx_packed_prefill(64, 64, 32),
        128: _xmx_packed_prefill(64, 32, 16, stages=1),
        256: _xmx_packed_prefill(64, 16, 8),
        512: _xmx_packed_prefill(64, 16, 4, stages=1),
    },
    packed_decode={size: _xehpg_decode(size) for size in PACKED_HEAD_SIZES},
    dense_gemv=_XMX_DENSE_GEMV,
    quantized_gemv={
        4: _xmx_quantized_gemv(2, 64, max_rows=24),
        8: _xmx_quantized_gemv(1, 64, max_rows=24),
    },
    experts=(GemvTiling(1, 1, 32),),
    tiled_gemm={
        # At 48 rows the compiler reuses its temporary registers at once, which costs a third. With
        # more heights in the tall tiling, ocloc 26.27 makes their loops wait for the loads of x.
        4: (
            _xmx_tiled(8, 64, ahead=1, rows=40),
            replace(_xmx_tiled(16, 64, ahead=1), row_step=32),
        ),
        8: (_xmx_tiled(16, 32, ahead=2),),
        16: (GemmTiling(64, 16, 16, 2, 32, groups_per_core=4, large_registers=True),),
    },
    tiled_rows=range(17, 513),
    scan=ScanTiling(32, teams=4),
    mamba_scan=ScanTiling(64, teams=8, stages=2),
    skinny_rows=_XMX_SKINNY_ROWS,
    alternatives=(
        FINE_TILED,
        NARROW_GEMV,
        # One work-group on a core reads half as much from L2 as two, but idles at its barriers.
        Alternative("large", r"prefill_\w+_256", {"teams": 32}),
        *_decode_alternatives("wide", "packed_decode", 64, tiles=2),
    ),
)


# Meteor Lake needs two registers for one value of a 16-wide sub-group; a second team spills.
_GENERIC_ATTENTION = dict.fromkeys(
    (*HEAD_SIZES, MLA_HEAD_SIZE),
    AttentionTiling(slice=32, keys=16, large_registers=True),
)
_GENERIC_PACKED = {
    size: replace(_GENERIC_ATTENTION[size], slice=16 if size < 512 else 32)
    for size in PACKED_HEAD_SIZES
}


def _generic_decode(size: int, dims: int) -> DecodeTiling:
    return DecodeTiling(size // dims, dims, keys=16, resident=4, large_registers=True)


GENERIC = Target(
    name="generic",
    header="xe/targets/generic.hpp",
    subgroup_size=16,
    tile_columns=16,
    xmx=False,
    prefill=_GENERIC_ATTENTION,
    decode={
        size: _generic_decode(size, 16 if size == 192 else 32)  # at 192, slices of 32 spill
        for size in (*HEAD_SIZES, MLA_HEAD_SIZE)
    },
    packed_prefill=_GENERIC_PACKED,
    packed_decode={
        size: _generic_decode(size, 16 if size < 512 else 32) for size in PACKED_HEAD_SIZES
    },
    narrow_prefill=replace(_GENERIC_ATTENTION[192], slice=48),
    dense_gemv=(GemvTiling(1, 4, 16), GemvTiling(4, 4, 16, large_registers=True)),
    quantized_gemv={
        4: (GemvTiling(1, 2, 16), GemvTiling(4, 1, 16, large_registers=True)),
        8: (GemvTiling(1, 1, 16, large_registers=True), GemvTiling(4, 1, 16, large_registers=True)),
    },
    experts=(GemvTiling(1, 1, 16, large_registers=True),),
    scan=ScanTiling(32, teams=2),
    tiled_gemm=dict.fromkeys((4, 8, 16), (GemmTiling(8, 8, 2, 1, 32, large_registers=True),)),
    skinny_rows=24,
    crowded_formats=("mxfp4", "nvfp4", "q4_k", "iq4_xs"),
    alternatives=(NARROW_GEMV,),
)

TARGETS = {target.name: target for target in (XE2, XEHPG, GENERIC)}
