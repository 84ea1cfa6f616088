"""Small problems for each family of kernels. Each yields pairs of a result and its reference.

Operands are made on the host and references are computed there, so nothing under test has a part
in its own oracle. Sizes end in the middle of tiles and pages.
"""
