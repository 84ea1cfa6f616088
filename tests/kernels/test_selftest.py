import contextlib

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.support.launches import launches
from vllm_arc.selftest import checks


def test_right_kernels_pass(each_device):
    """All of it on a GPU. Elsewhere, building every variant takes minutes."""
    chosen = (
        checks.checks()
        if each_device.is_gpu
        else [c for c in checks.checks((torch.float16,), 64, hybrid=True) if c.quick]
    )
    for check in chosen:
        # The tensors of a launch list share their memory, and so would overwrite the guards.
        with _disable_current_modes() if check.family == "graphs" else contextlib.nullcontext():
            assert not checks.run(check).problem, check.name


@pytest.mark.slow_if_simulated
@pytest.mark.usefixtures("gpu_sized_groups")
def test_the_full_form_reaches_every_kernel_of_the_model(each_device):
    with launches(dry=True) as names:
        for check in checks.checks():
            if check.family != "graphs":
                checks.run(check)
    built = {k.name for k in each_device.manifest.kernels.values() if k.family != "runner"}
    assert built <= set(names)


def test_an_alternative_tiling_is_checked_in_place_of_its_default(each_device):
    default = "gemv_int4_f16_g128_1"
    name = each_device.manifest.alternatives(default)[0]
    (check,) = checks.for_kernels({name}, torch.float16)
    with launches() as names:
        assert not checks.run(check).problem
    assert name in names and default not in names
    assert name not in each_device.row_variants("gemv_int4_f16_g128")
