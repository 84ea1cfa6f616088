"""Writes one Markdown file to share: the doctor's findings, the self-test, microbenchmarks, and the
speeds of the kernels and of a model. It holds no user name, path or secret, and nothing is sent or
downloaded. Options after `--` go to the engine, as for `vllm serve`. The exit status is 1 if a
section failed; the file then says how."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from vllm_arc.cli.arguments import seconds, writable_file
from vllm_arc.cli.report import markdown
from vllm_arc.cli.report.privacy import Redactor
from vllm_arc.utils.atomic_write import write_whole

_OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "RAY_USAGE_STATS_ENABLED": "0"}
_TIMEOUT = 1800.0
# The shape of Llama-3.1-8B, which `make estimate` has a figure for and a 6 GiB card holds in int4.
_DEFAULT_MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
_DEFAULT_OPTIONS = ("--quantization", "sym_int4", "--load-format", "dummy", "--skip-tokenizer-init")


class SectionError(Exception):
    """A section has no result. The message may be private."""


def _model_on_disk(text: str) -> str:
    if not os.path.exists(text):
        from huggingface_hub import scan_cache_dir
        from huggingface_hub.errors import CacheNotFound

        try:
            cached = {repository.repo_id for repository in scan_cache_dir().repos}
        except CacheNotFound:
            cached = set()
        if text.partition(":")[0] not in cached:
            raise argparse.ArgumentTypeError(
                f"{text} is neither a path nor a downloaded model, and a report downloads nothing. "
                "Serve the model once first"
            )
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        type=_model_on_disk,
        help="a path or a downloaded model (default: an 8B shape with random int4 weights)",
    )
    parser.add_argument(
        "--output",
        type=writable_file,
        metavar="FILE",
        help="default: vllm-arc-report-DATE-TIME.md in this directory",
    )
    parser.add_argument(
        "--skip", nargs="+", choices=markdown.SECTIONS, default=[], help="sections to leave out"
    )
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=_TIMEOUT,
        metavar="SECONDS",
        help=f"for each section (default: {_TIMEOUT:g})",
    )
    parser.set_defaults(takes_options=True)


def run_section(command: Sequence[str], timeout: float) -> Any:
    """Returns the JSON that `python -m command` prints.

    A process of its own may crash or hang in the driver, and the report still says so.
    """
    with subprocess.Popen(
        [sys.executable, "-m", *command],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | _OFFLINE,
        errors="replace",
        start_new_session=True,
    ) as child:
        try:
            output, log = child.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            raise SectionError(f"It had not finished after {timeout:g} seconds.") from None
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
    try:
        return json.loads(output)
    except ValueError:
        status = child.returncode
        ending = f"signal {-status}" if status < 0 else f"status {status}"
        last_line = log.strip().rpartition("\n")[2]
        raise SectionError(f"It ended with {ending}. {last_line}".strip()) from None


def _redacted(rows: list[dict[str, Any]], redact: Callable[[str], str], *fields: str) -> Any:
    return [row | {name: redact(row[name]) for name in fields if row[name]} for row in rows]


def _measure(name: str, arguments: argparse.Namespace, redact: Redactor) -> Any:
    """Returns a section's result, with everything private removed from its free text."""

    def command(*words: str) -> Any:
        return run_section(["vllm_arc.cli", words[0], "--json", *words[1:]], arguments.timeout)

    if name == "doctor":
        result = command("doctor")
        del result["cards"]  # the findings describe them
        return result | {
            "linux": redact(result["linux"]),
            "findings": _redacted(result["findings"], redact, "message", "fix"),
        }
    if name == "selftest":
        result = command("selftest")
        return result | {"checks": _redacted(result["checks"], redact, "problem")}
    if name != "model":
        return run_section([f"{__name__}.measure", name], arguments.timeout)
    if arguments.model:
        result = command("bench", arguments.model, "--", *arguments.options)
        return result | {"model": redact.model, "options": redact.options}
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "config.json").write_text(json.dumps(_DEFAULT_MODEL))
        result = command("bench", directory, "--", *_DEFAULT_OPTIONS, *arguments.options)
    model = "Llama-3.1-8B's shape, with random weights in sym_int4"
    return result | {"model": model, "options": redact.options}


def run(arguments: argparse.Namespace) -> int:
    path = arguments.output or Path(time.strftime("vllm-arc-report-%Y%m%d-%H%M%S.md"))
    redact = Redactor(arguments.model, arguments.options)
    results: dict[str, Any] = {}
    problems = dict.fromkeys(arguments.skip, "This section was skipped.")
    if not arguments.model and os.environ.get("VLLM_ARC_DEVICE", "").strip().lower() == "cpu":
        problems["model"] = "No model was named, and the default is too large for the CPU device."
    passed = True
    for name, (title, _) in markdown.SECTIONS.items():
        try:
            write_whole(path, markdown.render(results, problems))
        except OSError as error:
            print(f"vllm-arc: {error}. Name another file with --output.", file=sys.stderr)
            return 1
        if name not in problems:
            print(f"{title}...", file=sys.stderr)
            try:
                results[name] = result = _measure(name, arguments, redact)
                passed &= isinstance(result, list) or result.get("passed", True)
            except SectionError as error:
                print(error, file=sys.stderr)
                problems[name], passed = redact(str(error)), False
    write_whole(path, markdown.render(results, problems))
    if arguments.json:
        print(json.dumps({"passed": passed, **results, "problems": problems}, indent=2))
    print(f"The report is in {path}. Nothing was sent.", file=sys.stderr)
    return 0 if passed else 1
