"""Runs the kernels against their references on this device, so that a kernel that is wrong on this
card and driver is found before it produces text."""
