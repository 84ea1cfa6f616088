"""An Intel GPU, through torch.xpu."""

from functools import cached_property

import torch

from vllm_arc.device.cards import Capabilities, Card, identify
from vllm_arc.device.gpu import GpuDevice

_OR_THE_CPU = "To run the same kernels on the CPU instead, set VLLM_ARC_DEVICE=cpu."


def why_unusable() -> str | None:
    """What stands between this process and an Intel GPU, and the fix; None if nothing does."""
    if not torch.xpu._is_compiled():
        return (
            f"No Intel GPU can be used: torch {torch.__version__} is not an xpu build. Install "
            'one with `uv pip install --torch-backend xpu --reinstall "torch==2.14.*" '
            f"torchvision`, or run `make setup` on the machine with the card. {_OR_THE_CPU}"
        )
    if not torch.xpu.is_available():
        return (
            "No Intel GPU can be used: torch finds none. Check that Intel's GPU driver "
            "(libze-intel-gpu1) and the Level Zero loader (libze1) are installed, that you may "
            "open /dev/dri/renderD* (join the group that owns it), and that ZE_AFFINITY_MASK and "
            f"ONEAPI_DEVICE_SELECTOR do not hide the card. {_OR_THE_CPU}"
        )
    return None


class XpuDevice(GpuDevice):
    torch_type = "xpu"
    dist_backend = "xccl"

    @cached_property
    def card(self) -> Card:
        gpu = torch.xpu.get_device_properties(self._index)
        return identify(
            Capabilities(
                device_id=gpu.device_id,
                name=gpu.name,
                engines=gpu.gpu_eu_count,
                subgroup_sizes=tuple(gpu.sub_group_sizes),
                has_dpas=gpu.has_subgroup_matrix_multiply_accumulate,
                has_2d_block_io=gpu.has_subgroup_2d_block_io,
            )
        )
