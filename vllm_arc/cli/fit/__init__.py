"""Estimates which formats of a model fit a card, with what context and at what speed, and prints a
command that serves it. It reads no weights and needs no card. Options after `--` are those of
`vllm serve`, and are kept. The exit status is 1 if the model or the context does not fit."""

import argparse
import json
import math
import os
import re
import sys
from dataclasses import replace

from vllm_arc.cli.fit import text
from vllm_arc.cli.output import output_to_stderr
from vllm_arc.device import sysfs
from vllm_arc.device.cards import DISCRETE, Card

_GIB = 1 << 30
_CARDS = {card.name.split()[-1].lower(): card for card in DISCRETE.values()}
_A770_GIB = 16  # the larger of its two sizes
DESKTOP_GIB = 1.5


def _card(name: str) -> Card:
    key = re.sub(r"intel|arc|pro|graphics|\(\w+\)|[\s_-]", "", name.lower())
    if key not in _CARDS:
        raise argparse.ArgumentTypeError(
            f"{name!r} is not one of {', '.join(_CARDS)}. For another GPU, give its --memory"
        )
    return _CARDS[key]


def _tokens(given: str) -> int:
    match = re.fullmatch(r"([1-9]\d*)(k?)", re.sub(r"[,_](?=\d{3}\b)", "", given.strip().lower()))
    if not match:
        raise argparse.ArgumentTypeError(f"{given!r} is not a number of tokens, as 32768 or 32k")
    return int(match[1]) * (1024 if match[2] else 1)


def _gib(given: str) -> float:
    try:
        if 0 <= (value := float(re.sub(r"gi?b?$", "", given.strip().lower()))) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{given!r} is not a number of GiB, as 12 or 1.5")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a Hugging Face name, a directory, a config.json or a GGUF file")
    add("--card", type=_card, help=f"{', '.join(_CARDS)} (default: this machine's)")
    add("--cards", type=int, choices=range(1, 17), metavar="N", help="how many of them (1)")
    add("--context", type=_tokens, metavar="N", help="the context to keep, as 32768 or 32k")
    add("--memory", type=_gib, metavar="GIB", help="the card's memory, if not the usual size")
    add(
        "--reserve",
        type=_gib,
        default=DESKTOP_GIB,
        metavar="GIB",
        help="what a desktop or another server holds of it (%(default)s)",
    )
    parser.epilog = "example: vllm-arc fit Qwen/Qwen3-8B --card b580 --context 32k"
    parser.set_defaults(takes_options=True, refuse=parser.error)


def _chosen_card(arguments: argparse.Namespace) -> Card:
    """Returns the card that is named, or else this machine's largest, with its memory filled in."""
    card = arguments.card
    if card is None and arguments.memory:
        card = Card(f"GPU of {arguments.memory:g} GiB", "generic", 1, 1)
    elif card is None:
        # Where the PCI id leaves the size open, a resized BAR spans the whole memory.
        own = [
            replace(gpu.card, memory=8 * _GIB) if gpu.bar_bytes == 8 * _GIB else gpu.card
            for gpu in sysfs.intel_gpus()
            if gpu.card and not gpu.card.memory
        ]
        own += [gpu.card for gpu in sysfs.intel_gpus() if gpu.card and gpu.card.memory]
        if not own:
            arguments.refuse("no Arc card was found here, so give --card or --memory")
        card = max(own, key=lambda one: one.memory or _A770_GIB * _GIB)
    return replace(
        card, memory=int((arguments.memory or 0) * _GIB) or card.memory or _A770_GIB * _GIB
    )


def run(arguments: argparse.Namespace) -> int:
    card = _chosen_card(arguments)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")  # what goes wrong is raised too
    try:
        with output_to_stderr():
            from vllm_arc.cli.fit.planned_card import planning_for

            with planning_for(card, arguments.reserve):
                from vllm_arc.cli.fit.plan import plan

                found = plan(arguments.model, arguments.options, arguments.cards, arguments.context)
    except (ValueError, OSError) as error:
        print(f"vllm-arc: {error}", file=sys.stderr)
        return 1
    print(json.dumps(found, indent=2) if arguments.json else text.describe(found))
    return 0 if found["fits"] else 1
