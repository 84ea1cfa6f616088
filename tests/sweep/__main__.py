"""`make sweep`: tries a tiny model of every text-generation architecture, and stores the results.

vLLM is imported once, and each architecture runs in a fork of this process. SYCL does not survive
a fork, so nothing here may touch the device.
"""

import argparse
import gc
import importlib
import json
import multiprocessing
import os
import re
import shutil
import signal
import sys
from multiprocessing.connection import wait
from pathlib import Path

import torch

import tests.conftest  # the tests' device, cache and addresses
from tests.sweep import registry, results, trial
from vllm_arc.config import architectures
from vllm_arc.config.architectures import Outcome, Result

WORK = Path(__file__).resolve().parents[2] / "build" / "sweep"
# Every engine imports these, which takes longer than a tiny model's whole trial.
_SHARED_IMPORTS = (
    "vllm.entrypoints.llm",
    "vllm.model_executor.models.transformers",
    "vllm.v1.engine.core",
    "vllm_arc.worker.worker",
)


def _prepare_to_fork():
    from vllm.config.model import _FLOAT16_NOT_SUPPORTED_MODELS
    from vllm.model_executor.models import registry as vllm_registry

    os.environ.update(VLLM_ARC_SELFTEST="off", HF_HUB_OFFLINE="1")
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork either
    for name in _SHARED_IMPORTS:
        importlib.import_module(name)
    torch.compile(lambda x: x + 1, backend="eager", dynamic=True)(torch.ones(2))  # Dynamo's tables
    vllm_registry._run_in_subprocess = lambda inspect: inspect()
    _FLOAT16_NOT_SUPPORTED_MODELS.clear()  # their real checkpoints overflow, and tiny ones do not
    gc.freeze()
    gc.disable()


def _in_the_fork(name, arguments, pipe):
    signal.alarm(arguments.timeout)
    shutil.rmtree(WORK / name, ignore_errors=True)
    (WORK / name).mkdir(parents=True)
    with (WORK / name / "log").open("w") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())
    pipe.send(trial.run(name, WORK / name, **arguments.options))


def _trials(names, arguments):
    """Yields each name with its result, as the trials end."""
    context, waiting, running = multiprocessing.get_context("fork"), list(names), {}
    while waiting or running:
        while waiting and len(running) < arguments.jobs:
            name, (ours, theirs) = waiting.pop(0), context.Pipe(duplex=False)
            process = context.Process(target=_in_the_fork, args=(name, arguments, theirs))
            process.start()
            running[process.sentinel] = name, process, ours, theirs
        for sentinel in wait(running):
            name, process, ours, _ = running.pop(sentinel)
            process.join()
            late = process.exitcode == -signal.SIGALRM
            death = "it ran out of time" if late else f"it exited with {process.exitcode}"
            yield name, ours.recv() if ours.poll() else Result(Outcome.FAULT, death)


def _parse(argv):
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="regular expressions for the names to try")
    parser.add_argument("--failed", action="store_true", help="only faults and new architectures")
    parser.add_argument("--jobs", type=int, default=tests.conftest.pytest_xdist_auto_num_workers())
    parser.add_argument("--timeout", type=int, default=180, help="seconds for one architecture")
    parser.add_argument(
        "--options",
        type=json.loads,
        default={},
        help="""engine options to find a fault with, such as '{"enforce_eager": true}'. """
        "The results are not stored",
    )
    return parser, parser.parse_args(argv)


def main(argv=None):
    parser, arguments = _parse(argv)
    known, names = architectures.load(), registry.text_generation_architectures()
    for pattern in arguments.patterns:
        if not any(re.search(pattern, name, re.I) for name in names):
            parser.error(f"no text-generation architecture of vLLM matches {pattern!r}")
    chosen = [
        name
        for name in names
        if re.search("|".join(arguments.patterns), name, re.I)
        and registry.is_in_transformers(name)
        and not (arguments.failed and name in known and known[name].outcome is not Outcome.FAULT)
    ]
    _prepare_to_fork()
    results.store({})
    faults = 0
    for name, result in _trials(chosen, arguments):
        print(f"{name:<34} {result.outcome.value:<12} {result.detail}", flush=True)
        faults += result.outcome is Outcome.FAULT
        if not arguments.options:
            results.store({name: result})
    print(f"{faults} of {len(chosen)} ended in a fault. The logs and checkpoints are in {WORK}.")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
