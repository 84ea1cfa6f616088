"""The interface of a device, and the kernels that are loaded on it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

import torch

from vllm_arc import envs
from vllm_arc.device import runtime
from vllm_arc.device.cards import Card
from vllm_arc.device.errors import DeviceError
from vllm_arc.device.graphs import KINDS, Graph
from vllm_arc.device.manifest import SHIPPED_KERNELS, KernelInfo, Manifest


@dataclass(frozen=True, slots=True)
class Kernel:
    """A kernel that is ready to launch, with its compile-time constants."""

    # launch(work_groups, threads_per_group, **the fields of the kernel's struct)
    launch: Callable[..., None]
    constants: Mapping[str, int]


class Kernels(dict[str, Kernel]):
    """Maps names to kernels. The driver finishes compiling each at its first look-up."""

    def __init__(self, device: "Device") -> None:
        self._device = device

    def __missing__(self, name: str) -> Kernel:
        info = self._device.manifest.kernels[name]
        try:
            loaded = self._device.load(info)
        except RuntimeError as error:
            # The driver's errors are plain RuntimeErrors. Subclasses come from torch or Dynamo, and
            # pass through.
            if type(error) is not RuntimeError:
                raise
            target = self._device.manifest.target
            advice = "" if target == "generic" else ", or set VLLM_ARC_KERNELS=generic"
            raise DeviceError(
                f"The driver could not build the {target} kernel {name}: {error}. "
                f"Update the driver{advice}."
            ) from error
        kernel = self[name] = Kernel(loaded.launch, info.constants)
        return kernel


class _BorrowedKernels(Kernels):
    """Another device's kernels, some of them under other names."""

    def __init__(self, lender: "Device", renamed: Mapping[str, str]) -> None:
        super().__init__(lender)
        self._renamed = renamed

    def __missing__(self, name: str) -> Kernel:
        return self._device.kernels[self._renamed.get(name, name)]


class Device(ABC):
    """One card, or the CPU: its memory, its queue, its graphs and its kernels."""

    torch_type: ClassVar[str]
    dist_backend: ClassVar[str]
    # Whether work is queued on streams, in memory that the host does not share.
    is_gpu: ClassVar[bool]
    # The most rows for which our 16-bit GEMV is used rather than matmul().
    dense_gemv_rows: ClassVar[int] = 4
    # About the FLOP/s of a large 16-bit GEMM. Graph sizes are chosen before the card is known, so
    # this is an assumed figure for any Arc card.
    matmul_rate: ClassVar[float] = 100e12
    # Whether a model's first start tunes its plans without being asked to.
    tunes_itself: ClassVar[bool] = False
    # How long the driver may keep freed memory for reuse, during which it does not count as free.
    reuse_seconds: ClassVar[float] = 0
    # The memory that the largest step allocates, once kv_cache_budget() has measured it.
    step_bytes = 0

    def __init__(self, target: str | None = None, kernel_directory: Path | None = None) -> None:
        self._target = target or envs.kernels()
        self._kernel_directory = kernel_directory or envs.kernel_directory() or SHIPPED_KERNELS
        self.kernels = Kernels(self)
        self.choices: Mapping[Any, Any] = {}  # the tuned plans; see ops/choices.py

    @property
    @abstractmethod
    def torch_device(self) -> torch.device: ...

    @property
    @abstractmethod
    def card(self) -> Card:
        """Returns the card's description.

        This starts the runtime, which does not survive a fork.
        """

    @property
    @abstractmethod
    def driver(self) -> str:
        """Returns the driver's version."""

    @property
    def largest_allocation(self) -> int | None:
        """Returns the limit on the bytes of one allocation, or None if there is none."""
        return None

    @property
    def is_integrated(self) -> bool:
        """Returns whether this is a GPU whose memory is the system's RAM."""
        return False

    @property
    def pci_address(self) -> str | None:
        """Returns the card's address, as in 0000:03:00.0, if it is an Intel card on the bus."""
        return None

    @property
    def uuid(self) -> str:
        """Returns what tells this card from others of its kind. An Intel GPU's holds its slot."""
        return ""

    @property
    def can_preempt(self) -> bool:
        """Returns whether the device can stop a running thread, to let other work through."""
        return True

    @property
    def longest_spin(self) -> float:
        """Returns the seconds for which a kernel may wait for another card."""
        return 10.0

    def in_order_of_preference(self) -> list[int]:
        """Returns the indices that select() takes, the best device first."""
        return [0]

    def mask_numbers(self) -> list[int]:
        """Returns each device's number for ZE_AFFINITY_MASK. The mask must not be set yet."""
        return sorted(self.in_order_of_preference())

    def on_a_side_stream(self) -> AbstractContextManager[object]:
        """Returns a context for a new thread, whose work then cannot block the main stream."""
        return nullcontext()

    def with_generic_kernels(self) -> "Device":
        """Returns a copy that uses the generic kernels.

        Launch plans are cached by device object, so none of this device's applies to the copy.
        """
        other = copy.copy(self)
        other._target, other._kernel_directory = "generic", SHIPPED_KERNELS
        other.kernels, other.choices = Kernels(other), {}
        vars(other).pop("manifest", None)
        return other

    def with_alternative(self, name: str) -> "Device":
        """Returns a copy on which an alternative tiling serves wherever its default would."""
        kernels, other = self.manifest.kernels, copy.copy(self)
        default = kernels[kernels[name].alternative_to or name]
        # It keeps the default's name, because ops cache names for the whole process.
        instead = replace(
            kernels[name], name=default.name, row_family=default.row_family, alternative_to=None
        )
        other.manifest = replace(self.manifest, kernels={**kernels, default.name: instead})
        other.kernels, other.choices = _BorrowedKernels(self, {default.name: name}), {}
        return other

    @abstractmethod
    def select(self, index: int) -> None:
        """Makes this process use the index-th device. Call it before anything is loaded."""

    @abstractmethod
    def synchronize(self) -> None: ...

    def synchronize_stream(self) -> None:
        """Waits for the current stream alone."""
        self.synchronize()

    def map_host_memory(self, memory: torch.Tensor) -> torch.Tensor:
        """Pins `memory`, which is whole pages of uint8, and returns it as kernels can take it.

        It stays mapped until the process ends.
        """
        return memory

    @abstractmethod
    def seed(self, seed: int) -> None: ...

    @abstractmethod
    def total_memory(self) -> int: ...

    @abstractmethod
    def free_memory(self) -> int:
        """Returns the bytes that this process can still allocate."""

    def max_free_memory(self) -> int:
        """Returns free_memory(), but with no allowance for other programs' unknown share."""
        return self.free_memory()

    def known_free_memory(self) -> int | None:
        """Returns free_memory(), or None if that is only an assumption."""
        return self.free_memory()

    def reserved_memory(self) -> int:
        """Returns the bytes that this process holds, including those cached for later tensors."""
        return self.allocated_memory()

    @abstractmethod
    def release_cached_memory(self) -> None:
        """Hands the memory of freed tensors back to the driver."""

    def pin(self, size: int) -> Any:
        """Returns the owner of `size` bytes of pinned host memory, which has a data_ptr()."""
        return self._launcher().HostMemory(self._queue_getter()(), size)

    @abstractmethod
    def allocated_memory(self) -> int:
        """Returns the bytes that this process has allocated."""

    @abstractmethod
    def peak_memory(self) -> int:
        """Returns the most bytes that this process has held at once."""

    @abstractmethod
    def kv_cache_budget(
        self, share: float, min_bytes: int, largest_step: Callable[[], None]
    ) -> int:
        """Returns the bytes for the KV cache, once the model is loaded.

        The engine may use `share` of the memory, and the longest request needs `min_bytes`.
        `largest_step` runs the model on its largest batch.
        """

    def limit_memory(self) -> None:  # noqa: B027
        """Makes it an error to allocate more than is free now, even if the driver overcommits."""

    def supported_graphs(self) -> tuple[str, ...]:
        """Returns the kinds of graph that the device reports, best first. See graphs.KINDS."""
        return ("list",)

    def graphs_to_try(self) -> tuple[str, ...]:
        """Returns the supported kinds of graph, or the one that VLLM_ARC_GRAPHS names."""
        chosen, supported = envs.graphs(), self.supported_graphs()
        if chosen not in ("auto", *supported):
            raise DeviceError(
                f"VLLM_ARC_GRAPHS={chosen} cannot be used: {self.card.name} has no "
                f"{KINDS[chosen]}. Unset the variable, or set it to {' or '.join(supported)}."
            )
        return supported if chosen == "auto" else (chosen,)

    @abstractmethod
    def capturing(self, kind: str | None = None) -> AbstractContextManager[Callable[[bool], Graph]]:
        """Returns a context for capturing graphs, which yields `new_graph(piecewise)`.

        The graphs are of that `kind`, or else of the first of graphs_to_try(). They share their
        memory, so a replay overwrites the results of the others. After a capture fails, make no
        more graphs in the same context.
        """

    def _launcher(self) -> ModuleType:
        return runtime.launcher()

    @abstractmethod
    def _queue_getter(self) -> Callable[[], int]:
        """Returns a function that gives the address of the queue to launch on."""

    def matmul(
        self,
        x: torch.Tensor,  # [..., K]
        weight: torch.Tensor,  # [N, K]
        bias: torch.Tensor | None,  # [N]
        out: torch.Tensor | None = None,  # [M, N]
    ) -> torch.Tensor:
        """Returns x @ weight.T + bias by torch's GEMM, which is oneDNN on Arc.

        `out` may be some columns of a wider matrix. If it is given, `x` must have two dimensions.
        """
        if out is None:
            return torch.nn.functional.linear(x, weight, bias)
        if bias is None:
            return torch.mm(x, weight.T, out=out)
        return torch.addmm(bias, x, weight.T, out=out)

    def int8_matmul(
        self,
        x: torch.Tensor,  # [M, K]
        weight: torch.Tensor,  # [N, K]
    ) -> torch.Tensor:
        """Returns x @ weight.T in int32. M must exceed 16, and K and N be multiples of 8."""
        return torch._int_mm(x, weight.T)

    @cached_property
    def manifest(self) -> Manifest:
        """Returns the manifest of the kernels that this device runs."""
        target = self.card.target if self._target == "auto" else self._target
        manifest = Manifest.read(self._kernel_directory / target)
        # Another generation's DPAS instructions would give undefined behaviour, and no error.
        if manifest.needs_xmx and target != self.card.target:
            raise DeviceError(
                f"VLLM_ARC_KERNELS={target} cannot run on {self.card.name}, which takes the "
                f"{self.card.target} kernels. Unset the variable, or set it to generic."
            )
        return manifest

    def row_variants(self, family: str) -> list[str]:
        """Returns the names of the kernels whose `row_family` is `family`, fewest rows first."""
        names = [name for name, k in self.manifest.kernels.items() if k.row_family == family]
        return sorted(names, key=lambda name: self.manifest.kernels[name].constants["rows"])

    def kernel_for_rows(self, family: str, rows: int) -> Kernel:
        """Returns the smallest variant that takes `rows` rows at once, or else the largest."""
        *smaller, largest = self.row_variants(family)
        fitting = (n for n in smaller if self.manifest.kernels[n].constants["rows"] >= rows)
        return self.kernels[next(fitting, largest)]

    def signature_of(self, info: KernelInfo) -> tuple[str, list[Any], int, int]:
        """Returns the arguments of the launcher's Signature.

        They are the kernel's name, its struct's fields and size, and the index of the GPU that its
        tensors must be on, or -1 for the CPU.
        """
        fields = [
            (name, kind, offset, dtype and getattr(torch, dtype))
            for name, kind, offset, dtype in info.fields
        ]
        return info.name, fields, info.bytes, self.torch_device.index if self.is_gpu else -1

    def load(self, info: KernelInfo) -> Any:
        """Returns the launcher's kernel object. The driver compiles it here."""
        launcher = self._launcher()
        queue, signature = self._queue_getter(), launcher.Signature(*self.signature_of(info))
        options, blocking = info.gpu_options if self.is_gpu else [], not self.is_gpu

        def make_kernel(module: bytes, **flags: bool) -> Any:
            return launcher.Kernel(queue, module, info.name, options, signature, blocking, **flags)

        return self._build(info.path.read_bytes(), make_kernel)

    def _build(self, spirv: bytes, make_kernel: Callable[..., Any]) -> Any:
        """Makes a kernel from SPIR-V. A device whose driver has no cache adds one here."""
        return make_kernel(spirv)
