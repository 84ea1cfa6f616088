"""The one list of kernel instances. The build compiles it and writes it out as each target's
manifest, which the loader and the machine-code check read."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field

from tools.targets import MLA_HEAD_SIZE, GemvTiling, Target

DTYPES = ("f16", "bf16")

# Weight formats: the struct in formats.hpp, the type of the scales (None for the activations'),
# the group sizes, and the bits of a code.
_FORMATS = {
    "int4": ("Int4", None, (32, 64, 128), 4),
    "int8": ("Int8", None, (32, 64, 128), 8),
    "fp8": ("Fp8", "f32", (128,), 8),
    "mxfp4": ("Mxfp4", "u8", (32,), 4),
}

# Kernels without a 16-bit variant, by header.
_RUNNER = {
    "block_tables": ("ApplyWrites", "GatherBlockTables", "SlotMappings"),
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
    "sampling": ("PickCandidate",),
    "truncation": ("Temperature", "MinP", "TopKTopP"),
    "penalties": ("CountTokens", "Penalties"),
    "constraints": ("BadWords", "ThinkingBudget"),
}


@dataclass(frozen=True)
class Instance:
    """One kernel in one module: `struct` of `header`, specialised by `types` and `constants`."""

    name: str
    header: str
    struct: str
    types: Mapping[str, str] = field(default_factory=dict)
    constants: Mapping[str, int] = field(default_factory=dict)
    large_registers: bool = False
    uses_tile: bool = False

    @property
    def family(self) -> str:
        return self.header.split("/")[0]


def _attention(target: Target, dtype: str) -> Iterator[Instance]:
    types = {"T": dtype}
    for phase in ("prefill", "decode", "packed_prefill", "packed_decode"):
        for head, tiling in getattr(target, phase).items():
            constants = {
                "decode": int(phase.endswith("decode")),
                "packed": int(phase.startswith("packed")),
                "ahead": int(tiling.ahead),
                "mla": int(head == MLA_HEAD_SIZE),
                "head": head,
                "slice": tiling.slice,
                "keys": tiling.keys,
                "teams": tiling.teams,
                "tiles": tiling.tiles,
                "stages": tiling.stages,
                "resident": tiling.resident,
            }
            yield Instance(
                f"{phase}_{dtype}_{head}",
                "attention/attention.hpp",
                "Attention",
                types,
                constants,
                tiling.large_registers,
                uses_tile=True,
            )
    yield Instance(
        f"merge_splits_{dtype}",
        "attention/merge_splits.hpp",
        "MergeSplits",
        types,
        {"subgroups": 16, "batch": 8},
    )
    yield Instance(f"write_cache_{dtype}", "attention/write_cache.hpp", "WriteCache", types)


def _fused(dtype: str) -> Iterator[Instance]:
    types = {"T": dtype}
    yield Instance(f"rotary_{dtype}", "fused/rotary.hpp", "Rotary", types)
    for packed, name in enumerate(("qk_norm_rope_kv_write", "packed_qk_norm_rope_kv_write")):
        yield Instance(
            f"{name}_{dtype}",
            "fused/qk_norm_rope.hpp",
            "QkNormRopeKvWrite",
            types,
            {"packed": packed},
        )
    norm, activation = "fused/rms_norm.hpp", "fused/gated_activation.hpp"
    yield Instance(f"rms_norm_int8_{dtype}", norm, "RmsNorm", types, {"run": 8, "quantize": 1})
    for run in (1, 8):  # values per access; 8 needs 16-byte alignment
        shape = {"run": run}
        yield Instance(f"rms_norm_{dtype}_{run}", norm, "RmsNorm", types, {**shape, "quantize": 0})
        yield Instance(
            f"gated_activation_{dtype}_{run}", activation, "GatedActivation", types, shape
        )


def _gemm(target: Target, dtype: str) -> Iterator[Instance]:
    for tiling in target.dense_gemv:
        yield Instance(
            f"dense_gemv_{dtype}_{tiling.rows}",
            "gemm/dense_gemv.hpp",
            "DenseGemv",
            {"T": dtype},
            {"rows": tiling.rows, "outputs": tiling.width, "max_splits": tiling.max_splits},
            tiling.large_registers,
        )
    types = {"T": dtype}
    quantize, int8 = "gemm/quantize.hpp", "gemm/int8_gemv.hpp"
    yield Instance(f"search_int4_{dtype}", quantize, "SearchInt4", types, {"candidates": 16})
    yield Instance(f"lora_{dtype}", "gemm/lora.hpp", "Lora", types, {"rank": 512, "outputs": 1024})
    yield Instance(f"quantize_rows_{dtype}", quantize, "QuantizeRows", types)
    yield Instance(f"rescale_int32_{dtype}", int8, "RescaleInt32", types)
    yield from _tiled(
        f"gemv_w8a8_{dtype}", int8, "Int8Gemv", types, target.quantized_gemv[8], bits=8
    )
    for name, (struct, scale, groups, bits) in _FORMATS.items():
        types = {"T": dtype, "Format": struct, "Scale": scale or dtype}
        yield Instance(f"dequantize_{name}_{dtype}", "gemm/repack.hpp", "Dequantize", types)
        tilings = target.quantized_gemv[8 if name in target.crowded_formats else bits]
        for group in groups:
            family, header = f"gemv_{name}_{dtype}_g{group}", "gemm/quantized_gemv.hpp"
            yield from _tiled(
                family, header, "QuantizedGemv", types, tilings, bits=bits, group=group
            )


def _tiled(
    family: str,
    header: str,
    struct: str,
    types: Mapping[str, str],
    tilings: tuple[GemvTiling, ...],
    **constants: int,
) -> Iterator[Instance]:
    for tiling in tilings:
        shape = {"rows": tiling.rows, "tiles": tiling.width, "max_splits": tiling.max_splits}
        shape |= {"ahead": int(tiling.ahead), "per_core": tiling.per_core}
        yield Instance(
            f"{family}_{tiling.rows}",
            header,
            struct,
            types,
            {**shape, **constants},
            tiling.large_registers,
            uses_tile=True,
        )


def _moe(target: Target, dtype: str) -> Iterator[Instance]:
    yield Instance(f"combine_experts_{dtype}", "moe/dispatch.hpp", "CombineExperts", {"T": dtype})
    for name, (struct, scale, groups, bits) in {
        **_FORMATS,
        "plain": ("Plain", None, (128,), 16),
    }.items():
        types = {"T": dtype, "Format": struct, "Scale": scale or dtype}
        tilings = (bits == 16 and target.plain_experts) or target.experts
        for group in groups:
            family, header = f"experts_{name}_{dtype}_g{group}", "moe/expert_gemm.hpp"
            yield from _tiled(family, header, "ExpertGemm", types, tilings, bits=bits, group=group)


def _moe_without_dtype() -> Iterator[Instance]:
    for dtype in (*DTYPES, "f32"):
        for most in (128, 512):
            yield Instance(
                f"route_{dtype}_{most}",
                "moe/route.hpp",
                "Route",
                {"T": dtype},
                {"experts": most},
                most > 128,
            )
    yield Instance("sort_by_expert", "moe/dispatch.hpp", "SortByExpert", constants={"threads": 512})
    yield Instance("gather_rows", "moe/dispatch.hpp", "GatherRows")
    yield Instance("admit_experts", "moe/offload.hpp", "AdmitExperts")
    yield Instance("fetch_experts", "moe/offload.hpp", "FetchExperts")


def _gated_delta(target: Target, dtype: str) -> Iterator[Instance]:
    types, on_tile = {"T": dtype}, {"large_registers": True, "uses_tile": True}
    yield Instance(
        f"delta_step_{dtype}",
        "gdn/step.hpp",
        "DeltaStep",
        types,
        {"tokens": 8, "team_lanes": 8, "passes": 2, "parts": 2},
        target.subgroup_size == 16,
    )
    yield Instance(
        f"prepare_chunks_{dtype}", "gdn/prepare_chunks.hpp", "PrepareChunks", types, {}, **on_tile
    )
    yield Instance(
        f"scan_chunks_{dtype}",
        "gdn/scan_chunks.hpp",
        "ScanChunks",
        types,
        asdict(target.scan),
        **on_tile,
    )
    yield Instance(f"gate_chunks_{dtype}", "gdn/gate_chunks.hpp", "GateChunks", types)


def _runner() -> Iterator[Instance]:
    for header, structs in _RUNNER.items():
        for struct in structs:
            name = re.sub(r"(?<=.)(?=[A-Z])", "_", struct).lower()
            yield Instance(name, f"runner/{header}.hpp", struct)
    constraints = "runner/constraints.hpp"
    yield Instance("token_lists", constraints, "TokenLists", constants={"longest_list": 1024})
    for dtype in (*DTYPES, "f32"):
        yield Instance(f"sample_{dtype}", "runner/sampling.hpp", "Sample", {"T": dtype})
        yield Instance(f"count_nans_{dtype}", "runner/sampling.hpp", "CountNans", {"T": dtype})
        yield Instance(f"grammar_mask_{dtype}", constraints, "GrammarMask", {"T": dtype})


def instances(target: Target) -> list[Instance]:
    found = [
        Instance("pack_4", "gemm/repack.hpp", "PackWeights", {"Format": "Int4"}),
        Instance("pack_8", "gemm/repack.hpp", "PackWeights", {"Format": "Int8"}),
        Instance("pack_16", "gemm/repack.hpp", "PackPlain"),
        Instance("repack_int8", "gemm/int8_gemv.hpp", "RepackInt8"),
    ]
    for dtype in DTYPES:
        found += [*_attention(target, dtype), *_gemm(target, dtype), *_fused(dtype)]
        found += [*_moe(target, dtype), *_gated_delta(target, dtype)]
    return [*found, *_moe_without_dtype(), *_runner()]
