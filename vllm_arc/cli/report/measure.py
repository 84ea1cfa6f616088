"""Runs one of the report's measurements, in a process of its own, and prints it as JSON."""

import contextlib
import json
import sys

from vllm_arc import tuning
from vllm_arc.cli.report import kernel_speeds, microbenchmarks
from vllm_arc.device import current_device

_MEASUREMENTS = {
    "kernels": kernel_speeds.measure,
    "rates": microbenchmarks.measure,
    "tuning": tuning.summary,
}

if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        device = current_device()
        device.select(device.in_order_of_preference()[0])
        result = _MEASUREMENTS[sys.argv[1]]()
    print(json.dumps(result))
