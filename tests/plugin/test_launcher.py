from types import SimpleNamespace

import pytest
import torch


@pytest.fixture
def launch(main_device):
    def pick(groups=1, **changes):
        tokens = torch.zeros(1, dtype=torch.int64)
        candidates = torch.tensor([5, 10, 9, 20], dtype=torch.int32)
        arguments = {"tokens": tokens, "candidates": candidates, "parts": 2, **changes}
        given = {name: value for name, value in arguments.items() if value is not ...}
        main_device.kernels["pick_candidate"].launch(groups, 16, **given)
        return int(tokens)

    return pick


def test_arguments_are_checked(launch):
    assert launch() == 20
    with pytest.raises(TypeError, match="'parts' is missing"):
        launch(parts=...)
    with pytest.raises(TypeError, match="'parts' is out of range"):
        launch(parts=2**31)
    with pytest.raises(TypeError, match="an argument that it does not have"):
        launch(part=1)
    elsewhere = SimpleNamespace(dtype=torch.int32, get_device=lambda: 0, device="xpu:0")
    with pytest.raises(TypeError, match="'candidates' is on the wrong device: xpu:0"):
        launch(candidates=elsewhere)


def test_addresses_may_exceed_the_signed_range(launch):
    high = SimpleNamespace(
        dtype=torch.int32, get_device=lambda: -1, data_ptr=lambda: 0xFFFF800000001000
    )
    assert launch(groups=0, candidates=high) == 0
