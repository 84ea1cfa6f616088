"""The device to measure: an Intel GPU, an NVIDIA GPU or the CPU device, whichever comes first."""

import importlib
import os
import subprocess
import sys

import torch

from vllm_arc import device
from vllm_arc.device.cpu import CpuDevice


def choose_device(build: bool) -> None:
    """Makes the best available device the current one. Call it before vLLM is imported.

    On an NVIDIA GPU, `build` says whether to build the kernels first.
    """
    if device.find_device():
        return
    # vLLM inspects models in a process of its own, which needs a platform too.
    os.environ["VLLM_ARC_DEVICE"] = "cpu"
    if not torch.cuda.is_available():
        return device.use_device(CpuDevice())
    if build:
        subprocess.run([sys.executable, "-m", "tests.rehearsal.build"], check=True)
    device.use_device(importlib.import_module("tests.rehearsal.device").CudaDevice())


def inspect_models_in_this_process() -> None:
    """vLLM would inspect a model in a new process, which has not chosen our device."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()
