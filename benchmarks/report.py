"""Reports the kernel benchmarks' results as a table, a JSON file and a plot."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks.cases import Row
from benchmarks.output import write_json


def describe(row: Row) -> str:
    """Returns the row as a line of the printed table."""
    peers = ", ".join(f"{ratio:.2f}x {name}" for name, ratio in row.speedups.items())
    rate = f"{row.rate:.4g} {row.unit}"
    return f"{row.name:26}{row.microseconds:12.1f} us{rate:>16}{row.share_of_ceiling:6.0%}  {peers}"


def _plot(path: Path, title: str, rows: Sequence[Row]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.2 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    names = ["vllm-arc", *dict.fromkeys(name for row in rows for name in row.speedups)]
    for y, row in enumerate(rows):
        ratios = {"vllm-arc": 1.0, **row.speedups}
        height = 0.8 / len(ratios)
        for i, (name, ratio) in enumerate(ratios.items()):
            share, colour = 100 * row.share_of_ceiling / ratio, f"C{names.index(name)}"
            axes.barh(y - 0.4 + (i + 0.5) * height, share, height, color=colour, label=name)
    bars, labels = axes.get_legend_handles_labels()
    figure.legend(
        [bars[labels.index(n)] for n in names], names, loc="outside lower center", ncols=5
    )
    axes.set_yticks(range(len(rows)), [f"{row.name} ({row.unit})" for row in rows])
    axes.invert_yaxis()
    axes.set(title=title, xlabel="% of the ceiling measured in the same run")
    figure.savefig(path, dpi=110)


def write(
    directory: Path,
    card: str,
    ceilings: Mapping[str, float],
    rows: Sequence[Row],
    by_rows: Mapping[str, Mapping[int, float]],
    launches: Mapping[str, float],
) -> None:
    """Writes kernels.json into `directory`, and kernels.png if there are rows."""
    result = {
        "device": card,
        "ceilings": ceilings,
        "rows": [asdict(row) for row in rows],
        "int4_microseconds_by_rows": by_rows,
        "host_microseconds": launches,
    }
    write_json(directory / "kernels.json", result)
    if rows:
        _plot(directory / "kernels.png", card, rows)
