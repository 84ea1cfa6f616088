"""Estimates how long Arc's machine code takes, on a cycle model.

See docs/contributing/simulator.md.
"""
