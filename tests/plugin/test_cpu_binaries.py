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


def pick(device=None):
    """Loads a kernel on a new device, as a new process does, and launches it."""
    tokens = torch.zeros(1, dtype=torch.int64)
    candidates = torch.tensor([5, 10, 9, 20], dtype=torch.int32)
    kernel = (device or CpuDevice("generic")).kernels["pick_candidate"]
    kernel.launch(1, 16, tokens=tokens, candidates=candidates, parts=2)
    return int(tokens)


def test_a_kernel_is_compiled_once_for_each_cpu(cache, monkeypatch):
    assert pick() == 20
    with monkeypatch.context() as patch:
        patch.delattr("vllm_arc.utils.atomic_write.write_whole")
        assert pick() == 20
    other = CpuDevice("generic")
    other.card = replace(other.card, name="another CPU")
    assert pick(other) == 20 and len([*cache.iterdir()]) == 2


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
    pick()
    (path,) = cache.iterdir()
    path.write_bytes(damaged := damage(path.read_bytes()))
    assert pick() == 20 and path.read_bytes() != damaged


def test_a_cache_that_cannot_be_written(cache):
    cache.parent.write_text("a file, where the directory should be")
    assert pick() == 20
