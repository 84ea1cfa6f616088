"""What the tests do in a process that has stand-in cards: python -m ... FUNCTION ARGUMENTS_AS_JSON

It uses the product's own XpuDevice. No kernel executes, so it tells what reached the card.
"""

import ctypes
import gc
import json
import os
import sys
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.driver import torch_xpu
from vllm_arc.device import current_device, level_zero
from vllm_arc.device.graphs import between_pieces
from vllm_arc.device.xpu import XpuDevice

_kept_until_exit = []


def _launch(device, name, groups, threads):
    arguments = {
        field: torch_xpu.Buffer(dtype and getattr(torch, dtype)) if kind == "P" else 1
        for field, kind, _, dtype in device.manifest.kernels[name].fields
    }
    device.kernels[name].launch(groups, threads, **arguments)


def _dispatched(device, action):
    device.synchronize()
    before = torch_xpu.counted("kernels")
    action()
    device.synchronize()
    return torch_xpu.counted("kernels") - before


def _error(action):
    try:
        action()
    except RuntimeError as error:
        return f"{type(error).__name__}: {error}"
    return None


def describe():
    found = []
    for index in sorted(XpuDevice().in_order_of_preference()):
        (device := XpuDevice()).select(index)
        ours = {"card": asdict(device.card), "largest_allocation": device.largest_allocation}
        ours |= {"graphs": device.supported_graphs(), "lanes": device.manifest.subgroup_size}
        found.append(vars(torch.xpu.get_device_properties(index)) | ours)
    listed = [gpu._asdict() for gpu in level_zero.gpus()]
    return {"torch": found, "level_zero": listed}


def launch(path):
    """Launches each [kernel, work-groups, work-items] of a file. Returns why any failed."""
    device, problems = current_device(), {}

    def alone(one):
        if _dispatched(device, lambda: _launch(device, *one)) != 1:
            raise RuntimeError("It was not dispatched.")

    for one in json.loads(Path(path).read_text()):
        if problem := _error(lambda one=one: alone(one)):
            problems[" ".join(map(str, one))] = problem
    return problems


def _capture_and_replay(device, kind, piecewise):
    def some(count):
        for _ in range(count):
            _launch(device, "positions", 2, 64)

    def step():
        some(3)
        between_pieces(lambda: some(2))
        some(5)

    some(1)
    with device.capturing(kind) as new_graph:
        (graph := new_graph(piecewise)).capture(step)
    replays = [_dispatched(device, graph.replay) for _ in range(3)]
    return graph, {"class": type(graph).__name__, "steps": len(graph.steps), "replays": replays}


def _allocator():
    gc.collect()
    return {"claims": len(torch_xpu.claims), "references": torch_xpu.references.total()}


def graphs():
    device, found = current_device(), {}
    graph, found["default"] = _capture_and_replay(device, None, False)
    found["native attempts"] = torch_xpu.native_attempts
    for kind in ("native", "sycl", "list"):
        del graph
        try:
            graph, found[kind] = _capture_and_replay(device, kind, True)
        except RuntimeError as error:
            graph, found[kind] = None, {"error": str(error)}
        found[kind]["allocator"] = _allocator()

    def failing():
        _launch(device, "positions", 2, 64)
        raise RuntimeError("in the middle of a step")

    def capture_a_failing_step(kind):
        with device.capturing(kind) as new_graph:
            new_graph(False).capture(failing)

    del graph
    for kind in device.supported_graphs():
        assert "in the middle" in _error(partial(capture_a_failing_step, kind))
    found["after failures"] = _allocator()
    found["eager"] = _dispatched(device, lambda: _launch(device, "positions", 2, 64))
    os.environ["VLLM_ARC_GRAPHS"] = "native"
    found["forced"] = _error(device.graphs_to_try)

    # The interpreter exits with these alive, and with their work still queued.
    for kind in device.supported_graphs():
        _kept_until_exit.append(_capture_and_replay(device, kind, False)[0])
        _kept_until_exit[-1].replay()
    return found


def sleeping():
    """Holds segments as a model does, and a graph of each kind, and drops them, twice over."""
    device, rounds = current_device(), []
    sizes = [size << 20 for size in (*[2] * 50, *[20] * 40, *[48] * 40, *[160] * 20, 1200)]
    for _ in range(2):
        with torch_xpu.segments(sizes):
            kinds = device.supported_graphs()
            graphs = [_capture_and_replay(device, kind, True) for kind in kinds]
            replays = {count for _, found in graphs for count in found["replays"]}
            awake = torch_xpu.counted("card_bytes")
            del graphs
            allocator = _allocator()
        rounds.append({"awake": awake, "replays": [*replays], **allocator})
    start, at_first = time.monotonic(), torch_xpu.counted("card_bytes")
    while (
        asleep := torch_xpu.counted("card_bytes")
    ) > awake / 30 and time.monotonic() < start + 90:
        time.sleep(0.25)
    seconds = time.monotonic() - start
    return {"rounds": rounds, "at first": at_first, "asleep": asleep, "seconds": seconds}


def host_memory():
    """Pins the bytes of a 27B model's embedding table, and launches a kernel beside them."""
    device, size = current_device(), 248_320 * 5120 * 2
    _dispatched(device, lambda: _launch(device, "copy_ranges", 2, 64))
    before, memory = torch_xpu.counted("card_bytes"), device.pin(size)
    ctypes.memset(memory.data_ptr() + size - 1, 7, 1)
    return {
        "last byte": ctypes.string_at(memory.data_ptr() + size - 1, 1)[0],
        "launched": _dispatched(device, lambda: _launch(device, "copy_ranges", 2, 64)),
        "on the card": (torch_xpu.counted("card_bytes") - before) / size,
        "address": device.pci_address,
    }


def graph_checks():
    """Those that `vllm-arc selftest` would run."""
    from vllm_arc.selftest import checks

    return [check.what for check in checks.checks((torch.float16,)) if check.family == "graphs"]


def building(directory):
    """What a damaged module gives, and whether the card still works afterwards."""
    device = XpuDevice(kernel_directory=Path(directory))
    errors = [
        _error(lambda name=name: device.kernels[name]) for name in ("bad_words", "count_tokens")
    ]
    return errors, _dispatched(device, lambda: _launch(device, "positions", 2, 64))


def one_card(position=None, alone=True):
    """What an engine in the user's process sees, and whether its memory goes to other cards."""
    from vllm_arc.parallel import affinity

    if alone:
        affinity.start_on_one_card(position)
    assigned = position is not None and [int(affinity.card_number(position))]
    device = current_device()
    device.select(affinity.own_index(SimpleNamespace(assigned_physical_gpu_ids=assigned), 0))
    _dispatched(device, lambda: _launch(device, "positions", 2, 64))
    return {
        "card": device.card.name,
        "seen": torch.xpu.device_count(),
        "is mirrored": torch_xpu.counted("exports") > 0,
        "mask": os.environ.get("ZE_AFFINITY_MASK"),
        "first child's mask": affinity.card_number(0),
    }


if __name__ == "__main__":
    print("\nRESULT", json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))), flush=True)
