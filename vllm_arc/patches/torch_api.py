"""Stand-ins for the streams, events and graphs of `torch.cuda`, which vLLM's runner names."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from vllm_arc.device.base import Device


class _Finished:
    """Stands in for a stream or an event on the CPU device, where every call is synchronous."""

    device = torch.device("cpu")

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def synchronize(self, *args: object) -> None:
        pass

    record = wait = wait_stream = wait_event = synchronize

    def query(self) -> bool:
        return True


def _new_no_op() -> Callable[..., None]:
    """Returns a new no-op. Dynamo keys its handlers on torch's functions, and rejects repeats."""
    return lambda *args, **kwargs: None


def torch_replacements(device: Device) -> list[tuple[Any, str, Any]]:
    """Returns the (owner, attribute, replacement) triples that make vLLM's runner use `device`.

    On a card, the names are those that vLLM's own XPU runner replaces. The CPU device also needs
    the generic accelerator API replaced, because torch has no accelerator there.
    """
    if device.torch_type == "cuda":
        return []
    # Gemma 4's tower sizes its batches by this, and not every driver tells the free memory.
    memory = (
        torch.accelerator,
        "get_memory_info",
        lambda *_: (device.free_memory(), device.total_memory()),
    )
    if device.is_gpu:
        api = getattr(torch, device.torch_type)

        def event(enable_timing: bool = False, *_: object, **__: object) -> Any:
            return api.Event(enable_timing)  # an XPU event takes none of CUDA's other options

        same_on_xpu = ("current_stream", "stream", "set_stream", "graph", "graph_pool_handle")
        # partial() makes each a new object, because Dynamo rejects one function under two names.
        return [
            memory,
            (torch.cuda, "Stream", api.Stream),
            (torch.cuda, "Event", event),
            (torch.cuda, "CUDAGraph", api.XPUGraph),
            (torch.cuda, "default_stream", functools.partial(api.current_stream)),
            *(
                (torch.cuda, name, functools.partial(getattr(api, name)))
                for name in (*same_on_xpu, "is_current_stream_capturing")
            ),
        ]
    no_ops = ("synchronize", "set_stream", "empty_cache", "empty_host_cache")
    return [
        memory,
        (torch, "Stream", _Finished),
        (torch, "Event", _Finished),
        (torch.cuda, "Stream", _Finished),
        (torch.cuda, "Event", _Finished),
        (torch.cuda, "current_stream", lambda *args: _Finished()),
        (torch.cuda, "default_stream", lambda *args: _Finished()),
        (torch.cuda, "set_stream", _new_no_op()),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (torch.cuda, "stream", lambda stream: contextlib.nullcontext()),
        (torch.accelerator, "current_stream", lambda *args: _Finished()),
        (torch.Tensor, "record_stream", _new_no_op()),
        *((torch.accelerator, name, _new_no_op()) for name in no_ops),
    ]
