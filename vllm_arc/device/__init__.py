"""The device that this process computes on. Only this package tells an xpu from the CPU."""

from typing import TYPE_CHECKING

from vllm_arc import envs
from vllm_arc.device.errors import DeviceError

if TYPE_CHECKING:
    from vllm_arc.device.base import Device

__all__ = ["DeviceError", "chosen_device", "current_device", "find_device", "use_device"]

_current: "Device | None" = None


def find_device() -> "Device | None":
    """Returns the device that VLLM_ARC_DEVICE asks for, without starting a runtime.

    The result is None if the variable is `auto` and there is no Intel GPU.
    """
    global _current
    if _current is None:
        from vllm_arc.device import cpu, xpu

        try:
            wanted = envs.device()
            for read in envs.VARIABLES.values():
                read()
        except ValueError as error:
            raise DeviceError(str(error)) from None
        if wanted == "cpu":
            _current = cpu.CpuDevice()
        elif (reason := xpu.why_unusable()) is None:
            _current = xpu.XpuDevice()
        elif wanted == "xpu":
            raise DeviceError(reason)
    return _current


def current_device() -> "Device":
    """Returns this process's device, or raises a DeviceError that says why there is none."""
    device = _current or find_device()
    if device is None:
        from vllm_arc.device import xpu

        raise DeviceError(xpu.why_unusable())
    return device


def use_device(device: "Device | None") -> None:
    """Sets the device, in place of the one that the environment selects."""
    global _current
    _current = device


def chosen_device() -> "Device | None":
    """Returns the device if one has been found or set already, and does not look for one."""
    return _current
