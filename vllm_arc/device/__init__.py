"""The device that this process computes on: the only code that knows xpu from cpu."""

from typing import TYPE_CHECKING

from vllm_arc import envs
from vllm_arc.device.errors import DeviceError

if TYPE_CHECKING:
    from vllm_arc.device.base import Device

__all__ = ["DeviceError", "current", "find", "use"]

_current: "Device | None" = None


def find() -> "Device | None":
    """The device that VLLM_ARC_DEVICE asks for; None if it is `auto` and there is no Intel GPU.
    No runtime is started yet."""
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


def current() -> "Device":
    device = _current or find()
    if device is None:
        from vllm_arc.device import xpu

        raise DeviceError(xpu.why_unusable())
    return device


def use(device: "Device | None") -> None:
    """Sets the device, in place of the one that the environment selects."""
    global _current
    _current = device
