"""Launches the model runner's bookkeeping kernels (csrc/runner/), which work row by row."""

from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.ops import launch_geometry

_ROW_ITEMS = 256


def launch_groups(name: str, groups: int, /, **arguments: object) -> None:
    """Launches a kernel whose work-groups each loop over one row."""
    device = current_device()
    threads = launch_geometry.group_threads(device.card, device.manifest.subgroup_size, _ROW_ITEMS)
    device.kernels[name].launch(groups, threads, **arguments)


def launch_per_request(name: str, rows: Tensor | int, /, **arguments: object) -> None:
    """Launches a kernel that gives each row a thread.

    `rows` is the number of rows, or their `idx_mapping` [rows], which is passed on to the kernel.
    """
    device = current_device()
    if isinstance(rows, Tensor):
        arguments["idx_mapping"], rows = rows, rows.shape[0]
    threads = device.manifest.subgroup_size
    device.kernels[name].launch(
        launch_geometry.ceil_div(rows, threads), threads, requests=rows, **arguments
    )
