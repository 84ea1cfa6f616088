"""Benchmarks. docs/manual/performance.md has the commands and the figures."""
