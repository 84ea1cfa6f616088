import os
import subprocess
import sys

import pytest
import torch

from tests.runner import cases
from tests.support.memory import GuardedMemory
from vllm_arc import compat
from vllm_arc.device.cards import DISCRETE


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    # With no visible GPU, vLLM accepts a Triton that has no driver.
    environment = {**os.environ, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    results = tmp_path_factory.mktemp("upstream") / "results.pt"
    subprocess.run([sys.executable, "-m", cases.__name__, results], env=environment, check=True)
    return torch.load(results)


@pytest.mark.parametrize("name", cases.CASES)
@pytest.mark.parametrize("planned_for", ["this device", "a B580"])
def test_agrees_with_vllm(name, planned_for, upstream, main_device, monkeypatch):
    compat.prepare_worker(main_device)
    if planned_for == "a B580":
        _ = main_device.manifest  # chosen for the real device
        monkeypatch.setattr(main_device, "card", DISCRETE[0xE20B])
    for seed in cases.SEEDS:
        with GuardedMemory() as memory:
            actual = cases.run(name, seed)
        memory.check()
        torch.testing.assert_close(actual, upstream[name, seed])


def test_nans_are_counted(main_device):
    compat.prepare_worker(main_device)
    values = cases.logits()
    values[2, :7] = torch.nan
    assert cases.runner("metrics.logits").get_num_nans(values).tolist() == [0, 0, 7, 0]
