"""Runs the machine code that Intel's compiler makes, with no card.

See docs/contributing/simulator.md.
"""

import importlib
from typing import Any

try:
    native: Any = importlib.import_module(f"{__name__}._simulator")
except ModuleNotFoundError:
    raise ImportError("The simulator is not built. Run `make simulator`.") from None

Fault: type[Exception] = native.Fault
