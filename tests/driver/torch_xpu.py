"""What vllm-arc calls of torch.xpu, on the real SYCL runtime. It has no tensors: a Buffer takes
their place in launches, and a copy to a card stays on the host."""

import contextlib
import ctypes
import json
import os
from collections import Counter
from ctypes import c_char_p, c_size_t, c_void_p
from functools import cache, partial
from types import SimpleNamespace

import torch

from vllm_arc.device import runtime

runtime.launcher()  # loads the SYCL runtime
_sycl = ctypes.CDLL(os.path.join(os.environ["STAND_IN_DIRECTORY"], "xpu.so"))
_sycl.properties.restype = c_char_p
for _function in (_sycl.new_queue, _sycl.allocate, _sycl.begin_native_graph, _sycl.end_graph):
    _function.restype = c_void_p

_started = False
_device = 0
_stream = 0  # 1 is the side stream
claims = []  # the pools that the allocator is routing allocations to
references = Counter()  # to each pool
native_attempts = 0


def counted(what):
    """Counts the "kernels" that reached a card, the "exports" of memory from one, or the
    "card_bytes" that the driver holds."""
    return ctypes.c_uint64.in_dll(ctypes.CDLL(None), f"stand_in_{what}").value


@cache
def _queue(device, stream):
    init()
    return c_void_p(_sycl.new_queue(device))


class Buffer:
    def __init__(self, dtype):
        self.dtype = dtype

    def get_device(self):
        return _device

    def data_ptr(self):
        return _memory(_device)


@cache
def _memory(device):
    return _sycl.allocate(_queue(device, 0), c_size_t(1 << 20))


@contextlib.contextmanager
def segments(sizes):
    """Holds memory on the card, and frees it as torch's allocator does in empty_cache()."""
    queue = _queue(_device, 0)
    held = [c_void_p(_sycl.allocate(queue, c_size_t(size))) for size in sizes]
    yield
    for memory in held:
        _sycl.release(queue, memory)


def init():
    global _started
    _started = bool(_sycl.device_count())


def device_count():
    """torch counts through Sysman, which starts no runtime, until it has started one."""
    if _started:
        return _sycl.device_count()
    memories = sorted(map(int, os.environ["STAND_IN_CARDS"].split()[6::7]), key=lambda gib: not gib)
    if mask := os.environ.get("ZE_AFFINITY_MASK"):
        memories = [gib for number, gib in enumerate(memories) if str(number) in mask.split(",")]
    return sum(map(bool, memories)) or len(memories)


def get_device_properties(device=None):
    init()
    return SimpleNamespace(**json.loads(_sycl.properties(device)))


def set_device(device):
    global _device
    init()
    _device = device


def synchronize(device=None):
    for stream in (0, 1):
        _sycl.finish(_queue(device, stream))


def mem_get_info(device=None):
    raise RuntimeError("A stand-in card has no Sysman.")


@contextlib.contextmanager
def stream(stream):
    global _stream
    before, _stream = _stream, stream
    try:
        yield
    finally:
        _stream = before


def _begin_pool(device, pool):
    claims.append(pool)
    references[pool] += 1


def _end_pool(device, pool):
    if pool not in claims:
        raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
    claims.remove(pool)


def _release_pool(device, pool):
    assert references[pool] > 0
    references[pool] -= 1


class XPUGraph:
    """Its steps are in the order of torch's XPUGraph.cpp, where the pool comes before the graph."""

    _graph = None

    def capture_begin(self, pool=None):
        global native_attempts
        native_attempts += 1
        self._pool = pool
        _begin_pool(_device, pool)
        self._recording = _sycl.begin_native_graph(_queue(_device, _stream))
        if not self._recording:
            raise RuntimeError("The device does not support native graph recording.")

    def capture_end(self):
        self._graph = c_void_p(_sycl.end_graph(c_void_p(self._recording)))
        _end_pool(_device, self._pool)

    def replay(self):
        _sycl.replay(_queue(_device, _stream), self._graph)

    def reset(self):
        if self._graph:
            self._graph = None
            _release_pool(_device, self._pool)

    __del__ = reset


def _staying_on_the_host(tensor, *where, to=torch.Tensor.to, **options):
    return tensor if where and str(where[0]).startswith("xpu") else to(tensor, *where, **options)


def install():
    own = (init, device_count, get_device_properties, set_device, synchronize, mem_get_info)
    generator = SimpleNamespace(clone_state=object, graphsafe_set_state=lambda state: None)
    vars(torch.xpu).update(
        {function.__name__: function for function in (*own, stream, XPUGraph)},
        _is_compiled=lambda: True,
        is_available=lambda: device_count() > 0,
        is_initialized=lambda: _started,
        Stream=lambda: 1,
        graph_pool_handle=partial(next, ((0, number) for number in range(1, 1000))),
        default_generators=[generator] * 2,
    )
    torch._C._xpu_getCurrentRawStream = lambda device: _queue(device, _stream).value
    torch._C._xpu_beginAllocateCurrentThreadToPool = _begin_pool
    torch._C._xpu_endAllocateToPool = _end_pool
    torch._C._xpu_releasePool = _release_pool
    torch.Tensor.to = _staying_on_the_host
