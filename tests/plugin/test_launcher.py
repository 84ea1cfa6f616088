from types import SimpleNamespace

import pytest
import torch


@pytest.fixture
def launch(main_device):
    def expand(groups=1, **changes):
        owners = torch.zeros(1, dtype=torch.int64)
        arguments = {
            "owners": owners,
            "depths": torch.zeros(1, dtype=torch.int32),
            "idx_mapping": torch.tensor([20]),
            "cu_logits": torch.tensor([0, 1], dtype=torch.int32),
            "requests": 1,
            **changes,
        }
        given = {name: value for name, value in arguments.items() if value is not ...}
        main_device.kernels["expand_rows"].launch(groups, 16, **given)
        return int(owners)

    return expand


def test_arguments_are_checked(launch):
    assert launch() == 20
    with pytest.raises(TypeError, match="'requests' is missing"):
        launch(requests=...)
    with pytest.raises(TypeError, match="'requests' is out of range"):
        launch(requests=2**31)
    with pytest.raises(TypeError, match="an argument that it does not have"):
        launch(request=1)
    elsewhere = SimpleNamespace(dtype=torch.int32, get_device=lambda: 0, device="xpu:0")
    with pytest.raises(TypeError, match="'cu_logits' is on the wrong device: xpu:0"):
        launch(cu_logits=elsewhere)


def test_addresses_may_exceed_the_signed_range(launch):
    high = SimpleNamespace(
        dtype=torch.int32, get_device=lambda: -1, data_ptr=lambda: 0xFFFF800000001000
    )
    assert launch(groups=0, cu_logits=high) == 0
