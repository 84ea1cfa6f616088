"""The CPU device compiles a kernel once, and is right whatever its cache holds."""

import gzip
from dataclasses import replace

import pytest
import torch

from vllm_arc.device.cpu import CpuDevice


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    return tmp_path / "arc" / "cpu-kernels"


def launch_one(device=None):
    """Loads a kernel on a new device, as a new process does, and launches it."""
    owners, depths = torch.zeros(1, dtype=torch.int64), torch.zeros(1, dtype=torch.int32)
    batch = {"idx_mapping": torch.tensor([20]), "cu_logits": torch.arange(2, dtype=torch.int32)}
    kernel = (device or CpuDevice("generic")).kernels["expand_rows"]
    kernel.launch(1, 16, owners=owners, depths=depths, requests=1, **batch)
    return int(owners)


def test_a_kernel_is_compiled_once_for_each_cpu(cache, monkeypatch):
    assert launch_one() == 20
    with monkeypatch.context() as patch:
        patch.delattr("vllm_arc.utils.atomic_write.write_whole")
        assert launch_one() == 20
    other = CpuDevice("generic")
    other.card = replace(other.card, name="another CPU")
    assert launch_one(other) == 20 and len([*cache.iterdir()]) == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"",
        lambda whole: whole[: len(whole) // 2],
        lambda whole: whole[:900] + bytes([whole[900] ^ 1]) + whole[901:],
        lambda whole: gzip.compress(b"not a binary"),
    ],
    ids=["empty", "cut short", "a flipped bit", "another format"],
)
def test_a_damaged_file_is_replaced(damage, cache):
    launch_one()
    (path,) = cache.iterdir()
    path.write_bytes(damaged := damage(path.read_bytes()))
    assert launch_one() == 20 and path.read_bytes() != damaged


def test_a_cache_that_cannot_be_written(cache):
    cache.parent.write_text("a file, where the directory should be")
    assert launch_one() == 20
