"""Writes the report's sections as Markdown."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Rows = Sequence[Mapping[str, object]]


def _text(value: object) -> str:
    """Returns a value as one line that Markdown shows as it is, in a table too."""
    line = " ".join(str("" if value is None else value).split())
    return re.sub(r"[\\`*_\[\]<>|&~#@$]", r"\\\g<0>", line)


def _table(rows: Rows) -> str:
    names = [name.replace("_", " ") for name in rows[0]]
    header = [name[0].upper() + name[1:] if name != "us" else "µs" for name in names]
    lines = [map(_text, header), ["---"] * len(header), *(map(_text, r.values()) for r in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _facts(result: Mapping[str, Any], *names: str) -> str:
    return "\n".join(f"- {_text(name)}: {_text(result[name])}" for name in names)


def _doctor(result: Mapping[str, Any]) -> list[str]:
    return [_facts(result, "vllm_arc", "python", "linux", "container"), _table(result["findings"])]


def _selftest(result: Mapping[str, Any]) -> list[str]:
    failed = [check for check in result["checks"] if check["problem"]]
    total = len(result["checks"])
    return [
        _facts(result, "card", "driver", "torch", "kernels"),
        f"{total - len(failed)} of {total} checks passed.",
        *([_table(failed)] if failed else []),
    ]


def _model(result: Mapping[str, Any]) -> list[str]:
    return [_facts(result, "model", "options", "bandwidth"), _table(result["rows"])]


def _rates(result: Mapping[str, Any]) -> list[str]:
    return [
        _table(list(result["rates"].values())),
        "`make estimate` reads the same figures from this block.",
        f"```json\n{json.dumps(result)}\n```",
    ]


SECTIONS: dict[str, tuple[str, Callable[[Any], list[str]]]] = {
    "doctor": ("Doctor", _doctor),
    "selftest": ("Self-test", _selftest),
    "rates": ("Microbenchmarks", _rates),
    "kernels": ("Kernel speeds", lambda rows: [_table(rows)]),
    "model": ("Model speed", _model),
    "tuning": ("Tuning", lambda rows: [_table(rows) if rows else "Nothing has been tuned."]),
}


def render(results: Mapping[str, Any], problems: Mapping[str, str]) -> str:
    """Returns the report. Each section has a result or a problem, or else has not run yet."""
    blocks = ["# vllm-arc report"]
    for name, (title, write) in SECTIONS.items():
        missing = _text(problems.get(name, "The report was stopped before this section."))
        blocks += [f"## {title}", *(write(results[name]) if name in results else [missing])]
    return "\n\n".join(blocks) + "\n"
