"""The fusion of an all-reduce with its norm, on a link of one rank."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.memory import random
from vllm_arc.layers.collectives import AllReduceOp
from vllm_arc.layers.norm import RMSNormOp
from vllm_arc.parallel.communicator import ArcCommunicator
from vllm_arc.parallel.links import SharedMemory
from vllm_arc.parallel.staging import StagingKernels

FUSED = "all-reduce + RMSNorm"


@pytest.fixture
def check(check_fusion):
    def run(function, link=StagingKernels, width=64):
        communicator = ArcCommunicator.__new__(ArcCommunicator)
        communicator.link = link(0, 1, lambda step, answer: [answer])
        norm = RMSNormOp(random(width, dtype=torch.float16), 1e-5, 0.0)
        fired, launches = check_fusion(
            function,
            lambda tokens: [random(tokens, width, dtype=torch.float16) for _ in range(2)],
            reduce=AllReduceOp(communicator),
            norm=norm,
        )
        return SimpleNamespace(fused=fired.get(FUSED, 0), launches=launches)

    return run


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x, y: m.norm(m.reduce(x), y),
        lambda m, x, y: (m.norm(total := y + m.reduce(x)), total),
        lambda m, x, y: m.norm(m.reduce(x)),
    ],
    ids=["vllm", "transformers", "no residual"],
)
def test_the_norm_takes_no_launch(check, function):
    result = check(function)
    assert (result.fused, result.launches) == (1, ["publish_slot", "sum_slots_f16"])


def test_what_stays_apart(check):
    assert not check(lambda m, x, y: (m.norm(total := m.reduce(x)), total + y)).fused
    assert not check(lambda m, x, y: m.norm(m.reduce(x), y), link=SharedMemory).fused
    assert check(lambda m, x, y: m.norm(m.reduce(x), y), width=60).launches[-1] == "rms_norm_f16_1"

    def interleaved(m, x, y):
        first, second = m.reduce(x), m.reduce(y)
        return m.norm(first), second

    assert not check(interleaved).fused
