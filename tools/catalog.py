"""The one list of kernel instances and weight formats.

The build compiles each instance and writes the list out as its target's manifest. The package, the
self-test and the machine-code check learn from there which kernels exist and what they are called.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace

from tools.targets import MLA_HEAD_SIZE, NARROW_SIZES, Alternative, GemmTiling, GemvTiling, Target

DTYPES = ("f16", "bf16")
_LOGITS_DTYPES = (*DTYPES, "f32")

# A top-k router is built for each of these numbers of experts, and serves any number up to it.
ROUTER_SIZES = (128, 512)
# The most tokens of one sequence that each instance of the gated delta step takes. Its SLM grows
# with them. More go through the chunked form.
GDN_STEP_TOKENS = (1, 16)
# The same for the Mamba-2 step, each with the largest state size that it takes.
MAMBA_STEPS = ((1, 128), (8, 128), (16, 128), (8, 256))
# Quantized GEMVs of up to this many rows can defer an RMSNorm and compute a side projection. Every
# work-group adds up each row's squares, so with more rows a launch of the norm is cheaper.
_FUSED_GEMV_ROWS = 16


@dataclass(frozen=True)
class FormatRow:
    """One weight format. The build asserts that `bits` and `integer` agree with the loader."""

    loader: str  # the struct in csrc/gemm/formats.hpp or block_formats.hpp that decodes it
    bits: int  # per weight
    group_sizes: tuple[int, ...]  # weights per scale, ascending; kernels are built for each
    scale: str | None = None  # the C++ type of the scales; None for the activations' type
    integer: bool = False  # whether a code stands for (code - zero point) * scale
    coding: str | None = None  # a block format's `ScaleCoding`, in csrc/gemm/block_scales.hpp


# Formats that have the same loader and group sizes as an earlier one share its kernels.
WEIGHT_FORMATS = {
    "int4": FormatRow("Int4", bits=4, group_sizes=(32, 64, 128), integer=True),
    "int8": FormatRow("Int8", bits=8, group_sizes=(32, 64, 128), integer=True),
    "fp8": FormatRow("Fp8", bits=8, group_sizes=(128,), scale="f32"),
    "mxfp4": FormatRow("Mxfp4", bits=4, group_sizes=(32,), scale="u8"),
    "nvfp4": FormatRow("Nvfp4", 4, (16,), "u8", coding="kFloatBytes"),
    "q3_k": FormatRow("Q3K", 3, (16,), "i8", integer=True, coding="kSignedSixBits"),
    "q4_k": FormatRow("Q4K", 4, (32,), "i8", coding="kBytesAndMins"),
    "q4_0": FormatRow("Q4K", 4, (32,), "f16", integer=True, coding="kHalves"),
    "q4_1": FormatRow("Q4K", 4, (32,), "f16", coding="kHalvesAndMins"),
    "q5_k": FormatRow("Q5K", 5, (32,), "i8", coding="kBytesAndMins"),
    "q5_0": FormatRow("Q5K", 5, (32,), "f16", integer=True, coding="kHalves"),
    "q5_1": FormatRow("Q5K", 5, (32,), "f16", coding="kHalvesAndMins"),
    "q6_k": FormatRow("Q6K", 6, (16,), "i8", integer=True, coding="kSignedBytes"),
    "q8_0": FormatRow("Int8", 8, (32,), "f16", integer=True),
    "iq4_xs": FormatRow("Iq4", 4, (32,), "i8", coding="kOffsetBytes"),
    "iq4_nl": FormatRow("Iq4", 4, (32,), "f16", coding="kHalves"),
}


def kernel_format(name: str) -> str:
    """Returns the format that a format's kernels are named after."""
    own = WEIGHT_FORMATS[name]
    return next(
        other
        for other, row in WEIGHT_FORMATS.items()
        if (row.loader, row.group_sizes) == (own.loader, own.group_sizes)
    )


_KERNEL_FORMATS = {name: row for name, row in WEIGHT_FORMATS.items() if kernel_format(name) == name}
_BLOCK_LOADERS = {row.loader for row in WEIGHT_FORMATS.values() if row.coding}
# The expert GEMM also reads 16-bit weights, as a format without scales.
_UNQUANTIZED = FormatRow("Plain", bits=16, group_sizes=(128,))

# For each `Coding` of csrc/attention/packed_block.hpp: the bits of a value, and the bytes of a
# vector's scale. The build asserts that the header agrees.
KV_CODING_SIZES = {
    "kE4m3": (8, 0),
    "kE5m2": (8, 0),
    "kSigned8": (8, 4),
    "kLevels4": (4, 4),
    "kLevels3": (3, 4),
    "kCentroids4": (4, 2),
    "kCentroids3": (3, 2),
}

# The runner's kernels that have a single instance, by their header in csrc/runner/.
_RUNNER = {
    "block_tables": ("ApplyWrites", "GatherBlockTables", "SlotMappings", "AdvanceDecode"),
    "batch": (
        "PrefillInputs",
        "Positions",
        "AxisPositions",
        "DecodeInputs",
        "CountSampled",
        "PostUpdate",
    ),
    "speculation": (
        "ExpandRows",
        "GatherDrafts",
        "AcceptDrafts",
        "LookUpNgrams",
        "ShiftInputs",
        "FeedDraft",
        "LocateStates",
    ),
    "drafters": ("ExtendInputs", "BlockInputs", "WalkCandidates"),
    "sampling": ("DrawToken",),
    "penalties": ("CountTokens",),
    "constraints": ("BadWords", "ThinkingBudget"),
}

Variant = Mapping[str, str | int]


def snake_case(name: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z])", "_", name).lower()


def _name(op: str, variant: Variant) -> str:
    parts = (f"g{value}" if key == "group" else str(value) for key, value in variant.items())
    return "_".join([op, *parts])


@dataclass(frozen=True)
class Instance:
    """One kernel in a module of its own: `struct` of `header`, specialised by a `Config` that has
    the `types` and `constants`. Python finds it by its `op` and `variant`."""

    op: str
    header: str
    struct: str
    types: Mapping[str, str] = field(default_factory=dict)
    constants: Mapping[str, int] = field(default_factory=dict)
    large_registers: bool = False  # 256 registers a thread instead of 128, and half the threads
    uses_tile: bool = False  # whether it multiplies matrix tiles, on XMX where there is one
    variant: Variant = field(default_factory=dict)  # what tells the op's instances apart
    assertions: tuple[str, ...] = ()  # C++ conditions that hold the catalog to the header
    label: str = ""  # of its `Alternative`, if it is one

    @property
    def name(self) -> str:
        """The op and then the variant's values, as in `gemv_int4_f16_g128_8`, and any label."""
        return _name(self.op, self.variant) + (self.label and f"_{self.label}")

    @property
    def alternative_to(self) -> str | None:
        """The name of the default instance that this one may replace."""
        return _name(self.op, self.variant) if self.label else None

    @property
    def row_family(self) -> str | None:
        """The name shared by the instances of a GEMM that differ only in their number of rows."""
        if "rows" not in self.variant or self.label:
            return None
        return _name(self.op, {key: value for key, value in self.variant.items() if key != "rows"})

    @property
    def headers(self) -> tuple[str, ...]:
        """The headers that its translation unit includes."""
        in_blocks = self.types.get("Format") in _BLOCK_LOADERS
        return (self.header, "gemm/block_matrix.hpp") if in_blocks else (self.header,)

    @property
    def family(self) -> str:
        """The header's directory in csrc/."""
        return self.header.split("/")[0]


def _typed(
    op: str,
    header: str,
    struct: str,
    dtype: str,
    constants: Mapping[str, int] | None = None,
    *,
    large_registers: bool = False,
    uses_tile: bool = False,
    assertions: tuple[str, ...] = (),
    **variant: int,
) -> Instance:
    """Returns an instance whose only type is `T`. The dtype is its first variant key."""
    return Instance(
        op,
        header,
        struct,
        {"T": dtype},
        constants or {},
        large_registers,
        uses_tile,
        {"dtype": dtype, **variant},
        assertions,
    )


def _decode(target: Target, dtype: str) -> Iterator[Instance]:
    for packed, op in enumerate(("decode", "packed_decode")):
        for head, tiling in getattr(target, op).items():
            constants = {name: int(value) for name, value in asdict(tiling).items()}
            large_registers = bool(constants.pop("large_registers"))
            yield _typed(
                op,
                "attention/decode.hpp",
                "Decode",
                dtype,
                {**constants, "packed": packed, "mla": int(head == MLA_HEAD_SIZE), "head": head},
                large_registers=large_registers,
                uses_tile=True,
                head=head,
            )


def _attention(target: Target, dtype: str) -> Iterator[Instance]:
    coding_sizes = tuple(
        f"bits_of({coding}) == {bits} && scale_bytes({coding}) == {scale_bytes}"
        for coding, (bits, scale_bytes) in KV_CODING_SIZES.items()
    )
    yield from _decode(target, dtype)
    ops = {op: getattr(target, op) for op in ("prefill", "packed_prefill")}
    ops["narrow_prefill"] = {
        NARROW_SIZES[0]: target.narrow_prefill or target.prefill[NARROW_SIZES[0]]
    }
    for op, tilings in ops.items():
        packed = op.startswith("packed")  # over a quantized KV cache
        for head, tiling in tilings.items():
            constants = {
                "packed": int(packed),
                "ahead": int(tiling.ahead),
                "mla": int(head == MLA_HEAD_SIZE),
                "head": head,
                "value_head": NARROW_SIZES[1] if op == "narrow_prefill" else head,
                "slice": tiling.slice,
                "keys": tiling.keys,
                "teams": tiling.teams,
                "tiles": tiling.tiles,
                "stages": tiling.stages,
            }
            yield _typed(
                op,
                "attention/prefill.hpp",
                "PrefillAttention",
                dtype,
                constants,
                large_registers=tiling.large_registers,
                uses_tile=True,
                assertions=coding_sizes if packed else (),
                head=head,
            )
    merge = {"subgroups": 16, "batch": 4}
    yield _typed("merge_splits", "attention/merge_splits.hpp", "MergeSplits", dtype, merge)
    yield _typed("write_cache", "attention/write_cache.hpp", "WriteCache", dtype)


def _fused(target: Target, dtype: str) -> Iterator[Instance]:
    yield _typed("rotary", "fused/rotary.hpp", "Rotary", dtype)
    yield _typed("short_conv", "fused/short_conv.hpp", "ShortConv", dtype)
    yield _typed("relu_squared", "fused/relu_squared.hpp", "ReluSquared", dtype)
    for struct in ("BlockConvolution", "ScoreEdges"):
        yield _typed(snake_case(struct), "fused/dflash.hpp", struct, dtype)
    for packed, op in enumerate(("qk_norm_rope_kv_write", "packed_qk_norm_rope_kv_write")):
        constants = {"packed": packed, "batch": min(64 // target.subgroup_size, 4)}
        constants["subgroups"] = 1 if packed else 4
        yield _typed(op, "fused/qk_norm_rope.hpp", "QkNormRopeKvWrite", dtype, constants)
    norm, activation = "fused/rms_norm.hpp", "fused/gated_activation.hpp"
    yield _typed("rms_norm_int8", norm, "RmsNorm", dtype, {"run": 8, "quantize": 1})
    for run in (1, 8):  # values per memory access; 8 needs rows that are aligned to 16 bytes
        yield _typed("rms_norm", norm, "RmsNorm", dtype, {"run": run, "quantize": 0}, run=run)
        yield _typed(
            "gated_activation", activation, "GatedActivation", dtype, {"run": run}, run=run
        )


def _row_variants(
    op: str,
    header: str,
    struct: str,
    types: Mapping[str, str],
    variant: Variant,
    tilings: tuple[GemvTiling, ...],
    **constants: int,
) -> Iterator[Instance]:
    """Yields an instance of a GEMM on packed weights for each tiling."""
    for tiling in tilings:
        shape = {"rows": tiling.rows, "tiles": tiling.width, "max_splits": tiling.max_splits}
        shape |= {"ahead": int(tiling.ahead), "per_core": tiling.per_core}
        shape["prefetch"] = int(tiling.prefetch)
        if struct == "QuantizedGemv":
            shape["fused"] = int(tiling.rows <= _FUSED_GEMV_ROWS)
            shape["side_rows"], shape["side_outputs"] = (1, 2) if tiling.rows < 8 else (2, 4)
        yield Instance(
            op,
            header,
            struct,
            types,
            {**shape, **constants},
            tiling.large_registers,
            uses_tile=True,
            variant={**variant, "rows": tiling.rows},
        )


def _format_types(row: FormatRow, dtype: str) -> dict[str, str]:
    return {"T": dtype, "Format": row.loader, "Scale": "u32" if row.coding else row.scale or dtype}


def _tiling_bits(target: Target, name: str, row: FormatRow) -> int:
    """Returns the bits per weight whose tilings a format gets."""
    return 8 if name in target.crowded_formats or row.bits in (3, 5, 6) else row.bits


def _format_gemms(
    op: str,
    header: str,
    struct: str,
    name: str,
    row: FormatRow,
    dtype: str,
    tilings: tuple[GemvTiling, ...],
) -> Iterator[Instance]:
    """Yields the row variants of a GEMM for each group size of one weight format."""
    types = _format_types(row, dtype)
    for group in row.group_sizes:
        variant: Variant = {"format": name, "dtype": dtype, "group": group}
        yield from _row_variants(
            op, header, struct, types, variant, tilings, bits=row.bits, group=group
        )


def tiled_gemm(name: str, dtype: str, group: int, tiling: GemmTiling) -> Instance:
    """Returns the tiled GEMM's instance for a weight format, which may be "plain"."""
    row, constants = WEIGHT_FORMATS.get(name, _UNQUANTIZED), asdict(tiling)
    large_registers = constants.pop("large_registers")
    constants["slm_rows"] = max(tiling.slm_rows, tiling.rows)
    return Instance(
        "tiled",
        "gemm/tiled_gemm.hpp",
        "TiledGemm",
        _format_types(row, dtype),
        {**constants, "bits": row.bits, "group": group},
        large_registers,
        uses_tile=True,
        variant={"format": name, "dtype": dtype, "group": group, "rows": tiling.rows},
    )


def _tiled_gemms(target: Target, dtype: str) -> Iterator[Instance]:
    if target.tiled_rows:
        yield _typed("sum_splits", "gemm/epilogue.hpp", "SumSplits", dtype)
    for name, row in {**_KERNEL_FORMATS, "plain": _UNQUANTIZED}.items():
        # A block format has one instance. Long stages spread the cost of its scales, but IQ4's
        # entries would spill in them.
        bits = row.bits if not row.coding else 8 if name == "iq4_xs" else 4
        tilings = target.tiled_gemm[bits][-1 if row.coding else 0 :]
        for group in row.group_sizes:
            yield from (tiled_gemm(name, dtype, group, one) for one in tilings)


def _gemm(target: Target, dtype: str) -> Iterator[Instance]:
    for tiling in target.dense_gemv:
        yield _typed(
            "dense_gemv",
            "gemm/dense_gemv.hpp",
            "DenseGemv",
            dtype,
            {"rows": tiling.rows, "outputs": tiling.width, "max_splits": tiling.max_splits}
            | ({"groups_per_core": tiling.groups_per_core} if tiling.groups_per_core else {}),
            large_registers=tiling.large_registers,
            rows=tiling.rows,
        )
    quantize, int8 = "gemm/quantize.hpp", "gemm/int8_gemv.hpp"
    yield _typed("search_int4", quantize, "SearchInt4", dtype, {"candidates": 16})
    yield _typed("lora", "gemm/lora.hpp", "Lora", dtype, {"rank": 512, "outputs": 1024})
    yield _typed("gather_columns", "gemm/gather_columns.hpp", "GatherColumns", dtype)
    yield _typed("quantize_rows", quantize, "QuantizeRows", dtype)
    yield _typed("rescale_int32", int8, "RescaleInt32", dtype)
    tilings = target.quantized_gemv[8]
    constants = {"bits": 8, "paired": int(target.name == "xehpg")}
    yield from _row_variants(
        "gemv_w8a8", int8, "Int8Gemv", {"T": dtype}, {"dtype": dtype}, tilings, **constants
    )
    for name, row in _KERNEL_FORMATS.items():
        loader = f"{row.loader}<{dtype}>"
        yield Instance(
            "dequantize",
            "gemm/repack.hpp",
            "Dequantize",
            _format_types(row, dtype),
            large_registers=row.bits == 8 and not target.xmx,  # Meteor Lake would spill
            variant={"format": name, "dtype": dtype},
            assertions=(
                f"{loader}::kBits == {row.bits}",
                *[f"{loader}::kOffset {'!=' if row.integer else '=='} 0"] * (not row.coding),
            ),
        )
        tilings = target.quantized_gemv[_tiling_bits(target, name, row)]
        tilings = target.format_gemv.get(name, tilings)
        tilings = tuple(tiling for tiling in tilings if tiling.rows not in target.tiled_rows)
        yield from _format_gemms(
            "gemv", "gemm/quantized_gemv.hpp", "QuantizedGemv", name, row, dtype, tilings
        )


def _repacking() -> Iterator[Instance]:
    # The packed layout depends only on the bits, so formats of one width share a kernel.
    loaders: dict[int, str] = {}
    for row in WEIGHT_FORMATS.values():
        if not row.coding:
            loaders.setdefault(row.bits, row.loader)
    header = "gemm/repack.hpp"
    for bits, loader in loaders.items():
        yield Instance("pack", header, "PackWeights", {"Format": loader}, variant={"bits": bits})
    yield Instance("pack", header, "PackPlain", variant={"bits": _UNQUANTIZED.bits})
    yield Instance("pack_blocks", "gemm/block_codes.hpp", "PackBlockCodes")
    yield Instance("repack_int8", "gemm/int8_gemv.hpp", "RepackInt8")


def _moe(target: Target, dtype: str) -> Iterator[Instance]:
    yield _typed("combine_experts", "moe/dispatch.hpp", "CombineExperts", dtype)
    # Meteor Lake would spill with four rows.
    lora, block = "moe/expert_lora.hpp", {"rows": 4 if target.xmx else 2, "ranks": 4}
    yield _typed("expert_lora_shrink", lora, "ExpertLoraShrink", dtype, block | {"max_splits": 16})
    yield _typed("expert_lora_expand", lora, "ExpertLoraExpand", dtype, block)
    for name, row in {**_KERNEL_FORMATS, "plain": _UNQUANTIZED}.items():
        tilings = (row is _UNQUANTIZED and target.plain_experts) or target.experts
        yield from _format_gemms(
            "experts", "moe/expert_gemv.hpp", "ExpertGemv", name, row, dtype, tilings
        )


def _moe_dispatch() -> Iterator[Instance]:
    for dtype in _LOGITS_DTYPES:
        for experts in ROUTER_SIZES:
            yield _typed(
                "route",
                "moe/route.hpp",
                "Route",
                dtype,
                {"experts": experts},
                experts=experts,
            )
    yield Instance("sort_by_expert", "moe/dispatch.hpp", "SortByExpert", constants={"threads": 512})
    yield Instance("admit_experts", "moe/offload.hpp", "AdmitExperts")
    yield Instance("fetch_experts", "moe/offload.hpp", "FetchExperts")


def _gated_delta(target: Target, dtype: str) -> Iterator[Instance]:
    for tokens in GDN_STEP_TOKENS:
        yield _typed(
            "delta_step",
            "gdn/step.hpp",
            "DeltaStep",
            dtype,
            {
                "tokens": tokens,
                "key_dims": 128,
                "team_lanes": 8,
                "passes": 2,
                "sharing_threads": target.delta_step_threads,
            },
            large_registers=not target.xmx,
            tokens=tokens,
        )
    for op, struct, constants in (
        ("prepare_chunks", "PrepareChunks", {}),
        ("scan_chunks", "ScanChunks", asdict(target.scan)),
    ):
        header = f"gdn/{op}.hpp"
        yield _typed(op, header, struct, dtype, constants, large_registers=True, uses_tile=True)
    yield _typed("gate_chunks", "gdn/gate_chunks.hpp", "GateChunks", dtype)


def _mamba(target: Target, dtype: str) -> Iterator[Instance]:
    ahead = int(target.name != "generic")  # Meteor Lake has no registers to load anything early
    for tokens, size in MAMBA_STEPS:
        constants = {"tokens": tokens, "key_dims": size, "team_lanes": 8, "passes": 256 // size}
        constants |= {"threads": 512, "ahead": 0, "heads": 1, "value_dims": 128}
        if tokens == 1:  # It waits for memory, so a core must hold two work-groups.
            constants |= {"groups_per_core": 2, "passes": 1, "ahead": ahead}
            constants |= {"heads": 8, "value_dims": 512}
        yield _typed(
            "mamba_step",
            "mamba/step.hpp",
            "MambaStep",
            dtype,
            constants,
            large_registers=size > 128 or not target.xmx,
            tokens=tokens,
            state=size,
        )
    for struct, header, constants, large in (
        ("MambaPrepare", "prepare", {"threads": 256, "groups_per_core": 3}, not target.xmx),
        ("MambaScan", "scan", {**asdict(target.mamba_scan), "ahead": ahead}, True),
    ):
        op, header = snake_case(struct), f"mamba/{header}_chunks.hpp"
        yield _typed(op, header, struct, dtype, constants, large_registers=large, uses_tile=True)
    yield _typed("gated_norm", "mamba/gated_norm.hpp", "GatedNorm", dtype)


def _runner() -> Iterator[Instance]:
    for header, structs in _RUNNER.items():
        for struct in structs:
            yield Instance(snake_case(struct), f"runner/{header}.hpp", struct)
    constraints = "runner/constraints.hpp"
    yield Instance("token_lists", constraints, "TokenLists", constants={"longest_list": 1024})
    copies = "runner/copy_ranges.hpp"
    yield Instance("copy_ranges", copies, "CopyRanges", constants={"part_bytes": 1 << 16})
    histograms = {"passes": 3, "bins": 2048}
    yield Instance("weigh_tokens", "runner/truncation.hpp", "WeighTokens", constants=histograms)
    tiles, listed = {"tile_tokens": 256, "summary_words": 5}, {"most_tokens": 1024}
    for dtype in _LOGITS_DTYPES:
        yield _typed("scan_logits", "runner/sampling.hpp", "ScanLogits", dtype, tiles)
        yield _typed("top_logprobs", "runner/logprobs.hpp", "TopLogprobs", dtype, listed)
        yield _typed("count_nans", "runner/sampling.hpp", "CountNans", dtype)
        yield _typed("grammar_mask", constraints, "GrammarMask", dtype)


def _alternatives(defaults: list[Instance], change: Alternative) -> Iterator[Instance]:
    matching = [one for one in defaults if re.fullmatch(change.kernels, one.name)]
    if not matching:
        raise ValueError(f"No kernel matches {change}.")
    for one in matching:
        large = one.large_registers if change.large_registers is None else change.large_registers
        other = replace(one, constants={**one.constants, **change.constants}, large_registers=large)
        if other == one or other.constants.keys() != one.constants.keys():
            raise ValueError(f"{change} must change some of {one.name}'s {one.constants}.")
        yield replace(other, label=change.label)


def _probes() -> Iterator[Instance]:
    header, unrolled = "probes/probes.hpp", {"chains": 8, "repeats": 8}
    for memory, words in (("global", 0), ("local", 1024)):
        constants = {"local_words": words}
        yield Instance("chase", header, "ChaseLoads", {}, constants, variant={"memory": memory})
    yield Instance("stream_loads", header, "StreamLoads", constants={"blocks": 4})
    yield Instance("vector_multiply_adds", header, "VectorMultiplyAdds", constants=unrolled)
    for rows in (1, 8):
        yield Instance(
            "tile_multiply_adds",
            header,
            "TileMultiplyAdds",
            constants={"chains": 4, "repeats": 8, "rows": rows},
            uses_tile=True,
            variant={"tile_rows": rows},
        )


def _staging() -> Iterator[Instance]:
    header = "staging/slots.hpp"
    yield Instance("publish_slot", header, "PublishSlot")
    yield Instance("gather_slots", header, "GatherSlots")
    for dtype in (*DTYPES, "f32"):
        yield _typed("sum_slots", header, "SumSlots", dtype)


def instances(target: Target) -> list[Instance]:
    """Returns every kernel instance that is built for `target`."""
    found = list(_repacking())
    for dtype in DTYPES:
        found += [*_attention(target, dtype), *_gemm(target, dtype), *_fused(target, dtype)]
        found += [*_tiled_gemms(target, dtype), *_moe(target, dtype), *_gated_delta(target, dtype)]
        found += _mamba(target, dtype)
    found += [*_moe_dispatch(), *_runner(), *_staging(), *_probes()]
    return found + [one for change in target.alternatives for one in _alternatives(found, change)]
