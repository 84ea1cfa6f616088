"""The check of a link and both kinds of host staging, with a thread for each rank."""

import gc
import os
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.parallel.faults import Faulty, on_ranks, open_copies
from tests.plugin.stand_in import B580, Xpu
from tests.plugin.test_memory import IGPU
from tests.support.servers import free_port
from vllm_arc import device
from vllm_arc.device.xpu import XpuDevice
from vllm_arc.ops import norm, reference
from vllm_arc.ops.staging import Norm
from vllm_arc.parallel import affinity, communicator, link_check, links
from vllm_arc.parallel.link_check import Workload
from vllm_arc.parallel.rendezvous import await_workers
from vllm_arc.parallel.selection import open_kernels

SMALL = Workload(torch.float16, largest=1 << 17, rounds=50)
both_kinds = pytest.mark.parametrize(
    "opened", [open_copies, open_kernels], ids=["copies", "kernels"]
)


def choose(fault, group, workload=SMALL):
    peer, staged = partial(Faulty, fault, group), partial(open_copies, group)
    return link_check.choose(group.rank, peer, staged, group.exchange, workload).name


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (None, None),
        ("cannot open", "rank 1 it cannot be opened: libccl.so.1 is missing"),
        ("fails", "rank 1 it fails at 320 KiB: zeMemOpenIpcHandle"),
        ("flips", "rank 1 it gives wrong values in an all-reduce 50 of 50 times at 10 KiB"),
        ("is sometimes stale", "of 50 times at 10 KiB"),
    ],
)
def test_a_faulty_peer_path_means_host_staging(fault, said, monkeypatch):
    warnings = []
    monkeypatch.setattr(
        link_check.logger, "warning", lambda text, *values: warnings.append(text % values)
    )
    expected = links.SharedMemory.name if fault else Faulty.name
    assert on_ranks(2, partial(choose, fault)) == [expected] * 2
    assert [said in warning for warning in warnings] == [True] * (2 if fault else 0)


def test_nothing_follows_a_link_that_hangs_in_the_engine(monkeypatch):
    monkeypatch.setenv("VLLM_ARC_RANK_TIMEOUT", "1")
    opened = []

    def attempt(group):
        opened.append(link := Faulty("hangs", group))
        link_check.choose(group.rank, lambda: link, None, group.exchange, SMALL)

    with pytest.raises(RuntimeError, match=r"it hangs.*Start again"):
        on_ranks(2, attempt)
    opened[0].interrupt()


def test_a_rank_that_never_joins_the_check_is_named(monkeypatch):
    monkeypatch.setenv("VLLM_ARC_RANK_TIMEOUT", "0.2")

    def attempt(group):
        return group.rank or link_check.choose(0, lambda: None, None, group.exchange)

    with pytest.raises(RuntimeError, match="Rank 1 did not reach the opening of a link"):
        on_ranks(2, attempt)


def test_the_sizes_cover_the_largest_step():
    assert list(Workload(largest=(5 << 20) + 1).sizes()) == list(link_check.SIZES)
    assert list(Workload(largest=1 << 30).sizes()) == list(link_check.SIZES)
    assert list(Workload(largest=5 << 20).sizes())[-1] == "5 MiB"


@both_kinds
def test_three_ranks_get_the_same_sums_and_parts(opened, main_device):
    torch.manual_seed(0)
    shapes = [(1,), (2**21 + 7,), (600, 4104), (0,), *((n,) for n in torch.randint(1, 999, (12,)))]
    rounds = [torch.randn(3, *shape).bfloat16() for shape in shapes]
    rounds += [torch.randn(3, 5, 3), torch.randint(99, (3, 7))]

    def exchange(group):
        link = opened(group)
        for parts in rounds[:3] + rounds[4:] if opened is open_copies else rounds:
            parts = parts.to(main_device.torch_device)
            link.all_reduce(total := torch.empty_like(parts[0]), parts[group.rank])
            link.all_gather(gathered := torch.empty_like(parts), parts[group.rank])
            assert torch.equal(gathered, parts)
            assert torch.equal(total, reference.sum_of_ranks(parts))

    on_ranks(3, exchange)


def test_a_rank_may_fuse_the_norm_while_another_does_not(main_device):
    """The rows take two rounds."""
    torch.manual_seed(0)
    *parts, residual = torch.randn(3, 1, 520, 4104).half().to(main_device.torch_device)
    weights = Norm(torch.ones_like(residual[0, 0]), 1e-5)

    def exchange(group):
        link, out, total = open_kernels(group), *torch.empty_like(torch.stack(parts))
        if group.rank:
            link.all_reduce_and_norm(weights, out, parts[1], residual, total)
            return out, total
        link.all_reduce(out, parts[0])
        return norm.add_rms_norm(out, residual, *weights)

    (out, total), (fused_out, fused_total) = on_ranks(2, exchange)
    assert torch.equal(total, fused_total)
    torch.testing.assert_close(out, fused_out, atol=0, rtol=2**-10)


@both_kinds
@pytest.mark.parametrize("how", ["has ended", "has given up"])
def test_no_rank_waits_for_one_that_is_gone(opened, how, main_device):
    x = torch.ones(8, dtype=torch.float16, device=main_device.torch_device)
    pair = on_ranks(2, opened)
    if how == "has ended":
        del pair[1]
        gc.collect()
    else:
        pair[1].interrupt()
    with pytest.raises(RuntimeError, match=f"rank 1 {how}"):
        pair[0].all_reduce(torch.empty_like(x), x)
    if how == "has given up":
        for link in pair:
            link.reset()
        assert on_ranks(2, lambda g: link_check.fault_of(pair[g.rank], g.rank, SMALL)) == [None] * 2


def test_a_card_gives_up_on_a_rank_that_promised_a_replay(main_device, monkeypatch):
    monkeypatch.setattr(type(main_device), "longest_spin", 0.02)
    x = torch.ones(8, dtype=torch.float16, device=main_device.torch_device)
    link, silent = pair = on_ranks(2, open_kernels)
    on_ranks(2, lambda group: pair[group.rank].all_reduce(torch.empty_like(x), x))
    silent._segment.post(1000)

    def step():
        for out in (outs := x.new_empty(3, 8)):
            link.all_reduce(out, x)
        return outs

    with main_device.capturing() as new_graph:
        outs = (graph := new_graph(False)).capture(step)
    assert len(graph.steps) == 2  # the meeting of the hosts, and the piece
    graph.replay()
    assert outs.isnan().all()
    for action in (link.raise_if_failed, silent.raise_if_failed, graph.replay):
        with pytest.raises(RuntimeError, match=r"rank 0 waited in vain.*COLLECTIVE_GRAPHS=off"):
            action()


def test_a_full_dev_shm_is_named_on_every_rank(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    def attempt(group):
        with pytest.raises(RuntimeError, match=r"no room for 16 MiB.*--shm-size"):
            open_copies(group)

    monkeypatch.setattr(os, "posix_fallocate", full)
    on_ranks(2, attempt)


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


def test_a_rank_that_was_interrupted_does_not_hide_the_cause(monkeypatch):
    reports = ["it waited in vain", None, "a replay differs", "it waited in vain"]
    monkeypatch.setattr(communicator, "of_all_ranks", lambda own: reports)
    said = communicator.all_problems(None)
    assert said == "on rank 0, it waited in vain; on rank 2, a replay differs"
    reports[:] = None, None
    assert communicator.all_problems(None) is None
