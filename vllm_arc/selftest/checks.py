"""Which problems make up the self-test, and how one is judged."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch

from vllm_arc import device
from vllm_arc.device import watchdog
from vllm_arc.ops import attention, cache_formats
from vllm_arc.ops.formats import FP8, INT4, INT8, MXFP4
from vllm_arc.ops.tensors import suffix
from vllm_arc.selftest import problems

DTYPES = (torch.bfloat16, torch.float16)
# A row's error, relative to its length, may be this many times the dtype's precision. Right kernels
# stay under 2; a wrong layout or a dropped term is off by tens in bf16 and hundreds in fp16.
_ROUNDINGS = 4
_HEAD_SIZES = (*attention.KERNEL_HEAD_SIZES, attention.LATENT_SIZE)


@dataclass(frozen=True)
class Check:
    family: str  # of the kernels; or torch, or graphs
    what: str
    dtype: torch.dtype | None
    problem: Callable[[], problems.Pairs]
    quick: bool = False
    allowance: float = 0.0  # for an error that is part of the operation

    @property
    def name(self) -> str:
        return f"{self.what}, {suffix(self.dtype)}" if self.dtype else self.what


@dataclass(frozen=True)
class Result:
    family: str
    name: str
    error: float | None  # as a share of the tolerance; None if there was no finite one
    problem: str | None  # None if it passed


def _rows(family: str) -> list[int]:
    """Of each variant of a product's kernel, and then of the library's regime."""
    on = device.current()
    own = [on.manifest.kernels[name].constants["rows"] for name in on.row_variants(family)]
    most = on.dense_gemv_rows if family.startswith("dense") else on.manifest.skinny_rows
    return [*own, most + 1]


def _products(dtype: torch.dtype) -> Iterator[tuple[str, Callable[..., problems.Pairs], bool]]:
    kind = suffix(dtype)
    for rows in _rows(f"dense_gemv_{kind}"):
        yield f"16-bit, {rows} rows", partial(problems.dense, rows=rows), rows == 1
    for form in (INT4, INT8, FP8, MXFP4):
        for size in form.group_sizes:
            for variant, rows in enumerate(_rows(f"gemv_{form.name}_{kind}_g{size}")):
                problem = partial(problems.quantized, form=form, group_size=size, rows=rows)
                quick = (form, size) == (INT4, 128) and variant < 2
                yield f"{form.name} in groups of {size}, {rows} rows", problem, quick
    for rows in _rows(f"gemv_w8a8_{kind}"):
        yield f"W8A8, {rows} rows", partial(problems.w8a8, rows=rows), rows == 1
    yield "LoRA adapters", problems.adapters, False
    yield "int4 scale search", problems.int4_search, False


def _mixtures(
    dtype: torch.dtype, served: bool
) -> Iterator[tuple[str, Callable[..., problems.Pairs], bool]]:
    formats = [(form, size) for form in (INT4, INT8, FP8, MXFP4) for size in form.group_sizes]
    for form, size in ((None, 128), *formats):
        name = form.name if form else "plain"
        for rows in _rows(f"experts_{name}_{suffix(dtype)}_g{size}")[:-1]:
            problem = partial(problems.mixture, form=form, group_size=size, tokens=rows)
            quick = served and form in (None, INT4) and size == 128 and rows <= 8
            yield f"{name} experts in groups of {size}, {rows} tokens", problem, quick
    yield (
        "offloaded experts",
        partial(problems.mixture, form=None, group_size=128, tokens=3, resident=2),
        served,
    )


def _of_dtype(
    dtype: torch.dtype, served_head: int, experts: bool, hybrid: bool, cache: str
) -> Iterator[Check]:
    def check(
        family: str,
        what: str,
        problem: Callable[..., problems.Pairs],
        quick: bool = False,
        allowance: float = 0.0,
    ) -> Check:
        return Check(family, what, dtype, partial(problem, dtype), quick, allowance)

    yield check("torch", "torch's matrix product", problems.library_product, True)
    for head in _HEAD_SIZES:
        for phase in ("prefill", "decode"):
            problem = partial(problems.paged_attention, head_size=head, decode=phase == "decode")
            yield check("attention", f"{phase}, heads of {head}", problem, head == served_head)
    packed_head = next((size for size in cache_formats.KERNEL_HEAD_SIZES if size >= served_head), 0)
    for head, name, phase in product(
        cache_formats.KERNEL_HEAD_SIZES, cache_formats.FORMATS, ("prefill", "decode")
    ):
        problem = partial(
            problems.paged_attention, head_size=head, decode=phase == "decode", stored_as=name
        )
        quick, what = (head, name) == (packed_head, cache), f"{phase}, {name} heads of {head}"
        # A value at the border between two codes may get the other one.
        if quick or name == "turboquant_4bit_nc" or head == 128:
            yield check("attention", what, problem, quick, allowance=0.03)
    for entry in _products(dtype):
        yield check("gemm", *entry)
    for entry in _mixtures(dtype, experts):
        yield check("moe", *entry)
    for what, chunked in (("gated delta step", False), ("chunked gated delta rule", True)):
        yield check("gdn", what, partial(problems.delta_rule, chunked=chunked), hybrid)
    for width in (1160, 77):
        yield check(
            "fused", f"RMSNorm of {width}", partial(problems.norms, width=width), width > 99
        )
        yield check("fused", f"activations of {width}", partial(problems.activations, width=width))
    yield check("fused", "RMSNorm to int8", problems.norm_to_int8, allowance=0.015)
    yield check("fused", "rotary and cache write", problems.rotation, True)
    yield check("runner", "greedy sampling", problems.sampler, True)
    yield check("graphs", "graph replay", problems.graph_replay)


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
        Check("moe", "grouped routing", None, problems.grouped_routing, experts, allowance=1e-4),
        Check("runner", "top-k and top-p", None, problems.truncation),
        Check("runner", "positions and cache slots", None, problems.bookkeeping, quick=True),
    ]


def _worst_row(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    actual, expected = actual.cpu().float(), expected.float()
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)).max()


def run(check: Check) -> Result:
    tolerance = _ROUNDINGS * torch.finfo(check.dtype or torch.float32).eps + check.allowance
    try:
        with watchdog.deadline(f"the self-test of {check.name}"), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            worst = torch.stack([_worst_row(*pair) for pair in check.problem()]).max() / tolerance
    except RuntimeError as error:
        return Result(check.family, check.name, None, str(error).partition("\n")[0].rstrip("."))
    if not worst.isfinite():
        return Result(check.family, check.name, None, "it gives NaN or infinity")
    problem = None if worst <= 1 else f"it is off by {worst:.1f} times the tolerance"
    return Result(check.family, check.name, float(worst), problem)
