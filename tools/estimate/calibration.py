"""The cycle model beside published measurements, none of which is of our kernels.

All are of one B70, by the author of urakozz/intel-arc-inference-server, whose docs/ give the
methods. Nothing comparable is published for Alchemist, so its estimates are unchecked.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tools import isa
from tools.estimate import intel_attention
from tools.estimate.device import randomize
from tools.estimate.launches import estimate, seconds
from tools.estimate.rates import Range
from tools.simulator import standalone
from tools.simulator.binary import Binary
from tools.simulator.cards import CARDS

_B70 = CARDS["b70"]
# K, N, the splits of K, and microseconds; from docs/probe-gemv-2026-08-26-warm.md.
_GEMV = (
    (6144, 5120, 1, 64.4),
    (6144, 5120, 2, 36.9),
    (6144, 5120, 16, 31.3),
    (5120, 34816, 8, 172.4),
)


@dataclass(frozen=True)
class Comparison:
    """An estimate beside the time that was published for the same work."""

    what: str
    seconds: Range
    published_seconds: float


def probe(struct: str, work: Path = isa.WORK / "probes") -> Binary:
    """Compiles the kernel `struct` of probes.hpp for the B70."""
    name, header = struct.lower(), Path(__file__).with_name("probes.hpp")
    source = f'#include "{header}"\nXE_ENTRY({name}, probes::{struct})\n'
    return standalone.compile_source(name, source, _B70, work)


def _seconds(binary: Binary, *launches: Any) -> Range:
    return seconds([estimate(binary, launch)[0] for launch in launches])


def _random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return randomize(torch.empty(shape, dtype=dtype))


def _probes() -> Iterator[Comparison]:
    threads, rounds, out = _B70.card.threads, 256, torch.zeros(1 << 20)
    binary = probe("Products")
    time = _seconds(binary, standalone.launch(binary, threads // 8, 128, out=out, rounds=rounds))
    yield Comparison("nothing but dpas", time, threads * rounds * 32 * 4096 / 183.45e12)

    binary = probe("Tiny")
    yield Comparison(
        "a tiny kernel", _seconds(binary, standalone.launch(binary, 1, 16, out=out)), 2.95e-6
    )

    binary = probe("PlainGemv")
    for k, n, splits, microseconds in _GEMV:
        given = {
            "out": out,
            "tiles": _random(n // 16, k // 64, 544, dtype=torch.uint8),
            "x": _random(k),
        }
        launch = standalone.launch(
            binary, n // 64 * splits, 64, **given, steps=k // 64, splits=splits
        )
        what = f"int4 GEMV of {n}x{k} without XMX, K split {splits}, rewritten from its description"
        yield Comparison(what, _seconds(binary, launch), microseconds * 1e-6)


def _attention() -> Comparison:
    """Compares the estimate for Intel's attention binary with its published time.

    Under vLLM, Qwen3.8-27B's 16 attention layers took 63.091 ms for 4,096 tokens in two chunks
    (that project's docs/prefill-parity-2026-09-20.md).
    """
    binary, size = intel_attention.binary(), intel_attention.HEAD_SIZE
    (out, queries), (keys, values) = _random(2, 2048, 24, size), _random(2, 4096, 4, size)
    chunks = [
        intel_attention.launch(binary, out, queries, keys[:length], values[:length])
        for length in (2048, 4096)
    ]
    time = _seconds(binary, *(launch for launch, _ in chunks))
    return Comparison("Intel's attention binary, 4,096 tokens, heads of 256", time, 63.091e-3 / 16)


def comparisons() -> list[Comparison]:
    return [*_probes(), _attention()]
