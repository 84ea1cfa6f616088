"""Lays out the report of `vllm-arc fit` for a terminal."""

from collections.abc import Iterator
from typing import Any

from vllm_arc.cli.output import in_columns


def _table(formats: list[dict[str, Any]]) -> str:
    caches = ["16-bit" if name == "auto" else name for name in formats[0]["longest_context"]]
    cells = [["Weights", "GiB", "Tokens/s", *caches]]
    for row in formats:
        numbers = row["tokens_per_second"], *row["longest_context"].values()
        shown = (f"{number:,}" if number else "-" for number in numbers)
        cells.append([row["weights"], f"{row['weight_gib']:.1f}", *shown])
    return in_columns(cells, ["<", *">" * (len(cells[0]) - 1)])


def _paragraphs(report: dict[str, Any]) -> Iterator[str]:
    cards = f"{report['cards']} x " * (report["cards"] > 1) + report["card"]
    yield (
        f"{report['model']} on {cards}, with {report['usable_gib']} GiB to use"
        f"{' on each' * (report['cards'] > 1)}. All figures are estimates.\n"
        "The last columns give the longest context with each format of the KV cache. Tokens/s is\n"
        "the most that the card's bandwidth allows one request, without drafts."
    )
    if report["formats"]:
        yield _table(report["formats"])
    if not report["command"]:
        yield "It does not fit, even with weights in this machine's RAM. Take a smaller model."
    else:
        summary = f"This serves a context of about {report['context']:,} tokens"
        if not report["fits"]:
            summary = f"{report['asked_context']:,} tokens do not fit. {summary}"
        if speed := report["tokens_per_second"]:
            summary += (
                f", at up to {speed} tokens/s ({report['tokens_per_second_when_full']} when full)"
            )
        yield f"{summary}:\n\n  {report['command']}"
    notes = report["notes"] + ["Replace MODEL by the model's name."] * (report["model"] == "MODEL")
    if notes:
        yield "\n".join(notes)
    for other in report["alternatives"]:
        remark = f" ({other['remark']})" * bool(other["remark"])
        yield f"Or, for {other['context']:,} tokens{remark}:\n\n  {other['command']}"


def describe(report: dict[str, Any]) -> str:
    return "\n\n".join(_paragraphs(report))
