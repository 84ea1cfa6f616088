"""Workers with a fault, for --worker-cls, and what tests ask of any worker."""

import os
import time

import torch

from vllm_arc.device import current_device
from vllm_arc.parallel import communicator, links
from vllm_arc.worker.worker import ArcWorker

MASK_AT_IMPORT = os.environ.get("ZE_AFFINITY_MASK")


class Reporting(ArcWorker):
    def report(self):
        runner = self.model_runner
        problems = runner.fusion_report.problem, runner.cudagraph_manager.problem
        return {
            "mask": MASK_AT_IMPORT,
            "problems": problems,
            "choices": repr(current_device().choices),
            "tuned": len(self.tuned_plans.entries),
            "kernels": "\n".join(runner.kernel_report.lines()),
        }


class FlipsAByte(Reporting):
    def init_device(self):
        def all_reduce(link, out, x, right=links.Peer.all_reduce):
            right(link, out, x)
            if self.rank == 1 and out.nbytes > 4096:
                out.view(-1).view(torch.uint8)[-5] ^= 1

        links.Peer.all_reduce = all_reduce
        super().init_device()


class OnItsOwnMachine(Reporting):
    """With no peer path, and no memory that the ranks share."""

    def init_device(self):
        os.environ["VLLM_ARC_COLLECTIVES"] = "host"
        communicator.parallel_state.in_the_same_node_as = lambda *_, **__: [True, False]
        super().init_device()


class NeverJoins(ArcWorker):
    def init_device(self):
        time.sleep(3600 * (self.rank + self.parallel_config.data_parallel_rank))
        super().init_device()
