"""Frees the device memory under live tensors, and brings it back at other addresses.

Resizing a storage to nothing frees it for all its views at once, so no holder of a tensor needs to
know. Only what has recorded an address goes stale: graphs, and tables of addresses.
"""

import gc
import logging
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import FrameType, FunctionType, ModuleType
from typing import IO

import torch
from torch import Tensor, UntypedStorage

from vllm_arc.device import current_device, watchdog

_PIECE_BYTES = 64 << 20
_READERS = 4  # one thread copies out of the page cache at a fraction of the bus's speed
# Everything in the process can be reached through these.
_NOT_FOLLOWED = (ModuleType, type, FrameType, logging.Logger)


def storages_of(*roots: object) -> set[UntypedStorage]:
    """Returns the device's storages that can be reached from `roots`, and that can be freed.

    torch cannot resize pinned_memory's storages, nor those on the CPU that NumPy shares.
    """
    device, found = current_device().torch_device, set()
    pending, seen = list(roots), {}
    while pending:
        if id(one := pending.pop()) in seen or issubclass(kind := type(one), _NOT_FOLLOWED):
            continue
        seen[id(one)] = one
        if kind is FunctionType:  # without its globals
            names = "__closure__", "__defaults__", "__kwdefaults__", "__dict__"
            pending += (getattr(one, name) for name in names)
            continue
        if issubclass(kind, Tensor):
            storage = Tensor.untyped_storage(one)  # type: ignore[arg-type]
            if storage.device == device and storage.resizable() and storage.nbytes():
                found.add(storage)
        pending += gc.get_referents(one)
    return found


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Parked:
    """Some storages, with the sizes that they have when they are allocated."""

    def __init__(self, storages: Iterable[UntypedStorage]) -> None:
        # Largest first: torch's allocator packs them best so, and the weights keep their places in
        # a file. torch keeps one Python object for a storage, so ties always fall alike.
        ordered = sorted(storages, key=lambda storage: (-storage.nbytes(), id(storage)))
        self._sizes = {storage: storage.nbytes() for storage in ordered}
        self.nbytes = sum(self._sizes.values())

    def free(self) -> None:
        for storage in self._sizes:
            storage.resize_(0)

    def allocate(self) -> None:
        """Gives the storages memory again, which is zeroed."""
        for storage, size in self._sizes.items():
            _bytes_of(storage.resize_(size)).zero_()

    def _pieces(self) -> Iterator[tuple[Tensor, Tensor, int]]:
        """Yields each piece on the device, a buffer for it on the host, and its place in a file."""
        buffer = torch.empty(_PIECE_BYTES, dtype=torch.uint8, pin_memory=current_device().is_gpu)
        offset = 0
        for storage in self._sizes:
            for piece in _bytes_of(storage).split(_PIECE_BYTES):
                yield piece, buffer[: len(piece)], offset
                offset += len(piece)

    def save(self, file: IO[bytes]) -> None:
        """Writes the contents to `file`. What it holds already is skipped, to spare an SSD."""
        written = os.fstat(file.fileno()).st_size
        for piece, staged, offset in self._pieces():
            with watchdog.deadline("copying its weights to the host"):
                contents = staged.copy_(piece).numpy().data
            if (
                offset >= written
                or os.pread(file.fileno(), len(piece), offset) != contents.tobytes()
            ):
                file.seek(offset)
                file.write(contents)
                file.flush()
        os.fsync(file.fileno())

    def load(self, file: IO[bytes]) -> None:
        def read(part: Tensor, offset: int) -> int:
            return os.preadv(
                file.fileno(), [part.numpy().data], offset + int(part.storage_offset())
            )

        with ThreadPoolExecutor(_READERS) as pool:
            for piece, staged, offset in self._pieces():
                parts = staged.split(_PIECE_BYTES // _READERS)
                if sum(pool.map(read, parts, [offset] * len(parts))) != len(piece):
                    raise OSError("the file of the weights has been cut short")
                with watchdog.deadline("copying its weights from the host"):
                    piece.copy_(staged)
