import pytest

from vllm_arc import envs
from vllm_arc.tuning import store


@pytest.fixture
def cache(tmp_path, monkeypatch, main_device):
    """A cache with no tuned plans. It shares the built kernels and the self-test's results."""
    (directory := tmp_path / "cache").mkdir()
    for name in ("cpu-kernels", "selftest", "traces"):
        (envs.cache_directory() / name).mkdir(parents=True, exist_ok=True)
        (directory / name).symlink_to(envs.cache_directory() / name)
    monkeypatch.setattr(envs, "cache_directory", lambda: directory)
    yield directory
    main_device.choices = {}


@pytest.fixture
def warnings(monkeypatch):
    found = []
    monkeypatch.setattr(store.logger, "warning", lambda text, *values: found.append(text % values))
    return found
