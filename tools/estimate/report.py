"""The tables that `make estimate` prints. A range runs from optimistic to pessimistic."""

from collections.abc import Iterator, Sequence
from typing import Any

from tools.estimate.benchmark_cases import CaseEstimate
from tools.estimate.calibration import Comparison
from tools.estimate.gemm_sweep import SweepPoint
from tools.estimate.models import ModelEstimate
from tools.estimate.rates import OUTLOOKS, RATES, Range
from tools.simulator.cards import CARDS

CAVEAT = (
    "Times and shares are estimates from a cycle model, from optimistic to pessimistic memory. "
    "Nothing ran on an Arc card."
)
MEASURED_CAVEAT = (
    "Times and shares are estimates from a cycle model, with the rates of a report. None of them "
    "was measured."
)


def _figure(value: float) -> str:
    """Formats a value to three significant digits, which is more than an estimate is good for."""
    return f"{float(f'{value:.3g}'):,g}" if value < 1000 else f"{float(f'{value:.3g}'):,.0f}"


def _range(values: Range, scale: float = 1) -> str:
    return " to ".join(dict.fromkeys(_figure(value * scale) for value in values))


def _table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    lines = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    yield f"\n{title}"
    for line in lines:
        yield "  ".join(map(str.ljust, line, widths)).rstrip()


def cases(estimates: Sequence[CaseEstimate]) -> Iterator[str]:
    header = "case", "card", "time, us", "share", "what binds"
    rows = [
        (
            one.case,
            one.card,
            _range(one.seconds, 1e6),
            f"{one.share.optimistic:.0%} to {one.share.pessimistic:.0%} of {one.share_of}",
            "; ".join(dict.fromkeys(one.binds.values())),
        )
        for one in estimates
    ]
    return _table("Benchmark cases (estimates)", header, rows)


def gemms(points: Sequence[SweepPoint]) -> Iterator[str]:
    heights = sorted({one.rows for one in points})
    lines: dict[tuple[str, str], dict[int, str]] = {}
    for one in points:
        ratio = one.seconds.pessimistic / one.bound
        lines.setdefault((one.card, one.layer), {})[one.rows] = f"{ratio:.2f}"
    rows = [(*name, *(line.get(rows, "") for rows in heights)) for name, line in lines.items()]
    title = "int4 GEMMs by rows: pessimistic time over the larger of the memory and XMX bounds"
    return _table(f"{title} (estimates)", ("card", "layer", *map(str, heights)), rows)


def counts(by_card: dict[str, dict[str, dict[str, Any]]]) -> Iterator[str]:
    header = ["problem", "card", "kernel", "instructions", "movs", "dpas", "serial waits"]
    header += ["threads", "EU fusion"]
    rows = [
        (name, card, *counted.values())
        for card, some in by_card.items()
        for name, counted in some.items()
    ]
    title = "Exact counts: per useful dpas; per pass of the main loop; resident on a core"
    return _table(title, header, rows)


def models(estimates: Sequence[ModelEstimate]) -> Iterator[str]:
    rows: list[Sequence[object]] = []
    for one in estimates:
        for name, step in one.steps.items():
            total = sum(time.pessimistic for time in step.seconds_by_kernel.values())
            longest = list(step.seconds_by_kernel.items())[:3]
            where = ", ".join(
                f"{kernel} {time.pessimistic / total:.0%}" for kernel, time in longest
            )
            rows.append(
                (one.model, one.card, name, _range(step.tokens_per_second), step.launches, where)
            )
    header = "model", "card", "step", "tokens/s", "launches", "where the pessimistic time goes"
    yield from _table(
        "Models in sym_int4, one stream, with no time for the host (estimates)", header, rows
    )
    for one in estimates:
        if not one.fits:
            size = one.weight_bytes / 2**30
            yield (
                f"{one.model} ({size:.1f} GiB) does not fit the {one.card}; its figures suppose "
                "that it did."
            )
    published = [(one.model, one.card, figure) for one in estimates for figure in one.published]
    if published:
        yield from _table(
            "Others' measurements on real cards", ("beside", "card", "tokens/s"), published
        )


def calibration(comparisons: Sequence[Comparison]) -> Iterator[str]:
    rows = [
        (one.what, _range(one.seconds, 1e6), _figure(one.published_seconds * 1e6))
        for one in comparisons
    ]
    return _table(
        "The model beside measurements on a B70", ("code", "estimate, us", "published, us"), rows
    )


def rates(cards: Sequence[str] = tuple(CARDS)) -> dict[str, dict[str, Any]]:
    """Returns every parameter of the cycle model on those cards, for the JSON report."""
    return {
        name: {
            "meaning": rate.meaning,
            "source": rate.source,
            **{card: Range(*(rate.of(CARDS[card], one) for one in OUTLOOKS)) for card in cards},
        }
        for name, rate in RATES.items()
    }
