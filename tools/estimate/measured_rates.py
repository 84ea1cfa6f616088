"""Turns the microbenchmarks of a `vllm-arc report` into rates of the cycle model."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tools.estimate import rates
from tools.estimate.device import EstimatingDevice
from tools.estimate.launches import seconds
from tools.simulator.cards import CARDS, SimulatedCard
from vllm_arc.cli.report import microbenchmarks

_NEEDED = (*microbenchmarks.MICROBENCHMARKS, "launch_time", "library_rate")
_FEW_STEPS = 64  # enough for a chase to have visited every line of its L1 chain


def read(path: Path) -> tuple[str, dict[str, float]]:
    """Returns the simulated card that a report is about, and its figures by name."""
    block = re.search(r'\{\s*"version"', text := path.read_text("utf-8-sig", "replace"))
    try:
        if not block:
            raise ValueError("it has no microbenchmarks")
        found: dict[str, Any] = json.JSONDecoder().raw_decode(text, block.start())[0]
        if found["version"] != microbenchmarks.VERSION:
            raise ValueError(f"its microbenchmarks have the unknown version {found['version']}")
        figures = {name: float(found["rates"][name]["value"]) for name in _NEEDED}
        if not all(0 < value < math.inf for value in figures.values()):
            raise ValueError("a figure is not a positive number")
        measured = found["kernels"], found["cores"], found["rated_bandwidth"]
        for card in CARDS.values():
            if measured == (card.card.target, card.card.cores, card.card.bandwidth):
                return card.name, figures
        about = f"{found['card']} with the {found['kernels']} kernels"
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a whole report of `vllm-arc report`: {cause}") from None
    raise ValueError(f"{path} is about {about}. The simulated cards are {', '.join(CARDS)}")


def modelled(device: EstimatingDevice, name: str, steps: int = _FEW_STEPS) -> rates.Range:
    """Returns the figure that the cycle model expects of a microbenchmark.

    It is that of `steps` steps after as many others, which fill the caches.
    """
    one, times = microbenchmarks.MICROBENCHMARKS[name], []
    probe = one.prepare()
    for length in (steps, 2 * steps):
        with device.estimating() as launches:
            probe.run(length)
        times.append(seconds(launches))
    steady = ((long - short) / steps for short, long in zip(*times, strict=True))
    return rates.Range(*(one.figure(probe, step) for step in steady))


def _loop_cycles(device: EstimatingDevice, name: str) -> float:
    """Returns the cycles that a chase spends on each load's address, rather than on the load."""
    card = device.simulated
    cycles = 1e-9 * modelled(device, name).optimistic * rates.CARD["clock"].of(card, "optimistic")
    return cycles - rates.CORE[name].of(card, "optimistic")


def _throughputs(card: SimulatedCard, figures: Mapping[str, float]) -> dict[str, float]:
    engines, lanes = card.engines_per_core * card.card.cores, card.register_bytes // 4
    # An engine starts one register of multiply-adds in a cycle, which gives the clock.
    clock = 1e12 * figures["vector_rate"] / (2 * lanes * engines)
    tile_row = 2 * 16 * lanes * engines * clock / 1e12
    return {
        "clock": clock,
        "dpas_row_cycles": tile_row / figures["tile_rate"],
        "dpas_least_cycles": tile_row / figures["row_tile_rate"],
        "l1_bytes": 1e9 * figures["l1_bandwidth"] / clock / card.card.cores,
        "l2_bytes": 1e9 * figures["l2_bandwidth"] / clock / card.card.cores,
        "dram_share": 1e9 * figures["dram_bandwidth"] / rates.rated_bandwidth(card),
        "library_share": figures["library_rate"] / figures["tile_rate"],
    }


def derive(card: str, figures: Mapping[str, float]) -> dict[str, float]:
    """Returns the model's rates, by their names in rates.py, for a report's figures."""
    device = EstimatingDevice(card)
    found = _throughputs(device.simulated, figures)
    with device.in_use():
        local, cached = (_loop_cycles(device, name) for name in ("local_latency", "l1_latency"))
        with device.estimating() as launches:
            microbenchmarks.tiny_kernel()()
    for name in ("local_latency", "l1_latency", "l2_latency", "dram_latency"):
        loop = local if name == "local_latency" else cached
        found[name] = max(1e-9 * figures[name] * found["clock"] - loop, 1)
    running = seconds(launches).optimistic - rates.CARD["launch_gap"].of(CARDS[card], "optimistic")
    return found | {"launch_gap": max(1e-9 * figures["launch_time"] - running, 0)}
