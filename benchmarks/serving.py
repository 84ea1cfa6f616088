"""Whole engines as people run them, with the shapes of popular models and random weights.

It measures decode steps by streams and by sampling, launches a step, and the time to the first
token by prompt length. Engines without a model's name have Llama-3.1-8B's shape. `stock` is vLLM's
own layers and Triton attention with graphs, and `inductor` is that compiled by Inductor.
`bf16-again` finds its trace cached. An engine that does not fit the card is skipped. Those that
end in `-mtp` verify three drafts in each step. Random weights accept none, so they are compared
with the plain engine by the time of a step. `q4_k_m` writes a GGUF file of 5 GB and loads it.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.engine import ENGINES, PEERS, plan_of
from benchmarks.shapes import LLAMA_8B

_SHARED_KV_CACHE_GIB = 7  # holds the longest sweep of streams


def _launches(row: dict[str, Any]) -> str:
    profile = row["profile"]
    return f", {profile['launches']} launches, busy {profile['busy_ms']:.2f} ms" if profile else ""


def _against_plain_steps(drafted: dict[str, Any], plain: dict[str, Any]) -> Iterator[str]:
    labels = {"streams": "{} streams", "sampling": "{}", "chat_streams": "chat, {} streams"}
    for part, label in labels.items():
        for key, row in drafted[part].items():
            theirs = plain.get(part, {}).get(key)
            ratio = f", {row['step_ms'] / theirs['step_ms']:.2f}x a plain step" if theirs else ""
            yield f"{label.format(key)}: {row['step_ms']:.2f} ms a step{ratio}{_launches(row)}"


def _describe(name: str, results: dict[str, Any]) -> Iterator[str]:
    result = results[name]
    if "skipped" in result:
        yield f"{name}: skipped. {result['skipped']}"
        return
    yield (
        f"{name}: tracing {result['tracing_seconds']:.1f} s, "
        f"capture {result['capture_seconds']:.1f} s"
    )
    yield from result["problems"]
    if name.endswith("-mtp"):
        yield from _against_plain_steps(result, results.get(name.removesuffix("-mtp"), {}))
        return
    peers = [peer for peer in PEERS if peer != name and plan_of(name).config is LLAMA_8B]
    for streams, row in result["streams"].items():
        ratios = "".join(
            f", {theirs['step_ms'] / row['step_ms']:.2f}x {peer}"
            for peer in peers
            if (theirs := results.get(peer, {}).get("streams", {}).get(streams))
        )
        yield (
            f"{streams:>2} streams: {row['tokens_per_second']:.0f} tokens/s, "
            f"{row['step_ms']:.2f} ms a step, {row['share_of_roofline']:.0%} of the roofline"
            f"{ratios}{_launches(row)}"
        )
    for mode, row in result["sampling"].items():
        ratio = row["step_ms"] / result["streams"]["1"]["step_ms"]
        yield f"{mode}: {row['step_ms']:.2f} ms a step, {ratio:.2f}x greedy{_launches(row)}"
    if times := result["first_token_ms"]:
        yield "first token, ms: " + ", ".join(f"{n}: {ms:.1f}" for n, ms in times.items())
    if steps := {int(n): ms for n, ms in result["step_ms_by_streams"].items()}:
        yield "step by streams, ms: " + ", ".join(f"{n}: {ms:.2f}" for n, ms in steps.items())
        ratio, streams = max((steps[n] / steps[n - 1], n) for n in steps if n - 1 in steps)
        yield f"one more stream costs at most {ratio:.2f}x, at {streams}"


def _launch(name: str, work: Path, arguments: argparse.Namespace) -> subprocess.Popen[bytes]:
    config = plan_of(name).config
    if arguments.model and config is LLAMA_8B:
        model = arguments.model
    else:
        # Engines of one shape share a directory, since its path is in the key of a cached trace.
        model = work / config["model_type"]
        model.mkdir(exist_ok=True)
        if not (model / "config.json").exists():
            (model / "config.json").write_text(json.dumps(config))
    command = [sys.executable, "-m", "benchmarks.engine", name, str(model), str(work / name)]
    if arguments.together > 1:
        command += ["--kv-cache-gib", str(_SHARED_KV_CACHE_GIB if "int4" in name else 4)]
    environment = {**os.environ, "VLLM_CACHE_ROOT": str(work), "VLLM_HOST_IP": "127.0.0.1"}
    with (arguments.output / f"{name}.log").open("w") as log:
        return subprocess.Popen(
            command, bufsize=0, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log
        )


def _start(processes: dict[str, subprocess.Popen[bytes]], work: Path) -> None:
    """Starts these engines side by side, and waits until each is ready or has ended."""
    for process in processes.values():
        with contextlib.suppress(BrokenPipeError):
            assert process.stdin
            process.stdin.write(b"\n")
    for name, process in processes.items():
        while process.poll() is None and not (work / f"{name}.started").exists():
            time.sleep(0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--model", help="a directory with another Llama's config.json")
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results"))
    parser.add_argument(
        "--together",
        type=int,
        default=1,
        metavar="N",
        help="start N engines side by side, if the card holds them; they are timed in turn",
    )
    arguments = parser.parse_args()
    if arguments.together < 1:
        parser.error("--together must be at least 1")
    arguments.output.mkdir(parents=True, exist_ok=True)
    names = list(dict.fromkeys(arguments.engines))
    results, failed = {}, []
    with tempfile.TemporaryDirectory() as directory:
        work = Path(directory)
        processes = {name: _launch(name, work, arguments) for name in names}
        for first in range(0, len(names), arguments.together):
            group = {name: processes[name] for name in names[first : first + arguments.together]}
            _start(group, work)
            for name, process in group.items():
                process.communicate(b"\n")
                if not (work / name).exists():
                    failed.append(name)
                    continue
                results[name] = json.loads((work / name).read_text())
                (arguments.output / "serving.json").write_text(json.dumps(results, indent=2))
    for name in results:
        print(*_describe(name, results), sep="\n  ")
    if failed:
        raise SystemExit(f"{', '.join(failed)} failed; the logs are in {arguments.output}.")


if __name__ == "__main__":
    main()
