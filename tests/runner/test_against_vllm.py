import os
import subprocess
import sys

import pytest
import torch

from tests.runner import cases
from tests.support import devices
from tests.support.memory import GuardedMemory
from vllm_arc.device.cards import DISCRETE
from vllm_arc.ops import reference
from vllm_arc.ops.attention import RaggedBatch, Scoring, ragged_paged_attention
from vllm_arc.ops.kv_cache_formats import KVCacheFormat, slot_bytes
from vllm_arc.ops.qk_norm_rope import transform_queries, write_packed
from vllm_arc.patches.worker import prepare_worker


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    # With no visible GPU, vLLM accepts a Triton that has no driver.
    environment = {**os.environ, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    results = tmp_path_factory.mktemp("upstream") / "results.pt"
    subprocess.run([sys.executable, "-m", cases.__name__, results], env=environment, check=True)
    return torch.load(results)


@pytest.mark.parametrize("name", cases.CASES)
@pytest.mark.parametrize("planned_for", ["this device", "a B580", *devices.SIMULATED])
def test_agrees_with_vllm(name, planned_for, upstream, main_device, monkeypatch):
    prepare_worker(main_device)
    if planned_for == "a B580":
        _ = main_device.manifest  # chosen for the real device
        monkeypatch.setattr(main_device, "card", DISCRETE[0xE20B])
    runs_on = planned_for if planned_for in devices.SIMULATED else devices.MAIN
    for seed in cases.SEEDS:
        with devices.using(runs_on), GuardedMemory() as memory:
            actual = cases.run(name, seed)
        memory.check()
        torch.testing.assert_close(actual, upstream[name, seed])


def test_nans_are_counted(main_device):
    prepare_worker(main_device)
    values = cases.logits()
    values[2, :7] = torch.nan
    assert cases.runner("metrics.logits").get_num_nans(values).tolist() == [0, 0, 7, 0]


@pytest.mark.parametrize("name", cases.TURBOQUANT)
def test_turboquant_agrees_with_vllms(name, upstream, main_device):
    from vllm.model_executor.layers.quantization.turboquant.config import TurboQuantConfig

    queries, keys, values, slots, table, lengths = cases.turboquant_problem()
    kv_format, size = KVCacheFormat(name, 64), slot_bytes(name, 64)
    assert size == TurboQuantConfig.from_cache_dtype(name, 64).slot_size_aligned
    cache, ours = keys.new_empty((2, 1, 16, size), dtype=torch.uint8), torch.empty_like(queries)
    batch, scoring = RaggedBatch(lengths, cases.ints([0, 1]), table, 1), Scoring(1 / 8)
    write_packed(cache, keys, values, slots, kv_format)
    ragged_paged_attention(
        ours, transform_queries(cache, queries, kv_format), cache, batch, scoring, None, kv_format
    )
    exact = reference.ragged_paged_attention(
        queries, torch.cat([keys, values], -1).view(2, 1, 16, 128), batch, scoring
    )
    difference, error = ((x.cpu().float() - upstream[name]).norm() for x in (ours, exact))
    assert difference < error / 4
