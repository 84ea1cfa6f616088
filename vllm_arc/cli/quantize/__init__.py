"""Quantizes a 16-bit checkpoint as --quantization would while loading, and saves the result as a
compressed-tensors checkpoint. OUT must not exist, and appears only once it is whole. The exit
status is 1 if the model is refused or the checkpoint cannot be written."""

import argparse
import json
import os
import shlex
import sys
from pathlib import Path

from vllm_arc.cli.output import output_to_stderr
from vllm_arc.utils.atomic_write import whole_directory

SCHEMES = ("sym_int4", "sym_int8", "fp8")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a Hugging Face name or a directory")
    add("out", type=Path, help="the directory to create")
    add("--scheme", choices=SCHEMES, default=SCHEMES[0], help="(default: %(default)s)")
    add("--dtype", choices=("bfloat16", "float16"), help="what it is served in (default: its own)")
    add("--revision", help="a branch, tag or commit on Hugging Face")
    parser.epilog = "example: vllm-arc quantize Qwen/Qwen3-8B qwen3-8b-int4"


def run(arguments: argparse.Namespace) -> int:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    out = arguments.out.expanduser()
    try:
        with output_to_stderr(), whole_directory(out) as directory:
            from vllm_arc.device import current_device

            current_device()  # says at once if there is no card
            from vllm_arc.cli.quantize.convert import convert

            settings = arguments.scheme, arguments.dtype, arguments.revision
            result = convert(arguments.model, directory, *settings)
    except (ValueError, OSError) as error:
        print(f"vllm-arc: {str(error).rstrip('.')}. Nothing was written.", file=sys.stderr)
        return 1
    if arguments.json:
        head = {"model": arguments.model, "out": str(out), "scheme": arguments.scheme}
        print(json.dumps(head | result, indent=2))
    else:
        print(
            f"{out} has {result['quantized_matrices']:,} matrices in {arguments.scheme}, and takes "
            f"{result['bytes'] / 2**30:.2f} GiB where the original takes "
            f"{result['original_bytes'] / 2**30:.2f}. For a command that serves it, run:\n\n"
            f"  vllm-arc fit {shlex.quote(str(out.absolute()))}"
        )
    return 0
