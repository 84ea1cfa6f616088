import pytest
import torch

from tests.kernels import test_sampling, test_speculation
from tests.runner import cases
from tests.support.memory import GuardedMemory
from vllm_arc.patches.worker import prepare_worker
from vllm_arc.selftest import checks


@pytest.mark.slow
def test_every_shipped_kernel_is_executed(simulated):
    """The model's kernels by the full self-test, and the runner's by the cases of their tests."""
    simulated.executed.clear()
    assert [result for result in map(checks.run, checks.checks()) if result.problem] == []

    prepare_worker(simulated)
    with GuardedMemory() as memory:
        for name in cases.CASES:  # tests/runner compares their results with vLLM's
            cases.run(name, seed=0)
        for name, test in vars(test_speculation).items():
            if name == "test_feed_draft":
                test(advance=True)
            elif name.startswith("test_"):
                test()
        test_sampling.test_nans_are_counted(9003, torch.float32)
    memory.check()
    assert set(simulated.manifest.kernels) - simulated.executed == set()
