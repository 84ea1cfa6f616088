"""The layers that hold a checkpoint's tensors and are not packed yet.

A layer cannot tell by itself that it has them all, since zero points may or may not follow. So the
loader says when a block of the checkpoint is over.
"""

from typing import Protocol


class Packable(Protocol):
    def pack_if_complete(self) -> None: ...


_layers: dict[Packable, None] = {}


def add(layer: Packable) -> None:
    _layers[layer] = None


def pack_complete_layers() -> None:
    """Packs the layers that have all their tensors. Any other is added again by its next tensor."""
    while _layers:
        del _layers[layer := next(iter(_layers))]
        layer.pack_if_complete()


def forget() -> None:
    """Drops what a load that has failed left behind."""
    _layers.clear()
