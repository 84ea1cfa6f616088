"""A worker for servers, on whose card another program holds all memory while a file exists."""

import os

from vllm_arc.device import current_device
from vllm_arc.worker.worker import ArcWorker


class Worker(ArcWorker):
    def init_device(self):
        super().init_device()
        device, flag = current_device(), os.environ["TAKEN_FLAG"]
        is_last = self.rank == self.parallel_config.world_size - 1
        free = device.max_free_memory
        device.max_free_memory = lambda: 0 if is_last and os.path.exists(flag) else free()
