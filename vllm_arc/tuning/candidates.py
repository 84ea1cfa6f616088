"""Lists the plans that are worth timing for a problem. A stored choice must be one of them."""

import functools
import itertools
from collections.abc import Callable, Iterator

from vllm_arc.device.base import Device
from vllm_arc.device.manifest import KernelInfo, catalog_facts
from vllm_arc.ops import gemm_geometry
from vllm_arc.ops.choices import LIBRARY, Choice, Problem
from vllm_arc.ops.launch_geometry import K_TILE_SIZE, ceil_div
from vllm_arc.ops.packed_gemm import SCRATCH_BYTES

_GEMV_SPLITS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32)
_TILED_SPLITS = (1, 2, 3, 4, 5, 6, 8, 12, 16)
_MOST_GROUPS_PER_CORE = 8  # a tiled GEMM with more than this gains nothing from splitting K
_DECODE_GROUPS_PER_CORE = (0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16)
# Up to these numbers of rows, a GEMM that pads them to whole tiles, or that first unpacks the whole
# weight, is far behind the GEMV.
_TOO_FEW_TO_TILE, _TOO_FEW_TO_UNPACK = 8, 32


def _tilings(device: Device, *defaults: str) -> list[KernelInfo]:
    """Returns each default instance, followed by its alternatives."""
    manifest = device.manifest
    names = (name for default in defaults for name in (default, *manifest.alternatives(default)))
    return [manifest.kernels[name] for name in names]


def first_of(device: Device, family: str) -> KernelInfo:
    """Returns an instance of a row family, which has the op, dtype and format of them all."""
    return device.manifest.kernels[device.row_variants(family)[0]]


def _gemvs(device: Device, kernel: KernelInfo, steps: int, gated: bool) -> Iterator[Choice]:
    """Of the splits that finish K's `steps` in as many rounds, only the fewest is listed."""
    most = gemm_geometry.most_gemv_splits(device.card, kernel.constants, gated)
    yield Choice(kernel.name)
    for splits in (splits for splits in _GEMV_SPLITS if splits <= most):
        yield Choice(kernel.name, ceil_div(steps, ceil_div(steps, splits)))


def _linear_gemvs(device: Device, problem: Problem) -> Iterator[Choice]:
    """Takes the smallest variant that holds the rows, and the one before it in several blocks."""
    (_, k), names = problem.sizes, device.row_variants(problem.kernels)
    heights = {name: device.manifest.kernels[name].constants["rows"] for name in names}
    smaller = [name for name in names if 1 < heights[name] < problem.rows]
    fitting = [name for name in names if heights[name] >= problem.rows]
    for kernel in _tilings(device, *smaller[-1:], *fitting[:1]):
        if problem.op == "linear" or kernel.constants.get("fused", True):
            step = 8 * device.manifest.subgroup_size if kernel.op == "dense_gemv" else K_TILE_SIZE
            yield from _gemvs(device, kernel, ceil_div(k, step), bool(problem.variant))


def _tiled_gemms(device: Device, gemv: KernelInfo, rows: int, n: int, k: int) -> Iterator[Choice]:
    manifest, card = device.manifest, device.card
    keys = {key: value for key, value in gemv.variant.items() if key != "rows"}
    for kernel in _tilings(device, *(one.name for one in manifest.instances("tiled", **keys))):
        fewest = ceil_div(rows, kernel.constants["rows"])
        grids: dict[gemm_geometry.TiledGrid, Choice] = {}
        team_counts = gemm_geometry.team_counts(kernel.constants, 1, k)
        for more_blocks, teams in itertools.product((0, 1), team_counts):
            for splits in _TILED_SPLITS if n % 16 == 0 else (1,):
                shape = rows, n, k, fewest + more_blocks, splits, teams
                grid = gemm_geometry.tiled_grid(
                    card, kernel.constants, manifest.tile_columns, *shape
                )
                is_small = grid.groups * grid.teams <= _MOST_GROUPS_PER_CORE * card.cores
                if splits == 1 or (is_small and 4 * splits * rows * n <= SCRATCH_BYTES):
                    grids.setdefault(grid, Choice(kernel.name, splits, more_blocks, teams))
        yield from grids.values()


def _linear(device: Device, problem: Problem) -> Iterator[Choice]:
    """The sizes are the weight's n and k."""
    gemv, rows = first_of(device, problem.kernels), problem.rows
    if rows <= device.manifest.skinny_rows:
        yield from _linear_gemvs(device, problem)
    if gemv.op == "gemv" and device.manifest.tiled_rows and rows > _TOO_FEW_TO_TILE:
        yield from _tiled_gemms(device, gemv, rows, *problem.sizes)
    if gemv.op == "dense_gemv" or rows > _TOO_FEW_TO_UNPACK:
        yield Choice(LIBRARY)


def _expert_gemvs(device: Device, problem: Problem) -> Iterator[Choice]:
    """The sizes are an expert's n and k, and the experts of a token. Down sums over all of them."""
    (_, k, experts), gated = problem.sizes, problem.op == "expert gate_up"
    for kernel in _tilings(device, first_of(device, problem.kernels).name):
        steps = ceil_div(k, K_TILE_SIZE << kernel.constants.get("ahead", 0))
        yield from _gemvs(device, kernel, steps * (1 if gated else experts), gated)


def _grouped_experts(device: Device, problem: Problem) -> Iterator[Choice]:
    """The sizes are an expert's width, the hidden size, top-k and the number of experts."""
    for kernel in _tilings(device, *device.row_variants(problem.kernels)):
        yield Choice(kernel.name)


def _prefill(device: Device, problem: Problem) -> Iterator[Choice]:
    """The sizes are the heads, the KV heads, the head size, the page size and the most keys."""
    for name in device.manifest.alternatives(problem.kernels):
        yield Choice(name)


def _decode(device: Device, problem: Problem) -> Iterator[Choice]:
    """The sizes are those of prefill, and then the tokens of a sequence."""
    _, kv_heads, _, _, keys, _ = problem.sizes
    most = ceil_div(keys, catalog_facts().shortest_split)
    for kernel in _tilings(device, problem.kernels):
        yield Choice(kernel.name)
        groups = (int(per_core * device.card.cores) for per_core in _DECODE_GROUPS_PER_CORE)
        # A large batch fills the card unsplit, but a few splits may even out its last wave.
        for splits in (1, 2, 3, *(count // (problem.rows * kv_heads) for count in groups)):
            yield Choice(kernel.name, max(min(splits, most), 1))


# By a problem's op: the catalog's ops that its `kernels` may have, and its candidates.
_OPS: dict[str, tuple[tuple[str, ...], Callable[[Device, Problem], Iterator[Choice]]]] = {
    "linear": (("dense_gemv", "gemv", "gemv_w8a8"), _linear),
    "fused linear": (("dense_gemv", "gemv"), _linear_gemvs),
    "expert gate_up": (("experts",), _expert_gemvs),
    "expert down": (("experts",), _expert_gemvs),
    "grouped experts": (("tiled",), _grouped_experts),
    "prefill": (("prefill", "packed_prefill", "narrow_prefill"), _prefill),
    "decode": (("decode", "packed_decode"), _decode),
}


@functools.lru_cache(maxsize=8192)
def candidates(device: Device, problem: Problem) -> tuple[Choice, ...]:
    """Returns the plans to time against the planner's. There are none for a problem that makes no
    sense on this device, which a file may hold."""
    try:
        ops, listed = _OPS[problem.op]
        kernel = device.manifest.kernels.get(problem.kernels) or first_of(device, problem.kernels)
        return tuple(dict.fromkeys(listed(device, problem))) if kernel.op in ops else ()
    except (LookupError, ValueError, TypeError, ArithmeticError):
        return ()
