"""A vllm-arc device whose kernels are a card's machine code, interpreted. Its tensors, and torch's
own operations, are the CPU's."""

import contextlib
import subprocess
import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from tools import toolchain
from tools.machine_code import CompileError
from tools.simulator import native
from tools.simulator.binary import Binary, memory_of
from tools.simulator.cards import CARDS
from vllm_arc.device import chosen_device, use_device
from vllm_arc.device.base import Device
from vllm_arc.device.cards import Card
from vllm_arc.device.cpu import CpuDevice
from vllm_arc.device.cpu_graph import CpuGraph
from vllm_arc.device.graphs import Graph
from vllm_arc.device.manifest import KernelInfo

Arguments = dict[str, Any]

# The storages whose address the host has asked for, by where they begin.
_ADDRESSED: "weakref.WeakValueDictionary[int, torch.UntypedStorage]" = weakref.WeakValueDictionary()


def _noting_data_ptr(tensor: torch.Tensor) -> int:
    storage = tensor.untyped_storage()
    _ADDRESSED[storage.data_ptr()] = storage
    return torch._C.TensorBase.data_ptr(tensor)


def _reachable(name: str, tensor: torch.Tensor) -> Iterator[Any]:
    """Yields the memory that a kernel may reach through one argument.

    A uint64 tensor is a table of addresses, so the storages that it points into are included.
    """
    yield memory_of(name, tensor)
    if tensor.dtype == torch.uint64:
        addresses = sorted(tensor.flatten().tolist())
        for begin, storage in list(_ADDRESSED.items()):
            end = begin + storage.nbytes()
            if bisect_left(addresses, begin) < bisect_left(addresses, end):
                yield native.Tensor(name=f"*{name}", begin=begin, end=end)


class SimulatedKernel:
    """A kernel that is compiled for the simulated card, and launched like a real one."""

    def __init__(self, device: "SimulatedDevice", info: KernelInfo) -> None:
        self.binary = Binary.compile(info, device.simulated)
        self._device, self._signature = device, native.Signature(*device.signature_of(info))

    def tensors(self, arguments: Arguments) -> list[Any]:
        given = ((name, value) for name, value in arguments.items() if torch.is_tensor(value))
        return [memory for name, tensor in given for memory in _reachable(name, tensor)]

    def launch(self, groups: int, work_items: int, /, **arguments: Any) -> None:
        packed = self._signature.pack(**arguments)
        if groups == 0:
            return
        run = partial(self._device.execute, self, groups, work_items, packed, arguments)
        if self._device.recording is None:
            run()
        else:
            self._device.recording.append(run)


class _SimulatedGraph(CpuGraph):
    def __init__(self, device: "SimulatedDevice", piecewise: bool) -> None:
        super().__init__(piecewise, queue=0)
        self._device = device

    def _begin(self) -> None:
        super()._begin()
        self._device.recording = self._recorder.work

    def _end(self) -> None:
        self._device.recording = None
        super()._end()


class SimulatedDevice(CpuDevice):
    """A device that interprets the machine code of `card`, which is a key of CARDS."""

    dense_gemv_rows = Device.dense_gemv_rows  # as on a card

    def __init__(
        self, card: str, target: str = "auto", kernel_directory: Path | None = None
    ) -> None:
        super().__init__(target, kernel_directory)
        self.simulated = CARDS[card]
        self.executed: set[str] = set()  # the kernels that have run
        self.recording: list[Any] | None = None  # takes the launches while a graph is captured

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes this the current device. Tables of addresses must be filled within the context."""
        before = chosen_device()
        use_device(self)
        try:
            with mock.patch.object(torch.Tensor, "data_ptr", _noting_data_ptr):
                yield
        finally:
            use_device(before)

    @cached_property
    def card(self) -> Card:
        return self.simulated.card

    @cached_property
    def driver(self) -> str:
        version = subprocess.check_output([toolchain.ocloc(), "--version"], text=True)
        return f"ocloc {version.strip()}"

    def load(self, info: KernelInfo) -> SimulatedKernel:
        try:
            return SimulatedKernel(self, info)
        except CompileError as error:
            raise RuntimeError(str(error)) from error  # the class of a driver's errors

    def execute(
        self,
        kernel: SimulatedKernel,
        groups: int,
        work_items: int,
        packed: bytes,
        arguments: Arguments,
    ) -> None:
        """Runs every work-group of a launch on the interpreter."""
        binary = kernel.binary
        launch = binary.launch((groups, 1, 1), work_items, packed, kernel.tensors(arguments))
        native.run(binary.program, launch, range(groups))
        self.executed.add(binary.name)

    @contextlib.contextmanager
    def capturing(self, kind: str | None = None) -> Iterator[Callable[[bool], Graph]]:
        yield partial(_SimulatedGraph, self)
