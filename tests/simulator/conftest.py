import pytest

from tests.support import devices


@pytest.fixture(params=devices.SIMULATED)
def simulated(request):
    with devices.using(request.param) as device:
        yield device
