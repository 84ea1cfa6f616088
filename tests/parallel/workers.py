"""Workers with a fault, for --worker-cls, and what tests ask of any worker."""

import os
import time

import torch
from vllm.distributed import get_pp_group

from vllm_arc.device import current_device
from vllm_arc.device.graphs import is_capturing
from vllm_arc.parallel import communicator, links
from vllm_arc.parallel.staging import StagingKernels
from vllm_arc.worker.worker import ArcWorker

MASK_AT_IMPORT = os.environ.get("ZE_AFFINITY_MASK")


class Reporting(ArcWorker):
    def report(self):
        runner = self.model_runner
        graphs = runner.cudagraph_manager
        problems = runner.fusion_report.problem, graphs.problem
        pipeline = get_pp_group().device_communicator
        return {
            "mask": MASK_AT_IMPORT,
            "problems": problems,
            "collectives in graphs": graphs.holds_collectives,
            "fused norms": runner.fusion_report.fused["all-reduce + RMSNorm"],
            "pipeline": pipeline and pipeline.link.name,
            "choices": repr(current_device().choices),
            "tuned": len(self.tuned_plans.entries),
            "kernels": "\n".join(runner.kernel_report.lines()),
        }


class FailsInACapture(Reporting):
    """The second rank has a fault that the link's trial, in another process, did not have."""

    def spoil(self, out):
        raise RuntimeError("It cannot be recorded")

    def init_device(self):
        def all_reduce(link, out, x, right=StagingKernels.all_reduce):
            right(link, out, x)
            if self.rank == 1 and is_capturing():
                self.spoil(out)

        StagingKernels.all_reduce = all_reduce
        super().init_device()


class ReplaysWrongly(FailsInACapture):
    def spoil(self, out):
        out.neg_()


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
