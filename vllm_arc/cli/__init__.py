"""The `vllm-arc` command.

A subcommand is a module of this package, with `add_arguments(parser)` and `run(arguments)`, which
returns the exit status. Its docstring is its help, and it is given `--json`. If it sets
`takes_options`, what follows `--` arrives as `arguments.options`.

Only the named subcommand is imported, so that `doctor` works where torch does not.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence
from importlib import metadata

from vllm_arc.device.errors import DeviceError

COMMANDS = {
    "doctor": "check the cards, the driver and the installation, and say how to fix them",
    "fit": "say which formats of a model fit a card, and print a command that serves it",
    "quantize": "quantize a 16-bit checkpoint once, and save the result",
    "selftest": "run every kernel family against its reference on this device",
    "bench": "measure a model's latency, speed and memory",
    "report": "write a file to share, of this card's checks and speeds",
    "tune": "find the fastest plans for a model on this card, and store them for serving",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the subcommand that `argv` names, and returns the exit status."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser("vllm-arc", description="Tools for vLLM on Intel Arc GPUs.")
    version = next((x.version for x in metadata.distributions(name="vllm-arc")), "not installed")
    parser.add_argument("--version", action="version", version=version)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    named = next((word for word in argv if not word.startswith("-")), None)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary)
        if name == named:
            module = importlib.import_module(f"{__name__}.{name}")
            subparser.description = module.__doc__
            subparser.add_argument("--json", action="store_true", help="print JSON, not text")
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    end = argv.index("--") if "--" in argv else len(argv)
    arguments = parser.parse_args(argv[:end])
    arguments.options = argv[end + 1 :]
    if arguments.options and not getattr(arguments, "takes_options", False):
        parser.error(f"{named} takes nothing after --")
    try:
        return arguments.run(arguments)
    except DeviceError as error:
        print(f"vllm-arc: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
