"""Marks single cases of a parametrized test as slow, which leaves them to `make test-slow`."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def cases(names, slow_ones):
    """Returns the keys of a table of cases as parameters, with `slow_ones` marked."""
    assert set(slow_ones) <= set(names)
    return [slow(name) if name in slow_ones else name for name in names]
