"""Workers that do not start, for --worker-cls."""

import time

from vllm_arc.device import DeviceError
from vllm_arc.worker.worker import ArcWorker


class Buggy(ArcWorker):
    def init_device(self):
        int("a bug")


class Slow(ArcWorker):
    def init_device(self):
        print("Taking a long time", flush=True)
        time.sleep(600)


class LastRankRefuses(ArcWorker):
    def determine_available_memory(self):
        if self.rank == self.parallel_config.world_size - 1:
            raise DeviceError("This card is too small.")
        return super().determine_available_memory()
