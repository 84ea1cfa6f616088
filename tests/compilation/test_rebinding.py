import inspect
import pkgutil

import pytest

from vllm_arc.layers.rebinding import Rebinding


@pytest.mark.parametrize("name", sorted({name for one in Rebinding for name in one.reimplements}))
def test_each_reimplemented_method_exists_in_vllm(name):
    assert inspect.isfunction(pkgutil.resolve_name(name))
