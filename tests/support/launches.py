"""Lists what a piece of code makes the device do."""

import contextlib
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vllm_arc.device import current_device
from vllm_arc.device.base import Kernel
from vllm_arc.ops import linear, packed_gemm, tiled_gemm
from vllm_arc.ops.arrivals import arrival_counters
from vllm_arc.ops.moe import grouped

_NOT_WORK = ("empty", "empty_like", "new_empty", "empty_strided", "lift_fresh", "_unsafe_view")


class _TorchWork(TorchDispatchMode):
    def __init__(self, names):
        super().__init__()
        self.names = names

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        name = function.overloadpacket.__name__
        given, made = ([t for t in tree_leaves(x) if torch.is_tensor(t)] for x in (args, result))
        on_device = any(t.device.type == current_device().torch_type for t in given + made)
        storages = [{t.untyped_storage().data_ptr() for t in tensors} for tensors in (given, made)]
        is_view = made and storages[1] <= storages[0] and not function._schema.is_mutable
        if on_device and name not in _NOT_WORK and not is_view and all(t.numel() for t in made):
            self.names.append(f"torch.{name}")
        return result


def _forget_plans():
    linear.plan_dense_gemv.cache_clear()
    packed_gemm.plan_gemv.cache_clear()
    tiled_gemm.plan.cache_clear()
    grouped._kernel_for_rows.cache_clear()


@contextlib.contextmanager
def launches(dry=False):
    """The names of our kernels, and of torch's operations as "torch.add", in order. With
    `dry`, ours are neither built nor run."""
    names, device = [], current_device()
    real = device.kernels

    def launch(name, *args, **kwargs):
        names.append(name)
        if not dry:
            real[name].launch(*args, **kwargs)

    class Counted(dict):
        def __missing__(self, name):
            return Kernel(partial(launch, name), device.manifest.kernels[name].constants)

    _forget_plans()
    arrival_counters(device)  # allocated once for the process
    device.kernels = Counted()
    try:
        with _TorchWork(names):
            yield names
    finally:
        device.kernels = real
        _forget_plans()
