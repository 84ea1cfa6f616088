"""Which problems make up the self-test, and how one is judged."""

from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch

from vllm_arc.device import DeviceError, current_device, watchdog
from vllm_arc.device.graphs import KINDS as GRAPH_KINDS
from vllm_arc.ops import attention, gated_delta, kv_cache_formats
from vllm_arc.ops.tensors import suffix
from vllm_arc.ops.weight_formats import FP8, INT4, INT8, MXFP4
from vllm_arc.selftest import problems
from vllm_arc.selftest.runner_examples import EXAMPLES

DTYPES = (torch.bfloat16, torch.float16)
# A row's error, relative to its length, may be this many times the dtype's precision. Right kernels
# stay under 2; a wrong layout or a dropped term is off by tens in bf16 and hundreds in fp16.
_ROUNDINGS = 4
_HEAD_SIZES = (*attention.KERNEL_HEAD_SIZES, attention.MLA_HEAD_SIZE)
_FORMATS = [(form, size) for form in (INT4, INT8, FP8, MXFP4) for size in form.group_sizes]


@dataclass(frozen=True)
class Check:
    family: str  # of the kernels; or torch, or graphs
    what: str
    dtype: torch.dtype | None
    problem: Callable[[], problems.Pairs]
    quick: bool = False
    allowance: float = 0.0  # for an error that is part of the operation
    kernels: tuple[str, ...] = ()  # a model that launches any of these needs this check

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
    problem: Callable[..., problems.Pairs],
    kernels: Iterable[str],
    quick: bool = False,
    allowance: float = 0.0,
) -> Check:
    problem = partial(problem, dtype) if dtype else problem
    return Check(family, what, dtype, problem, quick, allowance, tuple(kernels))


def _variants(family: str) -> list[tuple[int, tuple[str, ...]]]:
    """The rows of each variant of a product's kernel, and its name."""
    device = current_device()
    return [
        (device.manifest.kernels[n].constants["rows"], (n,)) for n in device.row_variants(family)
    ]


def _products(dtype: torch.dtype) -> Iterator[Check]:
    """Each variant of each kernel, and then the regime of torch's library."""
    device, kind = current_device(), suffix(dtype)
    check, many = partial(_check, dtype, "gemm"), device.manifest.skinny_rows + 1
    for rows, names in (*_variants(f"dense_gemv_{kind}"), (device.dense_gemv_rows + 1, ())):
        yield check(f"16-bit, {rows} rows", partial(problems.dense, rows=rows), names, rows == 1)
    for form, size in _FORMATS:
        variants = _variants(f"gemv_{form.name}_{kind}_g{size}")
        library = many, (f"dequantize_{form.name}_{kind}",)
        for variant, (rows, names) in enumerate((*variants, library)):
            problem = partial(problems.quantized, form=form, group_size=size, rows=rows)
            quick = (form, size) == (INT4, 128) and variant < 2
            yield check(f"{form.name} in groups of {size}, {rows} rows", problem, names, quick)
    library_kernels = f"quantize_rows_{kind}", "repack_int8", f"rescale_int32_{kind}"
    for rows, names in (*_variants(f"gemv_w8a8_{kind}"), (many, library_kernels)):
        yield check(f"W8A8, {rows} rows", partial(problems.w8a8, rows=rows), names, rows == 1)
    yield check("LoRA adapters", problems.lora, [f"lora_{kind}"])
    yield check("int4 scale search", problems.int4_search, [f"search_int4_{kind}"])


def _moe(dtype: torch.dtype, served: bool) -> Iterator[Check]:
    """A problem of several tokens also sorts them by expert, and combines the results."""
    check = partial(_check, dtype, "moe")
    for form, size in ((None, 128), *_FORMATS):
        name = form.name if form else "plain"
        for rows, names in _variants(f"experts_{name}_{suffix(dtype)}_g{size}"):
            problem = partial(problems.moe, form=form, group_size=size, tokens=rows)
            quick = served and form in (None, INT4) and size == 128 and rows <= 8
            yield check(f"{name} experts in groups of {size}, {rows} tokens", problem, names, quick)
    problem = partial(problems.moe, form=None, group_size=128, tokens=3, resident=2)
    yield check("offloaded experts", problem, ["admit_experts", "fetch_experts"], served)


def _attention(dtype: torch.dtype, served_head: int, cache: str) -> Iterator[Check]:
    """Decode also merges its splits, and a problem with a quantized cache also writes it."""
    check, kind = partial(_check, dtype, "attention"), suffix(dtype)
    for head, phase in product(_HEAD_SIZES, ("prefill", "decode")):
        problem = partial(problems.paged_attention, head_size=head, decode=phase == "decode")
        names = [f"{phase}_{kind}_{head}"]
        yield check(f"{phase}, heads of {head}", problem, names, head == served_head)
    packed_head = next(
        (size for size in kv_cache_formats.KERNEL_HEAD_SIZES if size >= served_head), 0
    )
    for head, name, phase in product(
        kv_cache_formats.KERNEL_HEAD_SIZES, kv_cache_formats.FORMATS, ("prefill", "decode")
    ):
        if name not in (cache, "turboquant_4bit_nc") and head != 128:
            continue
        problem = partial(
            problems.paged_attention, head_size=head, decode=phase == "decode", stored_as=name
        )
        # The format is an argument of the kernel, so only the served one vouches for it.
        names = [f"packed_{phase}_{kind}_{head}"] if name == cache else []
        quick = (head, name) == (packed_head, cache)
        # A value at the border between two codes may get the other one.
        yield check(f"{phase}, {name} heads of {head}", problem, names, quick, allowance=0.03)


def _of_dtype(
    dtype: torch.dtype, served_head: int, experts: bool, hybrid: bool, cache: str
) -> Iterator[Check]:
    check, kind = partial(_check, dtype), suffix(dtype)
    yield check("torch", "torch's matrix product", problems.library_gemm, [], True)
    yield from _attention(dtype, served_head, cache)
    yield from _products(dtype)
    yield from _moe(dtype, experts)
    step, *chunked = gated_delta.kernel_names(dtype)
    for what, names in (("gated delta step", [step]), ("chunked gated delta rule", chunked)):
        yield check(
            "gdn", what, partial(problems.delta_rule, chunked=names == chunked), names, hybrid
        )
    for width, run in ((1160, 8), (77, 1)):
        problem, names = partial(problems.norms, width=width), [f"rms_norm_{kind}_{run}"]
        yield check("fused", f"RMSNorm of {width}", problem, names, run == 8)
        problem = partial(problems.activations, width=width)
        yield check("fused", f"activations of {width}", problem, [f"gated_activation_{kind}_{run}"])
    names = [f"rms_norm_int8_{kind}"]
    yield check("fused", "RMSNorm to int8", problems.norm_to_int8, names, allowance=0.015)
    names = [f"{name}_{kind}" for name in ("rotary", "qk_norm_rope_kv_write", "write_cache")]
    yield check("fused", "rotary and cache write", problems.rope, names, True)
    yield check("runner", "greedy sampling", problems.sampler, [f"count_nans_{kind}"], True)
    yield check("runner", "random sampling", problems.draws, [f"sample_{kind}"])
    for graphs in current_device().graphs_to_try():
        problem = partial(problems.graph_replay, kind=graphs)
        yield check("graphs", f"replay of {GRAPH_KINDS[graphs]}", problem, [])


def _without_dtype(experts: bool) -> Iterator[Check]:
    routers = tuple(name for name in current_device().manifest.kernels if name.startswith("route_"))
    yield Check("moe", "grouped routing", None, problems.grouped_routing, experts, 1e-4, routers)
    check = partial(_check, None, "runner")
    yield check("top-k and top-p", problems.truncation, ["top_k_top_p"])
    names = ["positions", "slot_mappings"]
    yield check("positions and cache slots", problems.bookkeeping, names, True)
    names = ["count_nans_f32", "pick_candidate"]
    yield check("greedy sampling, f32", partial(problems.sampler, torch.float32), names)
    yield check("random sampling, f32", partial(problems.draws, torch.float32), ["sample_f32"])
    for name, example in EXAMPLES.items():
        yield check(f"the {name} kernel", example, [name])


def checks(
    dtypes: tuple[torch.dtype, ...] = DTYPES,
    head_size: int = 128,
    experts: bool = False,
    hybrid: bool = False,
    cache: str = "auto",
) -> list[Check]:
    """The quick ones test attention at `head_size`, over that `cache`, and the kernels of experts
    and of gated delta layers if there are any."""
    head = next((size for size in _HEAD_SIZES if size >= head_size), 0)
    return [
        *(check for dtype in dtypes for check in _of_dtype(dtype, head, experts, hybrid, cache)),
        *_without_dtype(experts),
    ]


def for_kernels(names: Set[str], dtype: torch.dtype, cache: str = "auto") -> list[Check]:
    """The checks of these kernels, and of those that are only ever launched along with them."""
    return [check for check in checks((dtype,), cache=cache) if not names.isdisjoint(check.kernels)]


def _worst_row(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    actual, expected = actual.cpu().float(), expected.float()
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)).max()


def run(check: Check) -> Result:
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
