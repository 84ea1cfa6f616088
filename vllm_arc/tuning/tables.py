"""Describes the tuner's results as the rows of tables."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import geometric_mean

from vllm_arc.ops.choices import LIBRARY, Choice, Problem
from vllm_arc.tuning.recording import Call
from vllm_arc.tuning.store import Entry

Row = dict[str, str | float]


def _speed_up(entry: Entry) -> float:
    return entry.default_us / entry.chosen_us


def describe(choice: Choice) -> str:
    kernel = "torch's matrix product" if choice.kernel == LIBRARY else choice.kernel
    counts = choice._asdict().items()
    changed = [f"{key}={n}" for key, n in counts if n != Choice._field_defaults.get(key, n)]
    return " ".join([kernel, *changed])


def changes(entries: Iterable[Entry]) -> list[Row]:
    """Returns a row for each problem that has a better plan than the planner's."""
    return [
        {
            "Op": f"{entry.problem.op} {entry.problem.variant}".strip(),
            "Sizes": "x".join(map(str, entry.problem.sizes)),
            "Rows": entry.problem.rows,
            "Plan": describe(entry.choice),
            "Default, us": entry.default_us,
            "Tuned, us": entry.chosen_us,
            "Speed-up": round(_speed_up(entry), 2),
        }
        for entry in sorted(entries, key=lambda e: (e.problem.op, e.problem.sizes, e.problem.rows))
        if entry.choice
    ]


def of_step(recorded: Mapping[Problem, Sequence[Call]], entries: Mapping[Problem, Entry]) -> Row:
    """Returns what a step's GEMMs take together. Attention's time depends on the requests."""
    default: dict[int, float] = {}
    saved = 0.0
    for problem, calls in recorded.items():
        if (entry := entries.get(problem)) and not calls[0].is_attention:
            # The experts' two problems are timed on the same calls, which count once.
            default |= dict.fromkeys(map(id, calls), entry.default_us)
            saved += len(calls) * (entry.default_us - entry.chosen_us)
    total = sum(default.values())
    return {
        "Default GEMMs, ms": round(total / 1e3, 3),
        "Tuned GEMMs, ms": round((total - saved) / 1e3, 3),
        "Speed-up": round(total / (total - saved), 3) if total > saved else 1.0,
    }


def by_op(entries: Iterable[Entry]) -> list[Row]:
    """Returns a row for each op. The mean is geometric, and counts the unchanged problems too."""
    grouped: dict[str, list[Entry]] = {}
    for entry in entries:
        grouped.setdefault(entry.problem.op, []).append(entry)
    return [
        {
            "Op": op,
            "Problems": len(own),
            "Changed": sum(entry.choice is not None for entry in own),
            "Mean speed-up": round(geometric_mean(map(_speed_up, own)), 3),
            "Best speed-up": round(max(map(_speed_up, own)), 2),
        }
        for op, own in sorted(grouped.items())
    ]
