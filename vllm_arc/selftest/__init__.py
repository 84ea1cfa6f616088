"""Runs the kernels against their references on this device. It is what stands between code that
has never met a card and silently wrong text."""
