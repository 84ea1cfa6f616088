"""The start-up check and host staging, with a thread for each rank."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from tests.plugin.stand_in import B580, Xpu
from tests.plugin.test_memory import IGPU
from tests.support.servers import free_port
from vllm_arc import device
from vllm_arc.device.xpu import XpuDevice
from vllm_arc.parallel import affinity, link_check, links
from vllm_arc.parallel.rendezvous import await_workers, roll_call


def on_ranks(size, action):
    store = dist.HashStore()

    def run(rank):
        return action(
            rank, lambda step, answer: roll_call(store, step, rank, range(size), answer, 2)
        )

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


class Faulty(links.SharedMemory):
    name = "the peer path"

    def __init__(self, fault, rank, exchange):
        super().__init__(rank, 2, lambda step, answer: exchange(f"peer {step}", answer))
        self.fault = fault

    def all_gather(self, out, x):
        if self.fault == "fails" and x.nbytes > 1 << 20:
            raise RuntimeError("zeMemOpenIpcHandle failed")
        if self.fault == "hangs":
            threading.Event().wait()
        super().all_gather(out, x)
        if self.fault == "flips" and self._rank == 1 and x.nbytes > 4:
            out.view(-1).view(torch.uint8)[12345] ^= 16


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (None, None),
        ("fails", "fails at 64 MiB: zeMemOpenIpcHandle"),
        ("hangs", "hangs at 4 B"),
        ("flips", "rank 1 it gives wrong bytes in an all-reduce of 1 MiB"),
    ],
)
def test_a_faulty_peer_path_means_host_staging(fault, said, monkeypatch):
    warnings = []
    monkeypatch.setattr(
        link_check.logger, "warning", lambda text, *values: warnings.append(text % values)
    )
    if fault == "hangs":
        monkeypatch.setattr(link_check, "SIZES", {"4 B": 4})
        monkeypatch.setenv("VLLM_ARC_RANK_TIMEOUT", "3")

    def choose(rank, exchange):
        peer, staged = (
            partial(Faulty, fault, rank, exchange),
            partial(links.SharedMemory, rank, 2, exchange),
        )
        return link_check.choose(rank, peer, staged, exchange).name

    assert on_ranks(2, choose) == [links.SharedMemory.name if fault else Faulty.name] * 2
    assert [said in warning for warning in warnings] == [True] * (2 if fault else 0)


def test_a_rank_that_never_joins_the_first_all_reduce_is_named(monkeypatch):
    monkeypatch.setenv("VLLM_ARC_RANK_TIMEOUT", "0.2")

    def choose(rank, exchange):
        peer = Faulty("hangs", rank, exchange)
        return rank or link_check.choose(rank, lambda: peer, None, exchange)

    with pytest.raises(RuntimeError, match="Rank 1 did not reach the check of the peer path"):
        on_ranks(2, choose)


def test_a_first_machine_that_never_starts_is_named(monkeypatch):
    monkeypatch.setenv("VLLM_ARC_RANK_TIMEOUT", "0.2")
    port = free_port()
    parallel = SimpleNamespace(
        world_size=2,
        world_size_across_dp=2,
        data_parallel_rank=0,
        nnodes=2,
        master_addr="127.0.0.1",
        master_port=port,
    )
    with pytest.raises(RuntimeError, match=f"Rank 0 did not reach the start at 127.0.0.1:{port}"):
        await_workers(parallel, 1, "")


def test_three_ranks_get_the_same_sums_through_shared_memory():
    torch.manual_seed(0)
    rounds = [torch.randn(3, n).bfloat16() for n in (1, 2**21 + 7, *torch.randint(1, 999, (200,)))]

    def reduce(rank, exchange):
        link, sums = links.SharedMemory(rank, 3, exchange), [torch.empty_like(x[0]) for x in rounds]
        for out, parts in zip(sums, rounds, strict=True):
            link.all_reduce(out, parts[rank])
        return torch.cat(sums)

    expected = torch.cat(rounds, 1).sum(0)
    assert all(torch.equal(sums, expected) for sums in on_ranks(3, reduce))


@pytest.mark.parametrize(
    ("gpus", "mask", "assigned", "expected"),
    [
        ((B580, B580), "2,3", None, ["2", "3"]),
        ((IGPU, B580, B580), None, None, ["1", "2"]),
        ((B580,) * 4, None, [3, 0], ["3", "0"]),
    ],
)
def test_each_worker_starts_with_its_own_card(gpus, mask, assigned, expected, monkeypatch):
    Xpu(*gpus)._install(monkeypatch.setattr)
    monkeypatch.setattr(device, "_current", XpuDevice())
    monkeypatch.setenv(affinity.MASK, mask) if mask else monkeypatch.delenv(
        affinity.MASK, raising=False
    )
    parallel = SimpleNamespace(assigned_physical_gpu_ids=assigned, world_size=2, local_world_size=2)
    for rank, card in enumerate(expected):
        with affinity.masking(parallel, rank, is_worker=True):
            assert os.environ[affinity.MASK] == card and affinity.own_index(parallel, rank) == 0
    assert os.environ.get(affinity.MASK) == mask
    parallel = SimpleNamespace(assigned_physical_gpu_ids=None, world_size=5, local_world_size=5)
    with pytest.raises(ValueError, match="at least 5 GPUs"), affinity.masking(parallel, 0, True):
        pass


def test_a_selector_that_names_cards_is_not_overridden(monkeypatch):
    monkeypatch.delenv(affinity.MASK, raising=False)
    monkeypatch.setenv("ONEAPI_DEVICE_SELECTOR", "level_zero:1")
    alone = SimpleNamespace(world_size=1, use_ray=False)
    with affinity.masking(alone, 0, is_worker=False):
        assert affinity.MASK not in os.environ
    with (
        pytest.raises(ValueError, match="unset ONEAPI_DEVICE_SELECTOR"),
        affinity.masking(alone, 0, True),
    ):
        pass
