"""Chooses a group's link: the fastest of those that pass their trials, or the remembered one."""

import functools
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from vllm_arc import envs
from vllm_arc.device import current_device
from vllm_arc.parallel import link_check, oneccl, trial, verdicts
from vllm_arc.parallel.link_check import DECODE_BYTES, PREFILL_BYTES, Workload
from vllm_arc.parallel.links import Link, Peer
from vllm_arc.parallel.rendezvous import Group
from vllm_arc.parallel.staging import StagingKernels
from vllm_arc.parallel.trial import Candidate
from vllm_arc.parallel.verdicts import Verdict

logger = logging.getLogger(f"vllm.{__name__}")

_REPLY_TOKENS = 256  # links are compared on a request with one prefill and this many decode steps
_CONFIRMING_ROUNDS = 25
# The peer candidate that this process has opened. oneCCL keeps its first settings.
_peer_in_use: str | None = None


def open_peer(group: Group, all_on_one_machine: bool = True) -> Link:
    backend = current_device().dist_backend
    if backend == "xccl":
        oneccl.load(all_on_one_machine)
    limit = timedelta(seconds=30 * envs.rank_timeout())
    opened: Any = dist.new_group(group.members, limit, backend, use_local_synchronization=True)
    return Peer(opened)


def open_kernels(group: Group) -> Link:
    # Data parallel ranks serve different requests.
    return StagingKernels(group.rank, group.size, group.exchange, uneven=group.kind == "dp")


def _warn_of_the_peer_path(why: str) -> None:
    logger.warning(
        "The peer path between this group's cards is not usable, so tensors go through the host: "
        "%s. VLLM_ARC_COLLECTIVES=host skips this attempt.",
        why,
    )


def _peers(group: Group, all_on_one_machine: bool) -> list[Candidate]:
    backend = current_device().dist_backend
    opener = functools.partial(open_peer, all_on_one_machine=all_on_one_machine)
    if backend != "xccl":
        return [
            Candidate(backend, "peer", opener, why_not_in_graphs=f"no graph can hold {backend}")
        ]
    hang = oneccl.why_it_would_hang() if group.on_one_machine else None
    facts = group.exchange("the state of oneCCL", [hang, oneccl.why_not_in_graphs(), _peer_in_use])
    hangs, no_graphs, in_use = zip(*facts, strict=True)
    if any(hangs):
        _warn_of_the_peer_path(link_check.by_rank(list(hangs)))
        return []
    return [
        Candidate(name, "peer", opener, variables, next(filter(None, no_graphs), None))
        for name, variables in oneccl.SETTINGS.items()
        if {*in_use} <= {name, None}
    ]


def candidates(group: Group, workload: Workload, all_on_one_machine: bool) -> list[Candidate]:
    """Returns the links to try besides plain host staging, the same on every rank."""
    device = current_device()
    # The generic kernels cannot bypass a GPU's caches; see csrc/xe/uncached.hpp.
    caches = device.is_gpu and device.manifest.target == "generic"
    asked = group.exchange(
        "the choice of links", [envs.collectives(), envs.collective_graphs(), caches]
    )
    (mode, graphs, _), any_caches = asked[0], any(one[2] for one in asked)
    found = _peers(group, all_on_one_machine) if mode in ("auto", "peer") else []
    if mode != "copies" and group.on_one_machine and not workload.pipeline:
        if any_caches:
            logger.info("The generic kernels cannot stage tensors, so torch's copies do.")
        else:
            found.append(Candidate(StagingKernels.name, "kernels", open_kernels))
    if workload.pipeline or not graphs:
        why = "stages send between graphs" if graphs else "VLLM_ARC_COLLECTIVE_GRAPHS is off"
        found = [replace(one, why_not_in_graphs=why) for one in found]
    return found


class _Passed(NamedTuple):
    """A link that has passed. `name` is None for plain host staging."""

    name: str | None
    kind: str
    seconds: float = 0.0  # that a request spends in one of each step's all-reduces
    in_graphs: bool = False


def _timed(decode: float, prefill: float) -> tuple[float, str]:
    phrase = f"it takes {decode * 1e6:.0f} µs for 10 KiB and {prefill * 1e3:.1f} ms for 5 MiB"
    return _REPLY_TOKENS * decode + prefill, phrase


def _judge(
    candidate: Candidate, outcomes: Sequence[trial.Outcome], is_preferred: bool
) -> tuple[_Passed | None, str]:
    """Returns the candidate's result if it has passed on every rank, and a phrase about it."""
    faults = link_check.by_rank([one.fault for one in outcomes])
    if not all(one.passed for one in outcomes):
        return None, faults
    replayed = [one.decode_in_graphs for one in outcomes if one.decode_in_graphs is not None]
    decode, why_not = max(one.decode for one in outcomes), candidate.why_not_in_graphs or faults
    if not why_not and not is_preferred and max(replayed) > decode:
        why_not = f"it takes {max(replayed) * 1e6:.0f} µs inside them"
    prefill = max(one.prefill for one in outcomes)
    seconds, phrase = _timed(decode if why_not else max(replayed), prefill)
    phrase += f", outside graphs, since {why_not}" if why_not else ", inside graphs"
    result = _Passed(candidate.name, candidate.kind, seconds, not why_not)
    return result, phrase if seconds else "it passes"  # a pipeline's link is not timed


def _decide(
    group: Group,
    workload: Workload,
    tried: Sequence[Candidate],
    plain: Callable[[], Link],
    host: str,
) -> tuple[Verdict, bool]:
    """Runs the trials. Returns their verdict, and whether it is worth remembering."""
    asked = group.exchange("the trials", envs.collectives())[0]
    preferred = "peer" if workload.pipeline else asked
    passed: list[_Passed] = []
    findings, finished_kinds, is_lasting = [], set(), True
    for candidate in tried:
        has_preferred = any(one.kind == preferred for one in passed)
        if candidate.kind in finished_kinds or (has_preferred and candidate.kind != preferred):
            continue
        logger.info("Trying %s between the ranks %s", candidate.name, group.members)
        outcomes = trial.run(candidate, group, workload, host)
        result, phrase = _judge(candidate, outcomes, candidate.kind == preferred)
        findings.append(f"{candidate.name}: {phrase}")
        passed += [result] if result else []
        failed_steps = {one.step for one in outcomes if one.fault}
        is_lasting &= trial.STARTING not in failed_steps  # the machine may just have been busy
        # Other settings are tried only if they might mend something.
        if not failed_steps or failed_steps & {trial.STARTING, trial.OPENING}:
            finished_kinds.add(candidate.kind)
    kinds = {one.kind for one in passed}
    if passed and preferred not in kinds:
        link, sizes = plain(), (DECODE_BYTES, PREFILL_BYTES)
        own = [link_check.seconds_of(link, workload.dtype, size) for size in sizes]
        seconds, phrase = _timed(*map(max, zip(*group.exchange("the timing", own), strict=True)))
        passed.append(_Passed(None, "copies", seconds))
        findings.append(f"{link.name}: {phrase}, outside graphs")
    best = min(passed, key=lambda one: one.seconds, default=_Passed(None, "copies"))
    verdict = Verdict(
        version=1,
        link=best.name,
        in_graphs=best.in_graphs,
        findings=findings,
        is_peer_unusable=any(one.kind == "peer" for one in tried) and "peer" not in kinds,
    )
    return verdict, is_lasting


def _remembered(group: Group, path: Path, names: Collection[str]) -> Verdict | None:
    """Returns the stored verdict if every rank has the same one, and it names a known link."""
    verdict = verdicts.load(path)
    stored = group.exchange("the stored verdict", verdict and verdict.model_dump_json())
    return verdict if verdict and len(set(stored)) == 1 and verdict.link in (None, *names) else None


def open_best(
    group: Group,
    workload: Workload,
    tried: Sequence[Candidate],
    plain: Callable[[], Link],
    host: str = "",
) -> Link:
    """Returns the best of the links `tried` and the one that `plain` opens. All ranks must call it.

    `host` is this machine's address, which a group on several machines needs.
    """
    global _peer_in_use
    plain, brief = functools.cache(plain), replace(workload, rounds=_CONFIRMING_ROUNDS)
    if not tried:
        return link_check.choose(group.rank, None, plain, group.exchange, brief)
    by_name = {one.name: one for one in tried}
    asked = [group.kind, str(workload.dtype), workload.sizes(), list(by_name)]
    path = verdicts.path_of([asked, group.exchange("the list of cards", verdicts.identity())])
    if verdict := _remembered(group, path, by_name):
        logger.info("The links were tried at an earlier start. To try again, delete %s", path)
        is_lasting = True
    else:
        verdict, is_lasting = _decide(group, workload, tried, plain, host)
    for finding in verdict.findings:
        logger.info("Between the ranks %s, %s", group.members, finding)
    if verdict.is_peer_unusable:
        _warn_of_the_peer_path(verdict.findings[0])

    # A verdict stays only if its link works now, so one that hangs is not taken twice.
    verdicts.forget(path)
    chosen = by_name.get(verdict.link or "")
    opener = functools.partial(chosen.opened, group) if chosen else None
    if chosen and chosen.kind == "peer":
        _peer_in_use = chosen.name
    link = link_check.choose(group.rank, opener, plain, group.exchange, brief)
    if not chosen or link.name == chosen.name:
        link.in_graphs = verdict.in_graphs
        if is_lasting:
            verdicts.store(path, verdict)
    return link
