"""Gives the NVIDIA GPU to each process that a server or an engine of several ranks spawns."""

from tests.rehearsal.device import CudaDevice
from vllm_arc.device import use_device

use_device(CudaDevice())
