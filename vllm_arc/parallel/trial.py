"""Tries a link in processes of its own, one beside each rank.

A collective that hangs on a card cannot be aborted, and blocks whatever that process queues next.
Killing the process is the only way out. oneCCL also reads its settings only once in a process.
"""

import contextlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from vllm_arc import envs
from vllm_arc.device import current_device, use_device
from vllm_arc.device.base import Device
from vllm_arc.parallel import link_check
from vllm_arc.parallel.link_check import DECODE_BYTES, PREFILL_BYTES, Workload
from vllm_arc.parallel.links import Link
from vllm_arc.parallel.rendezvous import Group
from vllm_arc.utils import atomic_write
from vllm_arc.utils.messages import first_line

STARTING, OPENING = "while its process starts", "when it is opened"
_KILL_SECONDS = 10
_COMMAND = f"import sys; from {__name__} import serve; serve(sys.argv[1])"


@dataclass(frozen=True)
class Candidate:
    """A link that may be tried. It is pickled for the trial's process."""

    name: str
    kind: str  # its value of VLLM_ARC_COLLECTIVES
    open: Callable[[Group], Link]
    variables: Mapping[str, str] = field(default_factory=dict)  # set unless the user has
    why_not_in_graphs: str | None = None

    def opened(self, group: Group) -> Link:
        for name, value in self.variables.items():
            os.environ.setdefault(name, value)
        link = self.open(group)
        link.name = self.name
        return link


@dataclass
class Outcome:
    """How far a trial has come on one rank. Times are an all-reduce's seconds."""

    step: str = STARTING
    fault: str | None = None
    passed: bool = False  # in eager steps. A fault may still follow, in graphs
    decode: float = 0.0
    prefill: float = 0.0
    decode_in_graphs: float | None = None  # set if it has passed there too
    is_complete: bool = False  # whether the other ranks' processes can do without this one


@dataclass(frozen=True)
class _Request:
    candidate: Candidate
    workload: Workload
    device: type[Device]
    index: int
    kind: str
    rank: int
    size: int
    address: str | tuple[str, int]  # a file, or a host and a port
    seconds: tuple[float, float]  # the limits of the start and of each later step


def _try(request: _Request, outcome: Outcome, report: link_check.Report) -> None:
    use_device(device := request.device())
    device.select(request.index)
    rank, size, workload, limit = request.rank, request.size, request.workload, request.seconds[0]
    store: dist.Store = (
        dist.FileStore(request.address, -1)
        if isinstance(request.address, str)
        else dist.TCPStore(*request.address, size, rank == 0, timedelta(seconds=limit))
    )
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    group = Group(request.kind, list(range(size)), rank, store, isinstance(request.address, str))
    report(OPENING)
    link = request.candidate.opened(group)

    def passes(check: Callable[..., str | None]) -> bool:
        outcome.fault = check(link, rank, workload, report)
        return not any(group.exchange("the end of a check", outcome.fault))

    if passes(link_check.wrong_results):
        report("while it is timed")
        if not workload.pipeline:
            outcome.decode = link_check.seconds_of(link, workload.dtype, DECODE_BYTES)
            outcome.prefill = link_check.seconds_of(link, workload.dtype, PREFILL_BYTES)
        outcome.passed = True
        if not request.candidate.why_not_in_graphs and passes(link_check.wrong_replays):
            outcome.decode_in_graphs = link_check.seconds_of(
                link, workload.dtype, DECODE_BYTES, in_a_graph=True
            )
    group.exchange("the end of a trial", None)
    outcome.is_complete = True
    report("at its end")
    dist.barrier()  # the first rank's process may hold the store


def serve(directory: str) -> None:
    """Runs in the trial's process. Its parent has left the request in `directory`."""
    request, outcome = pickle.loads(Path(directory, "request").read_bytes()), Outcome()

    def report(step: str) -> None:
        signal.alarm(int(2 * request.seconds[0]) + 1)  # ends this process if its parent cannot
        outcome.step = step
        atomic_write.write_whole(Path(directory, "outcome"), json.dumps(asdict(outcome)))

    report(STARTING)
    try:
        _try(request, outcome, report)
    except Exception as error:  # backends raise many kinds
        if not outcome.is_complete:
            outcome.fault = f"fails {outcome.step}: {first_line(error)}"
            report(outcome.step)
    os._exit(0)  # a destructor might wait for the card


def _read(directory: Path) -> Outcome:
    try:
        return Outcome(**json.loads((directory / "outcome").read_text()))
    except FileNotFoundError:
        return Outcome()


def _watch(
    child: subprocess.Popen[bytes], directory: Path, limits: tuple[float, float], store: dist.Store
) -> Outcome:
    """Returns once the process has ended, has hung, or is of no use because another rank's has."""
    step, since = STARTING, time.monotonic()
    while child.poll() is None:
        if (outcome := _read(directory)).step != step:
            step, since = outcome.step, time.monotonic()
        if store.check(["over"]):
            return outcome
        if time.monotonic() - since > limits[step != STARTING]:
            outcome.fault = outcome.fault or (None if outcome.is_complete else f"hangs {step}")
            return outcome
        time.sleep(0.05)
    if not (outcome := _read(directory)).is_complete and not outcome.fault:
        last = (directory / "log").read_text(errors="replace").strip().rpartition("\n")[2]
        how = signal.strsignal(-child.returncode) if child.returncode < 0 else last[-200:]
        outcome.fault = f"crashes {outcome.step} ({how})"
    return outcome


def _limits() -> tuple[float, float]:
    """Returns the seconds for a trial's start and for each later step, which is brief on a card."""
    return envs.rank_timeout(), envs.rank_timeout() / (4 if current_device().is_gpu else 1)


def _free_port() -> int:
    with socket.socket() as unused:
        unused.bind(("", 0))
        return unused.getsockname()[1]


def run(candidate: Candidate, group: Group, workload: Workload, host: str = "") -> list[Outcome]:
    """Returns every rank's outcome. All must call it.

    `host` is this machine's address, which a group on several machines needs.
    """
    device, limits = current_device(), _limits()
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    if device.manifest.target == "generic":  # the self-test may have chosen it
        variables["VLLM_ARC_KERNELS"] = "generic"
    # Of all directories, only /dev/shm is known to be shared by the ranks of a machine.
    with tempfile.TemporaryDirectory(prefix="vllm-arc-", dir="/dev/shm") as name:
        directory = Path(name)
        own = str(directory / "store") if group.on_one_machine else (host, _free_port())
        address, store = group.exchange("the start of a trial", own)[0], group.next_store()
        where = type(device), device.torch_device.index or 0, group.kind, group.rank, group.size
        request = _Request(candidate, workload, *where, address, limits)
        (directory / "request").write_bytes(pickle.dumps(request))
        with (directory / "log").open("wb") as log:
            command = [sys.executable, "-P", "-c", _COMMAND, name]
            child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables
            )
        try:
            if not (outcome := _watch(child, directory, limits, store)).is_complete:
                store.set("over", "")
        finally:
            child.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # Linux may be resetting the card
                child.wait(_KILL_SECONDS)
        if outcome.fault:
            printed = (directory / "log").read_text(errors="replace")
            link_check.logger.debug("The trial of %s printed:\n%s", candidate.name, printed)
        return [Outcome(**one) for one in group.exchange("the end of a trial", asdict(outcome))]
