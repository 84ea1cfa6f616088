"""Benchmarks. docs/manual/performance.md has the commands and the figures."""

# This applies the table of old names, which has rows for this package. It imports no torch.
import vllm_arc  # noqa: F401
