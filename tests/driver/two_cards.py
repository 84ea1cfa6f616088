"""One of two ranks, each on a stand-in card: python -m ... FUNCTION RANK DIRECTORY"""

import ctypes
import json
import resource
import sys
from ctypes import byref, c_size_t, c_void_p

import torch
import torch.distributed as dist

from tests.driver import torch_xpu
from vllm_arc.device import current_device, runtime
from vllm_arc.parallel import oneccl
from vllm_arc.parallel.rendezvous import Group
from vllm_arc.parallel.segment import Segment

_FLOAT16, _SUM = 6, 0  # as oneCCL numbers them


def _launched(action):
    current_device().synchronize()
    before = torch_xpu.counted("kernels")
    result = action()
    current_device().synchronize()
    return result, torch_xpu.counted("kernels") - before


def all_reduce(group):
    """Makes the calls of torch's ProcessGroupXCCL. Returns the kernels of each all-reduce."""
    ccl = ctypes.CDLL(str(runtime.library("oneccl", "libccl.so.2")))  # as `import torch` would
    oneccl.load(on_one_machine=True)

    class UniqueId(ctypes.Structure):
        _fields_ = (("data", ctypes.c_ubyte * 4096),)

    own, communicator = UniqueId(), c_void_p()
    assert group.rank or ccl.onecclGetUniqueId(byref(own)) == 0
    first = UniqueId.from_buffer_copy(bytes.fromhex(group.exchange("id", bytes(own).hex())[0]))
    assert ccl.onecclSetDevice(0) == 0
    assert ccl.onecclCommInitRank(byref(communicator), c_size_t(2), first, group.rank) == 0
    queue, kernels = torch_xpu._queue(0, 0), []
    for count in (5120, 512 * 5120):
        x, out = (c_void_p(torch_xpu._sycl.allocate(queue, c_size_t(2 * count))) for _ in "xo")
        arguments = x, out, c_size_t(count), _FLOAT16, _SUM, communicator, queue
        status, launches = _launched(lambda arguments=arguments: ccl.onecclAllReduce(*arguments))
        assert status == 0
        kernels.append(launches)
    return kernels


def shared_memory(group):
    """Has the card store a word in the segment, and returns the words of all ranks."""
    device, segment = current_device(), Segment(group.rank, 2, group.exchange)
    memory = segment.memory
    address = device._map(memory.data_ptr(), memory.nbytes)
    kernel = device.manifest.kernels["publish_slot"]
    arguments = {name: 1 for name, kind, *_ in kernel.fields if kind != "P"}
    arguments["slots"] = torch_xpu.Buffer(torch.uint8)
    arguments["slots"].data_ptr = lambda: address
    _, launches = _launched(lambda: device.kernels[kernel.name].launch(1, 64, **arguments))
    # No kernel executes, so the stand-in stores through the address that the driver has bound.
    word = c_void_p(address + memory.nbytes - 8 * (1 + group.rank))
    ctypes.CDLL(None).stand_in_store(group.rank, word, ctypes.c_uint64(7 + group.rank))
    group.exchange("the stores", None)
    return {
        "is host memory to SYCL": bool(torch_xpu._sycl.is_host(torch_xpu._queue(0, 0), word)),
        "launches": launches,
        "words": memory.view(torch.int64)[-2:].tolist(),
    }


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (40, 40))  # a hang in oneCCL spins
    function, rank, directory = sys.argv[1:]
    ranks = Group("tp", [0, 1], int(rank), dist.FileStore(f"{directory}/store", -1))
    result = globals()[function](ranks)
    ranks.exchange("the end", None)
    print("\nRESULT", json.dumps(result), flush=True)
