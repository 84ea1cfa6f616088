"""What only Level Zero itself offers, below SYCL and torch: its list of GPUs, and mapped memory.

A broken driver can crash or hang its caller, and a started one does not survive a fork.
"""

import ctypes
import os
from collections.abc import Callable, Iterator
from ctypes import byref, c_char, c_size_t, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

from vllm_arc.device.errors import DeviceError

_INIT_GPU_ONLY = 1
_STRUCTURE_DEVICE_PROPERTIES = 3
_STRUCTURE_HOST_ALLOCATION = 0x16
_STRUCTURE_SYSTEM_MEMORY = 0x20037
_STRUCTURE_PCI_PROPERTIES = 0x10008
_TYPE_GPU = 1
_FLAG_INTEGRATED = 1
_ERRORS = {
    0x70000001: "DEVICE_LOST",
    0x70010000: "INSUFFICIENT_PERMISSIONS",
    0x70020000: "DEPENDENCY_UNAVAILABLE",
    0x78000001: "UNINITIALIZED",
    0x78000002: "UNSUPPORTED_VERSION",
}


class _DeviceProperties(ctypes.Structure):
    """ze_device_properties_t, with the fields that are not read run together."""

    _fields_ = (
        ("stype", c_uint32),
        ("next", c_void_p),
        ("type", c_uint32),
        ("vendor_id", c_uint32),
        ("device_id", c_uint32),
        ("flags", c_uint32),
        ("unread", c_uint64 * 10),
        ("name", c_char * 256),
    )


class _PciProperties(ctypes.Structure):
    """ze_pci_ext_properties_t. The address is a domain, a bus, a device and a function."""

    _fields_ = (
        ("stype", c_uint32),
        ("next", c_void_p),
        ("address", c_uint32 * 4),
        ("unread", c_uint64 * 2),
    )


class _SystemMemory(ctypes.Structure):
    """ze_external_memmap_sysmem_ext_desc_t"""

    _fields_ = (("stype", c_uint32), ("next", c_void_p), ("address", c_void_p), ("size", c_uint64))


class _HostAllocation(ctypes.Structure):
    """ze_host_mem_alloc_desc_t"""

    _fields_ = (("stype", c_uint32), ("next", c_void_p), ("flags", c_uint32))


class Gpu(NamedTuple):
    """A GPU as Level Zero lists it."""

    number: int  # as ZE_AFFINITY_MASK counts, when it is not set
    device_id: int
    integrated: bool


def _call(function: Callable[..., int], *arguments: object) -> None:
    if result := function(*arguments):
        name = f"ZE_RESULT_ERROR_{_ERRORS[result]}" if result in _ERRORS else hex(result)
        raise DeviceError(f"{function.__name__} returned {name}.")


def _handles(function: Callable[..., int], *owner: c_void_p) -> list[c_void_p]:
    """Calls an enumerating function twice: first for the count, and then for the handles."""
    count = c_uint32()
    _call(function, *owner, byref(count), None)
    handles = (c_void_p * count.value)()
    _call(function, *owner, byref(count), handles)
    return [c_void_p(handle) for handle in handles[: count.value]]


def _address(loader: ctypes.CDLL, device: c_void_p) -> list[int]:
    """Returns the device's PCI address, or zeros where the driver does not know it."""
    found = _PciProperties(stype=_STRUCTURE_PCI_PROPERTIES)
    if hasattr(loader, "zeDevicePciGetPropertiesExt"):
        loader.zeDevicePciGetPropertiesExt(device, byref(found))
    return list(found.address)


def gpus() -> Iterator[Gpu]:
    """Yields the GPUs in the order that ZE_AFFINITY_MASK numbers them.

    Level Zero groups the GPUs by generation, but the mask counts through them all: discrete ones
    first, and then by PCI address.
    """
    loader = ctypes.CDLL("libze_loader.so.1")
    _call(loader.zeInit, _INIT_GPU_ONLY)
    by_address_alone = os.environ.get("ZE_ENABLE_PCI_ID_DEVICE_ORDER", "0") not in ("", "0")
    listed = []
    for driver in _handles(loader.zeDriverGet):
        for device in _handles(loader.zeDeviceGet, driver):
            found = _DeviceProperties(stype=_STRUCTURE_DEVICE_PROPERTIES)
            _call(loader.zeDeviceGetProperties, device, byref(found))
            if found.type == _TYPE_GPU:
                integrated = bool(found.flags & _FLAG_INTEGRATED)
                place = integrated and not by_address_alone, _address(loader, device)
                listed.append((place, found.device_id, integrated))
    for number, (_, device_id, integrated) in enumerate(sorted(listed, key=lambda gpu: gpu[0])):
        yield Gpu(number, device_id, integrated)


def map_host_memory(context: int, address: int, size: int) -> int:
    """Makes whole pages of this process a host allocation of `context`, and returns its address.

    SYCL has a call for this only from 2026.2 on, whereas the driver has had it since 25.40.
    """
    pages = _SystemMemory(_STRUCTURE_SYSTEM_MEMORY, None, address, size)
    wanted, mapped = (
        _HostAllocation(_STRUCTURE_HOST_ALLOCATION, ctypes.addressof(pages)),
        c_void_p(),
    )
    allocate = ctypes.CDLL("libze_loader.so.1").zeMemAllocHost
    _call(allocate, c_void_p(context), byref(wanted), c_size_t(size), c_size_t(0), byref(mapped))
    return mapped.value or 0
