"""Times an int4 linear layer at every row count where its kernel or launch geometry can change."""

from functools import partial
from itertools import pairwise

from benchmarks.cases import DTYPE, randn
from benchmarks.linear import SHAPES
from benchmarks.timing import copies_for, median_seconds
from vllm_arc.ops import quantize
from vllm_arc.ops.quantized_linear import pack, quantized_linear

# Kernels and plans change at multiples of 8 rows, and oneDNN's at multiples of 64.
EDGES = (1, 4, 8, 16, 24, 32, 40, 48, 64, 72, 80, 96, 128, 160, 192, 256, 320, 384, 448, 511)


def microseconds_by_rows(n: int, k: int) -> dict[int, float]:
    weight = quantize.sym_int4(randn(n, k, scale=0.02))
    copies = [pack(weight, DTYPE) for _ in range(copies_for(n * k // 2))]
    times = {}
    for rows in sorted({*EDGES, *(edge + 1 for edge in EDGES)}):
        calls = [partial(quantized_linear, randn(rows, k), packed) for packed in copies]
        times[rows] = 1e6 * median_seconds(calls, duration=0.02)
    return times


def measure() -> dict[str, dict[int, float]]:
    """Returns microseconds by weight shape and row count, and prints each shape's largest jump."""
    results = {}
    for n, k in SHAPES:
        times = results[f"{n}x{k}"] = microseconds_by_rows(n, k)
        ratio, rows = max((times[b] / times[a], a) for a, b in pairwise(times) if b == a + 1)
        print(f"int4 {n}x{k}: one more row costs at most {ratio:.2f}x, after {rows} rows")
    return results
