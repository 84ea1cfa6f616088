"""A simulated card that times launches instead of completing them.

Only a sample of a launch's work-groups runs, so its results would be partial. They are therefore
not stored: every floating-point tensor keeps the random values that it is allocated with. A launch
that stores integers, such as an expert's index, steers later ones, and so it runs whole.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from tools.estimate import launches
from tools.estimate.launches import Estimate
from tools.simulator import native
from tools.simulator.binary import Binary
from tools.simulator.device import Arguments, SimulatedDevice, SimulatedKernel
from vllm_arc.device.launch_list import ALLOCATION_OPS
from vllm_arc.device.manifest import KernelInfo
from vllm_arc.ops.arrivals import arrival_counters

_aten = torch.ops.aten
_LOOK_UPS = (_aten.embedding, _aten.index, _aten.index_select)
_LARGEST_STEERING_TENSOR = 1 << 20  # in elements; larger tensors of integers are weights


@cache
def _random_block(dtype: torch.dtype) -> torch.Tensor:
    """Returns random values to tile a tensor with. Their number is prime, so no rows are alike."""
    generator, length = torch.Generator().manual_seed(0), 1_000_003
    if dtype == torch.uint8:  # these are moderate values, read as any float type
        return torch.randint(0x30, 0x40, (length,), generator=generator, dtype=dtype)
    return (torch.randn(length, generator=generator) * dtype.is_floating_point).to(dtype)


def randomize(tensor: torch.Tensor) -> torch.Tensor:
    """Fills the whole storage, many times faster than torch.randn. Wider integers become zero."""
    flat = tensor.new_empty(0).set_(tensor.untyped_storage())
    block = _random_block(tensor.dtype)
    for part in flat.split(len(block)):
        part.copy_(block[: len(part)])
    return tensor


class RandomAllocations(TorchDispatchMode):
    """A dispatch mode that fills every newly allocated tensor with random values."""

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is _aten.randn.default:
            function = _aten.empty.memory_format
        result = function(*args, **(kwargs or {}))
        return randomize(result) if function.overloadpacket in ALLOCATION_OPS else result


class TorchKernels(TorchDispatchMode):
    """Adds an estimate for each of torch's operations that would be a kernel on a card."""

    def __init__(self, device: "EstimatingDevice") -> None:
        super().__init__()
        self._device = device

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, kind = function(*args, **(kwargs or {})), function.overloadpacket
        given, made = ([t for t in tree_leaves(x) if torch.is_tensor(t)] for x in (args, result))
        storages = [{t.untyped_storage().data_ptr() for t in some} for some in (given, made)]
        is_view = storages[1] <= storages[0] and not function._schema.is_mutable
        if kind not in ALLOCATION_OPS and not is_view and any(t.numel() for t in made):
            size = sum(t.nbytes for t in (made if kind in _LOOK_UPS else given) + made)
            self._device.add_torch_kernel(f"torch.{kind.__name__}", size)
        return result


class EstimatingDevice(SimulatedDevice):
    """A simulated card that estimates each launch's time on the cycle model."""

    def __init__(self, card: str, effort: int = 1, profiles: Path | None = None) -> None:
        """`effort` multiplies the size of the samples.

        If `profiles` names a directory, it gets each kernel's listing, with each line's executions
        and time.
        """
        super().__init__(card)
        self._effort, self._profiles = effort, profiles
        self._estimates: list[Estimate] | None = None
        self._known: dict[object, tuple[Estimate, bool]] = {}

    @contextlib.contextmanager
    def estimating(self) -> Iterator[list[Estimate]]:
        """Lists the launches within the context. Outside it, launches do nothing."""
        arrival_counters(self)  # their allocation is no part of the work
        self._estimates, self._known = [], {}
        try:
            with RandomAllocations():
                yield self._estimates
        finally:
            self._estimates = None

    def load(self, info: KernelInfo) -> SimulatedKernel:
        with _disable_current_modes():  # its tensors are no part of the work that is estimated
            return super().load(info)

    def execute(
        self,
        kernel: SimulatedKernel,
        groups: int,
        work_items: int,
        packed: bytes,
        arguments: Arguments,
    ) -> None:
        if self._estimates is None:
            return
        with _disable_current_modes():
            tensors = kernel.tensors(arguments)
            for memory in tensors:
                memory.drops_stores = (
                    memory.name in arguments and arguments[memory.name].is_floating_point()
                )
            launch = kernel.binary.launch((groups, 1, 1), work_items, packed, tensors)
            self.estimate_launch(kernel.binary, launch, arguments)

    def estimate_launch(self, binary: Binary, launch: Any, arguments: Arguments) -> None:
        """Appends a launch's estimate, and runs the launch whole if it steers later ones."""
        assert self._estimates is not None
        # The layers of a model repeat the same launches.
        key = (
            binary.name,
            *launch.grid,
            *(getattr(value, "shape", value) for value in arguments.values()),
        )
        if key not in self._known:
            given = [value for value in arguments.values() if torch.is_tensor(value)]
            self._known[key] = self._estimate(binary, launch, given)
        estimate, steers = self._known[key]
        self._estimates.append(estimate)
        if steers:
            tensors = launch.tensors
            for memory in tensors:  # its floats must agree with the integers beside them
                memory.drops_stores = False
            launch.tensors = tensors
            native.run(binary.program, launch, range(launch.grid[0]))

    def _estimate(
        self, binary: Binary, launch: Any, given: list[torch.Tensor]
    ) -> tuple[Estimate, bool]:
        """Returns a launch's estimate, and whether it stores integers that steer later launches."""
        steering = [
            t for t in given if not t.is_floating_point() and t.numel() <= _LARGEST_STEERING_TENSOR
        ]
        saved = [tensor.clone() for tensor in steering]

        def undo() -> None:
            for tensor, before in zip(steering, saved, strict=True):
                if not torch.equal(tensor, before):
                    tensor.copy_(before)

        profile = partial(self._write_profile, binary) if self._profiles else None
        estimate, stored_to = launches.estimate(binary, launch, undo, self._effort, profile)
        stored = (memory for memory, hit in zip(launch.tensors, stored_to, strict=True) if hit)
        return estimate, any(not memory.drops_stores for memory in stored)

    def _write_profile(self, binary: Binary, counts: Any, timing: Any) -> None:
        assert self._profiles
        cycles, lines = timing.cycles_before, [one.line for one in binary.instructions]
        total, rows = sum(cycles), zip(counts.executions, counts.serial_waits, cycles, strict=True)
        margins = {
            line: f"{executions:10}{waits or '':>14}{before / total:8.2%}"
            for line, (executions, waits, before) in zip(lines, rows, strict=True)
            if executions
        }
        text = enumerate(binary.listing.read_text().splitlines(), 1)
        annotated = (f"{margins.get(number, ''):32}  {line}" for number, line in text)
        path = self._profiles / self.simulated.name / f"{binary.name}.asm"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(["executions  serial waits    time", *annotated]))

    def add_torch_kernel(self, name: str, size: int, operations: float = 0) -> None:
        """Appends a roofline estimate for a kernel of torch's that moves `size` bytes."""
        if self._estimates is not None:
            self._estimates.append(launches.by_arithmetic(name, self.simulated, size, operations))

    def matmul(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if out is None:
            out = x.new_empty(*x.shape[:-1], weight.shape[0])
        size = x.nbytes + weight.nbytes + out.nbytes
        self.add_torch_kernel("oneDNN GEMM", size, 2 * x.numel() * weight.shape[0])
        return out

    def int8_matmul(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        out = x.new_empty(len(x), len(weight), dtype=torch.int32)
        size = x.nbytes + weight.nbytes + out.nbytes
        # XMX takes int8 at twice the rate of 16-bit values.
        self.add_torch_kernel("oneDNN int8 GEMM", size, x.numel() * len(weight))
        return out


def run_on(card: str, work: Callable[..., Any], what: str | list[str], **settings: Any) -> Any:
    """Returns `work(device, what)` on an estimating device for `card`.

    Whatever it prints goes to standard error, since standard output may be JSON.
    """
    print(
        f"Estimating {what if isinstance(what, str) else 'the cases'} on the {card}",
        file=sys.stderr,
    )
    torch.set_num_threads(1)  # several of these run side by side
    device = EstimatingDevice(card, **settings)
    with device.in_use(), contextlib.redirect_stdout(sys.stderr):
        return work(device, what)
