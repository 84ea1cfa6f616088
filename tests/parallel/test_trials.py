"""Links are tried in processes of their own, and the verdict is remembered.

The ranks are threads. Tests of the choice itself replace the processes with their outcomes.
"""

import json
import os
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.parallel.faults import ReplaysNothing, faulty, on_ranks, open_copies
from tests.support.marks import slow
from vllm_arc import envs
from vllm_arc.parallel import link_check, links, oneccl, selection, trial
from vllm_arc.parallel.link_check import Workload
from vllm_arc.parallel.trial import Candidate, Outcome

SMALL = Workload(torch.float16, largest=1 << 17, rounds=50)
KERNELS = Candidate("kernels", "kernels", selection.open_kernels)
PLAIN = links.SharedMemory.name


def outcomes_of(candidate):
    before = set(psutil.Process().children())
    first, second = on_ranks(2, lambda group: trial.run(candidate, group, SMALL))
    assert first == second and set(psutil.Process().children()) <= before
    return first


@pytest.mark.slow
def test_the_kernels_pass_inside_graphs():
    for outcome in outcomes_of(KERNELS):
        assert outcome.passed and not outcome.fault
        assert min(outcome.decode, outcome.prefill, outcome.decode_in_graphs) > 0


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("hangs", "hangs at 4 B"),
        slow("crashes", "crashes at 4 B (Killed)"),
        slow("cannot open", "fails when it is opened: libccl.so.1 is missing"),
        slow("fails", "fails at 320 KiB: zeMemOpenIpcHandle failed"),
        slow("is sometimes stale", "of 50 times at 10 KiB"),
    ],
)
def test_a_fault_ends_the_trial_on_every_rank(fault, said, monkeypatch):
    if fault == "hangs":
        monkeypatch.setattr(trial, "_limits", lambda: (120, 3))
    outcomes = outcomes_of(faulty(fault))
    assert not any(one.passed for one in outcomes)
    assert said in link_check.by_rank([one.fault for one in outcomes])


@pytest.mark.slow
def test_a_wrong_replay_leaves_the_link_outside_graphs():
    for outcome in outcomes_of(Candidate("it", "peer", ReplaysNothing)):
        assert outcome.passed and outcome.decode_in_graphs is None
        assert outcome.fault == "gives wrong values in an all-reduce 4 of 4 times in a graph at 4 B"


@pytest.mark.slow
def test_a_setting_reaches_its_own_process_alone():
    assert all(one.passed for one in outcomes_of(faulty("fails", PEER_ACCESS="off")))
    assert "PEER_ACCESS" not in os.environ


@pytest.mark.slow
def test_a_slow_link_loses(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    tiny = Workload(torch.float16, largest=4, rounds=2)

    def best(group):
        return selection.open_best(group, tiny, [faulty("is slow")], partial(open_copies, group))

    assert [link.name for link in on_ranks(2, best)] == [PLAIN] * 2


def passing(decode, in_graphs=None, prefill=1e-3, fault=None):
    return Outcome("at its end", fault, True, decode, prefill, in_graphs, True)


def failing(step="at 5 MiB"):
    return Outcome(step, f"hangs {step}")


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Chooses among links whose trials have the given outcomes. Plain staging takes 100 µs."""
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.setattr(link_check, "seconds_of", lambda *_: 1e-4)
    monkeypatch.setattr(selection, "_peer_in_use", None)

    def run(outcomes, fault=None, dtype=torch.float16):
        log, tried = [], []
        for level in ("info", "warning"):
            monkeypatch.setattr(selection.logger, level, lambda text, *a: log.append(text % a))

        def pretend(candidate, group, *_):
            tried.extend([candidate.name] * group.rank)
            return [passing(1e-9, 1e-9, 0), outcomes[candidate.name]]

        def best(group):
            opener = faulty(fault).open
            links = [Candidate(name, name.split()[0], opener) for name in outcomes]
            workload = Workload(dtype, largest=5)
            return selection.open_best(group, workload, links, partial(open_copies, group))

        monkeypatch.setattr(trial, "run", pretend)
        (chosen,) = {(link.name, link.in_graphs) for link in on_ranks(2, best)}
        return SimpleNamespace(chosen=chosen, tried=tried, log="\n".join(log))

    return run


FAST, FASTER = passing(5e-5, 2e-5), passing(5e-5, 1e-5)
EAGER_ONLY = passing(4e-5, fault="hangs in a graph at 4 B")


@pytest.mark.parametrize(
    ("mode", "outcomes", "chosen", "skipped"),
    [
        ("auto", {"peer": FASTER, "peer 2": FAST, "kernels": FAST}, ("peer", True), ["peer 2"]),
        ("auto", {"peer": FAST, "kernels": FASTER}, ("kernels", True), []),
        ("auto", {"peer": passing(1e-5, 1e-5, 0.1), "kernels": FAST}, ("kernels", True), []),
        ("auto", {"peer": passing(2e-4, 2e-4)}, (PLAIN, False), []),
        ("auto", {"kernels": passing(5e-5, 2e-3)}, ("kernels", False), []),
        ("auto", {"peer": failing(), "peer 2": FAST, "peer 3": FAST}, ("peer 2", True), ["peer 3"]),
        ("auto", {"peer": EAGER_ONLY, "peer 2": FAST}, ("peer 2", True), []),
        ("auto", {"peer": EAGER_ONLY, "peer 2": failing()}, ("peer", False), []),
        ("auto", {"peer": failing(trial.OPENING), "peer 2": FAST}, (PLAIN, False), ["peer 2"]),
        ("peer", {"peer": passing(1, 2), "kernels": FAST}, ("peer", True), ["kernels"]),
        ("peer", {"peer": failing(), "kernels": FAST}, ("kernels", True), []),
    ],
)
def test_the_fastest_link_that_passes_is_taken(mode, outcomes, chosen, skipped, start, monkeypatch):
    monkeypatch.setenv("VLLM_ARC_COLLECTIVES", mode)
    result = start(outcomes)
    assert result.chosen == chosen
    assert [name for name in outcomes if name not in result.tried] == skipped


def test_the_verdict_is_remembered_with_its_reasons(start):
    outcomes = {"peer": failing(), "kernels": FAST}
    first, second = start(outcomes), start(outcomes)
    assert first.chosen == second.chosen == ("kernels", True) and not second.tried
    for log in (first.log, second.log):
        assert "is not usable" in log and "peer: on its rank 1 it hangs at 5 MiB" in log
        assert "kernels: it takes 20 µs for 10 KiB and 1.0 ms for 5 MiB, inside graphs" in log
    (file,) = (envs.cache_directory() / "links").iterdir()
    assert f"To try again, delete {file}" in second.log


@pytest.mark.parametrize(
    "change", ["driver", "uuid", "oneccl", "variable", "dtype", "version", "link", "damage"]
)
def test_a_change_voids_the_verdict(change, start, main_device, monkeypatch):
    start(outcomes := {"peer": FAST})
    (file,) = (envs.cache_directory() / "links").iterdir()
    if change in ("driver", "uuid"):
        monkeypatch.setattr(type(main_device), change, "another")
    elif change == "oneccl":
        monkeypatch.setattr(oneccl, "version", lambda: "2030.1")
    elif change == "variable":
        monkeypatch.setenv("CCL_TOPO_P2P_ACCESS", "0")
    elif change != "dtype":
        edited = json.dumps(
            json.loads(file.read_text()) | {change: {"version": 2}.get(change, "x")}
        )
        file.write_text(edited[:40] if change == "damage" else edited)
    again = start(outcomes, dtype=torch.bfloat16 if change == "dtype" else torch.float16)
    assert again.tried == ["peer"] and again.chosen == ("peer", True)


def test_a_remembered_link_that_has_gone_bad_is_forgotten(start):
    start(outcomes := {"peer": FAST})
    spoilt = start(outcomes, fault="flips")
    assert spoilt.chosen == (PLAIN, False) and not spoilt.tried
    assert start(outcomes).tried == ["peer"]


def test_a_trial_that_never_started_is_not_remembered(start):
    assert start({"peer": failing(trial.STARTING)}).chosen == (PLAIN, False)
    assert start({"peer": FAST}).chosen == ("peer", True)


def test_a_cache_that_cannot_be_written_stops_nothing(start, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", "/dev/null")
    assert start({"peer": FAST}).chosen == ("peer", True)


@pytest.fixture
def listed(main_device, monkeypatch):
    """The candidates of a group of Arc cards."""
    monkeypatch.setattr(type(main_device), "dist_backend", "xccl")
    monkeypatch.setattr(oneccl, "version", lambda: "2022.1.2")
    monkeypatch.setattr(selection, "_peer_in_use", None)

    def run(workload=SMALL):
        found, _ = on_ranks(2, lambda group: selection.candidates(group, workload, True))
        return {one.name: one.why_not_in_graphs for one in found}

    return run


def test_the_candidates(listed, monkeypatch):
    monkeypatch.setattr(oneccl, "why_it_would_hang", lambda: None)
    kernels = "host staging by kernels"
    assert listed() == dict.fromkeys([*oneccl.SETTINGS, kernels])
    assert list(listed(Workload(pipeline=True))) == list(oneccl.SETTINGS)
    monkeypatch.setattr(oneccl, "version", lambda: "2022.1.1")
    assert "2022.1.2 or later" in listed()["oneCCL"] and not listed()[kernels]
    monkeypatch.setattr(selection, "_peer_in_use", "oneCCL without peer access")
    assert list(listed()) == ["oneCCL without peer access", kernels]
    monkeypatch.setenv("VLLM_ARC_COLLECTIVE_GRAPHS", "off")
    assert all(listed().values())
    for mode, expected in {"host": [kernels], "kernels": [kernels], "copies": []}.items():
        monkeypatch.setenv("VLLM_ARC_COLLECTIVES", mode)
        assert list(listed()) == expected


def test_oneccl_is_not_tried_without_pidfd_getfd(listed, monkeypatch):
    warnings = []
    monkeypatch.setattr(selection.logger, "warning", lambda text, *a: warnings.append(text % a))
    monkeypatch.setattr(oneccl, "_PIDFD_GETFD", -1)  # Linux has no such call
    assert list(listed()) == ["host staging by kernels"]
    assert len(warnings) == 2 and "capability SYS_PTRACE" in warnings[0]
