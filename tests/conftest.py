import gc
import os
from pathlib import Path
from unittest import mock

import psutil
import pytest

from tests.support import devices
from vllm_arc.device import use_device

os.environ.update(
    VLLM_CACHE_ROOT=str(Path(__file__).resolve().parents[1] / "build" / "test-cache"),
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    RAY_USAGE_STATS_ENABLED="0",
    VLLM_ARC_DEVICE="cpu",
    GLOO_SOCKET_IFNAME="lo",
    USE_HUB_KERNELS="0",  # the oracle is plain Transformers
)
# Imports and Dynamo make millions of objects that live on, and the default is to look every 700.
gc.set_threshold(100_000)
# vLLM fixes its platform when it is first imported.
use_device(devices.get(devices.MAIN))

CORES = len(os.sched_getaffinity(0))
WORKER_BYTES = 5 << 30  # with a server or two ranks as its children
MAX_WORKERS = 8  # beyond that, the longest file sets the time


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return max(min(CORES, psutil.virtual_memory().total // WORKER_BYTES, MAX_WORKERS), 1)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    """Shares the cores among the workers. OpenMP's threads spin while they wait for each other, so
    a worker whose threads compete for a core takes about twice the CPU time."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(CORES // len(specs), 1)))


def pytest_configure(config):
    if devices.REHEARSING and config.option.markexpr == "not slow":
        config.option.markexpr = ""  # on a GPU they take little time


@pytest.fixture(scope="session", autouse=True)
def models_are_inspected_in_this_process():
    """vLLM starts a process for each new architecture, which takes longer than most tests."""
    from vllm.model_executor.models import registry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())
        yield


@pytest.fixture(scope="module", autouse=True)
def imports_are_hidden_from_the_collector():
    """Each collection would walk them for a second. Earlier files have imported more, so each file
    freezes them anew. vLLM would unfreeze them when an engine stops."""
    gc.collect()
    gc.freeze()
    with mock.patch("gc.freeze"), mock.patch("gc.unfreeze"):
        yield


@pytest.fixture(scope="module", autouse=True)
def the_log_level_outlives_no_file():
    """Commands such as `fit` lower it for their process, which a test shares with later files."""
    before = os.environ.get("VLLM_LOGGING_LEVEL")
    yield
    if before is None and os.environ.pop("VLLM_LOGGING_LEVEL", None):
        from vllm.config import LoggingConfig
        from vllm.logger import configure_logging

        configure_logging(LoggingConfig())


@pytest.fixture(scope="module")
def main_device():
    with devices.using(devices.MAIN) as device:
        yield device


@pytest.fixture(scope="module", params=devices.ALL)
def each_device(request):
    with devices.using(request.param) as device:
        yield device
