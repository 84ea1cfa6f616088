"""Lists the self-test's checks, and runs and judges one."""

from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch

from vllm_arc.device import DeviceError, current_device, use_device, watchdog
from vllm_arc.device.graphs import KINDS as GRAPH_KINDS
from vllm_arc.device.manifest import catalog_facts
from vllm_arc.ops import gated_delta, kv_cache_formats
from vllm_arc.ops.attention import KERNEL_HEAD_SIZES, MLA_HEAD_SIZE
from vllm_arc.ops.kernel_lookup import instance_name, instances
from vllm_arc.ops.mamba import STEPS as MAMBA_STEPS
from vllm_arc.ops.mamba import kernel_names as mamba_kernels
from vllm_arc.ops.moe import adapters
from vllm_arc.ops.tensors import suffix
from vllm_arc.ops.weight_formats import INT4, WEIGHT_FORMATS
from vllm_arc.selftest.problems import (
    attention,
    fused,
    gdn,
    gemm,
    library,
    moe,
    probes,
    runner,
    staging,
)
from vllm_arc.selftest.problems.mamba import mamba_layer
from vllm_arc.selftest.problems.operands import Pairs
from vllm_arc.selftest.runner_examples import EXAMPLES

DTYPES = (torch.bfloat16, torch.float16)
# A row's error, relative to its norm, may be this many times the dtype's epsilon. Correct kernels
# stay under 2; a wrong layout or a dropped term is off by tens in bf16 and hundreds in fp16.
_ROUNDINGS = 4
_HEAD_SIZES = (*KERNEL_HEAD_SIZES, MLA_HEAD_SIZE)
_FORMATS = [
    (weight_format, size)
    for weight_format in WEIGHT_FORMATS.values()
    for size in weight_format.group_sizes
]


@dataclass(frozen=True)
class Check:
    """A problem, and the kernels that passing it vouches for."""

    family: str  # the kernels' family, or "torch" or "graphs"
    what: str
    dtype: torch.dtype | None
    problem: Callable[[], Pairs]
    quick: bool = False  # whether it runs before the weights load
    allowance: float = 0.0  # added to the tolerance, for the operation's own quantization error
    kernels: tuple[str, ...] = ()  # a model that launches any of these needs this check
    also_runs: tuple[str, ...] = ()  # other kernels whose alternative tilings it must be run on
    alternative: str = ""  # the alternative tiling that it is run on, if any

    @property
    def name(self) -> str:
        return f"{self.what}, {suffix(self.dtype)}" if self.dtype else self.what


@dataclass(frozen=True)
class Result:
    family: str
    name: str
    error: float | None  # as a share of the tolerance; None if there was no finite one
    problem: str | None  # None if it passed


def _check(
    dtype: torch.dtype | None,
    family: str,
    what: str,
    problem: Callable[..., Pairs],
    kernels: Iterable[str],
    quick: bool = False,
    allowance: float = 0.0,
    also_runs: Iterable[str] = (),
) -> Check:
    problem = partial(problem, dtype) if dtype else problem
    return Check(family, what, dtype, problem, quick, allowance, tuple(kernels), tuple(also_runs))


def _variants(op: str, dtype: torch.dtype, **keys: str | int) -> list[tuple[int, tuple[str, ...]]]:
    """Returns the number of rows and the name of each instance of a GEMM, fewest rows first."""
    return sorted((k.constants["rows"], (k.name,)) for k in instances(op, dtype, **keys))


def _gemms(dtype: torch.dtype) -> Iterator[Check]:
    """Checks each instance of each GEMM, and then enough rows to reach torch's library."""
    device = current_device()
    check, library_rows = partial(_check, dtype, "gemm"), device.manifest.skinny_rows + 1
    for rows, names in (*_variants("dense_gemv", dtype), (device.dense_gemv_rows + 1, ())):
        yield check(f"16-bit, {rows} rows", partial(gemm.dense, rows=rows), names, rows == 1)
    for weight_format, size in _FORMATS:
        variants = _variants("gemv", dtype, format=weight_format.kernels, group=size)
        dequantizing = (
            device.manifest.dequantized_rows,
            (instance_name("dequantize", dtype, format=weight_format.kernels),),
        )
        for variant, (rows, names) in enumerate((*variants, dequantizing)):
            problem = partial(
                gemm.quantized, weight_format=weight_format, group_size=size, rows=rows
            )
            quick = (weight_format, size) == (INT4, 128) and variant < 2
            yield check(
                f"{weight_format.name} in groups of {size}, {rows} rows", problem, names, quick
            )
        tiled = _variants("tiled", dtype, format=weight_format.kernels, group=size)
        for rows, names in tiled if device.manifest.tiled_rows else ():
            yield check(
                f"{weight_format.name} in groups of {size}, tiles of {rows} rows",
                partial(gemm.tiled, weight_format=weight_format, group_size=size, name=names[0]),
                (*names, instance_name("sum_splits", dtype)),
            )
    library_kernels = (
        instance_name("quantize_rows", dtype),
        "repack_int8",
        instance_name("rescale_int32", dtype),
    )
    for rows, names in (*_variants("gemv_w8a8", dtype), (library_rows, library_kernels)):
        yield check(f"W8A8, {rows} rows", partial(gemm.w8a8, rows=rows), names, rows == 1)
    yield check("act-order", gemm.act_order, [instance_name("gather_columns", dtype)])
    yield check("LoRA adapters", gemm.lora, [instance_name("lora", dtype)])
    yield check("int4 scale search", gemm.int4_search, [instance_name("search_int4", dtype)])


def _moe(dtype: torch.dtype, served: bool) -> Iterator[Check]:
    """A problem of several tokens also sorts them by expert, and combines the results."""
    check = partial(_check, dtype, "moe")
    for weight_format, size in ((None, 128), *_FORMATS):
        name, kernels = (
            (weight_format.name, weight_format.kernels) if weight_format else ("plain", "plain")
        )
        gemvs = _variants("experts", dtype, format=kernels, group=size)
        # Linear layers launch the tiled GEMM too, so it is the GEMV that shows a model has experts.
        grouped, names = _variants("tiled", dtype, format=kernels, group=size), gemvs[0][1]
        for variant, (rows, runs) in enumerate((*gemvs, *grouped)):
            problem = partial(
                moe.routed_experts, weight_format=weight_format, group_size=size, tokens=rows
            )
            quick = served and weight_format in (None, INT4) and size == 128 and variant < 2
            what = f"{name} experts in groups of {size}, {rows} tokens"
            yield check(what, problem, names, quick, also_runs=runs)
    problem = partial(moe.routed_experts, weight_format=None, group_size=128, tokens=3, resident=2)
    yield check("LoRA on experts", moe.adapted_experts, adapters.kernel_names(dtype))
    yield check("offloaded experts", problem, ["admit_experts", "fetch_experts"], served)


def _attention(dtype: torch.dtype, served_head: int, cache: str) -> Iterator[Check]:
    """Decode also merges its splits, and a problem with a quantized cache also writes it."""
    check = partial(_check, dtype, "attention")
    for head, phase in product(_HEAD_SIZES, ("prefill", "decode")):
        problem = partial(attention.paged_attention, head_size=head, decode=phase == "decode")
        names = [instance_name(phase, dtype, head=head)]
        yield check(f"{phase}, heads of {head}", problem, names, head == served_head)
    names = [instance_name("narrow_prefill", dtype, head=catalog_facts().narrow_sizes[0])]
    yield check("MLA, absorbed and decompressed", attention.latent_attention, names, False)
    packed_head = next(
        (size for size in kv_cache_formats.KERNEL_HEAD_SIZES if size >= served_head), 0
    )
    for head, name, phase in product(
        kv_cache_formats.KERNEL_HEAD_SIZES, kv_cache_formats.FORMATS, ("prefill", "decode")
    ):
        if name not in (cache, "turboquant_4bit_nc") and head != 128:
            continue
        problem = partial(
            attention.paged_attention, head_size=head, decode=phase == "decode", stored_as=name
        )
        # The format is an argument of the kernel, so only the served one vouches for it.
        op = "packed_decode" if phase == "decode" else "packed_prefill"
        runs = [instance_name(op, dtype, head=head)]
        names = runs if name == cache else []
        quick = (head, name) == (packed_head, cache)
        # A value at the border between two codes may get the other one.
        yield check(f"{phase}, {name} heads of {head}", problem, names, quick, 0.03, runs)


def _mamba(dtype: torch.dtype, served: bool) -> Iterator[Check]:
    check = partial(_check, dtype, "mamba")
    for index, (tokens, size) in enumerate(MAMBA_STEPS):
        step, *chunked = mamba_kernels(dtype, size, tokens)
        problem = partial(mamba_layer, state_size=size, short_tokens=tokens)
        what = f"Mamba-2 step of {tokens} tokens, states of {size}"
        yield check(what, problem, [step], served and index == 0)
    problem = partial(mamba_layer, state_size=256, chunked=True)
    yield check("chunked Mamba-2", problem, chunked, served)


def _of_dtype(
    dtype: torch.dtype, served_head: int, experts: bool, hybrid: bool, cache: str
) -> Iterator[Check]:
    check = partial(_check, dtype)
    yield check("torch", "torch's matrix product", library.library_gemm, [], True)
    yield from _attention(dtype, served_head, cache)
    yield from _gemms(dtype)
    yield from _moe(dtype, experts)
    for tokens in gated_delta.STEP_TOKENS:
        problem = partial(gdn.delta_rule, chunked=False, short_tokens=tokens)
        step, *chunked = gated_delta.kernel_names(dtype, tokens)
        plain = hybrid and tokens == gated_delta.STEP_TOKENS[0]
        yield check(
            "gdn", "gated delta step" + " with drafts" * (tokens > 1), problem, [step], plain
        )
    problem = partial(gdn.delta_rule, chunked=True)
    yield check("gdn", "chunked gated delta rule", problem, chunked, hybrid)
    for width, run in ((1160, 8), (77, 1)):
        problem = partial(fused.norms, width=width)
        names = [instance_name("rms_norm", dtype, run=run)]
        yield check("fused", f"RMSNorm of {width}", problem, names, run == 8)
        problem = partial(fused.activations, width=width)
        names = [instance_name("gated_activation", dtype, run=run)]
        yield check("fused", f"activations of {width}", problem, names)
    yield check("fused", "squared ReLU", fused.relu_squared, [instance_name("relu_squared", dtype)])
    names = [instance_name("short_conv", dtype)]
    yield check("fused", "short convolution", fused.short_convolution, names)
    names = [instance_name("rms_norm_int8", dtype)]
    yield check("fused", "RMSNorm to int8", fused.norm_to_int8, names, allowance=0.015)
    names = [instance_name(op, dtype) for op in ("rotary", "qk_norm_rope_kv_write", "write_cache")]
    yield check("fused", "rotary and cache write", fused.rope, names, True)
    names = [instance_name(op, dtype) for op in ("block_convolution", "score_edges")]
    yield check("fused", "DFlash2's layers", fused.dflash_layers, names)
    names = ["publish_slot", "gather_slots", instance_name("sum_slots", dtype)]
    yield check("staging", "host staging", staging.collectives, names)
    yield check(
        "runner", "greedy sampling", runner.sampler, [instance_name("count_nans", dtype)], True
    )
    yield check("runner", "random sampling", runner.draws, [instance_name("scan_logits", dtype)])
    yield check("runner", "chat sampling", runner.chat, [instance_name("scan_logits", dtype)])
    yield check("runner", "logprobs", runner.logprobs, [instance_name("top_logprobs", dtype)])
    for graphs in current_device().graphs_to_try():
        problem = partial(library.graph_replay, kind=graphs)
        yield check("graphs", f"replay of {GRAPH_KINDS[graphs]}", problem, [])


def _without_dtype(experts: bool) -> Iterator[Check]:
    routers = tuple(kernel.name for kernel in instances("route"))
    yield Check("moe", "grouped routing", None, moe.grouped_routing, experts, 1e-4, routers)
    check = partial(_check, None, "runner")
    yield check("top-k and top-p", runner.truncation, ["draw_token", "weigh_tokens"])
    names = ["positions", "slot_mappings"]
    yield check("positions and cache slots", runner.bookkeeping, names, True)
    yield check("copies to and from host memory", runner.host_copies, ["copy_ranges"])
    names = [instance_name("count_nans", "f32")]
    yield check("greedy sampling, f32", partial(runner.sampler, torch.float32), names)
    names = [instance_name("scan_logits", "f32")]
    yield check("random sampling, f32", partial(runner.draws, torch.float32), names)
    yield check("chat sampling, f32", partial(runner.chat, torch.float32), names)
    names = [instance_name("top_logprobs", "f32")]
    yield check("logprobs, f32", partial(runner.logprobs, torch.float32), names)
    in_f32, sums = partial(staging.collectives, torch.float32), instance_name("sum_slots", "f32")
    yield Check("staging", "host staging, f32", None, in_f32, kernels=(sums,))
    for what, problem in (
        ("chained loads", probes.chases),
        ("streamed loads", probes.stream),
        ("multiply-adds", probes.multiply_adds),
    ):
        yield Check("probes", f"the microbenchmarks of {what}", None, problem)
    for op, example in EXAMPLES.items():
        for kernel in instances(op):
            yield check(f"the {kernel.name} kernel", partial(example, kernel.name), [kernel.name])


def _with_alternative(name: str, problem: Callable[[], Pairs]) -> Pairs:
    device = current_device()
    use_device(device.with_alternative(name))
    try:
        pairs = list(problem())
    finally:
        use_device(device)
    yield from pairs


def _of_alternatives(check: Check) -> Iterator[Check]:
    """Repeats a check for each alternative tiling of the kernel that it is meant for."""
    for default in check.also_runs or check.kernels:
        for name in current_device().manifest.alternatives(default):
            yield replace(
                check,
                what=f"{check.what}, {name.removeprefix(f'{default}_')} tiling",
                problem=partial(_with_alternative, name, check.problem),
                quick=False,
                kernels=(name,) if check.kernels else (),
                alternative=name,
            )


def checks(
    dtypes: tuple[torch.dtype, ...] = DTYPES,
    head_size: int = 128,
    experts: bool = False,
    hybrid: bool = False,
    cache: str = "auto",
    mamba: bool = False,
) -> list[Check]:
    """Returns every check. The arguments after `dtypes` describe a model, and choose the quick
    ones: attention at `head_size` over that `cache` format, and the MoE, gated delta and Mamba-2
    kernels if it has `experts`, is a `hybrid` or has `mamba` layers."""
    head = next((size for size in _HEAD_SIZES if size >= head_size), 0)
    found = [
        *(check for dtype in dtypes for check in _of_dtype(dtype, head, experts, hybrid, cache)),
        *(check for dtype in dtypes for check in _mamba(dtype, mamba)),
        *_without_dtype(experts),
    ]
    return found + [other for check in found for other in _of_alternatives(check)]


def for_kernels(names: Set[str], dtype: torch.dtype, cache: str = "auto") -> list[Check]:
    """Returns the checks of these kernels, and of those only ever launched along with them."""
    return [check for check in checks((dtype,), cache=cache) if not names.isdisjoint(check.kernels)]


def _worst_row(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    actual, expected = actual.cpu().float(), expected.float()
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)).max()


def run(check: Check) -> Result:
    """Runs a check. A wrong result or a failed launch is reported in the Result, not raised."""
    tolerance = _ROUNDINGS * torch.finfo(check.dtype or torch.float32).eps + check.allowance
    try:
        with watchdog.deadline(f"the self-test of {check.name}"), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            worst = torch.stack([_worst_row(*pair) for pair in check.problem()]).max() / tolerance
    except torch.OutOfMemoryError as error:
        raise DeviceError(
            f"The card has no memory left for the self-test of {check.name}. Close other programs "
            "that use it, or take a smaller model."
        ) from error
    except RuntimeError as error:
        return Result(check.family, check.name, None, str(error).partition("\n")[0].rstrip("."))
    if not worst.isfinite():
        return Result(check.family, check.name, None, "it gives NaN or infinity")
    problem = None if worst <= 1 else f"it is off by {worst:.1f} times the tolerance"
    return Result(check.family, check.name, float(worst), problem)
