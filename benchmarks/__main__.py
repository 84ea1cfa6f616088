"""Kernel benchmarks on an Intel GPU, an NVIDIA GPU or the CPU device, whichever comes first."""

import argparse
import re

from benchmarks import (
    attention,
    gated_delta,
    int4_row_sweep,
    launch_overhead,
    linear,
    mamba,
    mla,
    moe,
    packed_attention,
    report,
    sampler,
)
from benchmarks.cases import measure, measure_ceilings
from benchmarks.devices import choose_device
from benchmarks.output import add_output_argument
from vllm_arc.device import current_device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", default="", help="only names that match this pattern")
    add_output_argument(parser)
    parser.add_argument("--no-build", action="store_true", help="the NVIDIA kernels are built")
    arguments = parser.parse_args()
    choose_device(not arguments.no_build)
    families = linear, attention, mla, moe, gated_delta, mamba, packed_attention, sampler
    every = (case for family in families for case in family.cases())
    cases = [c for c in every if re.search(arguments.cases, c.name)]
    sweep, host = (re.search(arguments.cases, name) for name in ("cliffs", "launch"))
    if not (cases or sweep or host):
        raise SystemExit(f"No case matches {arguments.cases!r}.")

    card, ceilings = current_device().card.name, measure_ceilings()
    print(f"{card}: " + ", ".join(f"{value:.4g} {unit}" for unit, value in ceilings.items()))
    rows = []
    for case in cases:
        rows.append(measure(case, ceilings))
        print(report.describe(rows[-1]), flush=True)
    by_rows = int4_row_sweep.measure() if sweep and current_device().is_gpu else {}
    launches = launch_overhead.measure() if host and current_device().is_gpu else {}
    report.write(arguments.output, card, ceilings, rows, by_rows, launches)
    print(f"kernels.json and kernels.png are in {arguments.output}")


if __name__ == "__main__":
    main()
