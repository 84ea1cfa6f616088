"""Runs the `vllm-arc` command as `python -m vllm_arc.cli`."""

import sys

from vllm_arc.cli import main

if __name__ == "__main__":
    sys.exit(main())
