"""Takes vLLM from `--device xpu` to the point where it would allocate on the card. It is a
process of its own because a platform is chosen once."""

import os
import sys
from unittest import mock

from tests.plugin.stand_in import B580, Xpu


def main(model):
    del os.environ["VLLM_ARC_DEVICE"]
    os.environ["VLLM_ARC_SELFTEST"] = "off"  # it would allocate
    import torch._dynamo  # asks torch._C about XPUs if torch.xpu has any

    xpu = Xpu(B580)._install(setattr)

    from vllm import AsyncEngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.utils.network_utils import get_open_port

    from vllm_arc.device import current_device

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    arguments = parser.parse_args(["--model", model, "--device", "xpu", "--skip-tokenizer-init"])
    config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config()
    assert (current_platform.dispatch_key, current_device().dist_backend) == ("XPU", "xccl")
    scheduling = config.scheduler_config
    assert (scheduling.max_num_batched_tokens, scheduling.max_num_seqs) == (2048, 64)  # of 12 GiB
    assert config.device_config.device.type == "xpu"

    current_platform.register_triton_kernel_overrides()
    worker_class = resolve_obj_by_qualname(config.parallel_config.worker_cls)
    with set_current_vllm_config(config), mock.patch.object(worker_class, "_make_model_runner"):
        worker = worker_class(config, 0, 0, f"tcp://127.0.0.1:{get_open_port()}")
        worker.init_device()
    assert worker.device == torch.device("xpu:0") and ("set_device", 0) in xpu._calls
    assert 0.9 < xpu._share < 1  # the allocator has its limit
    assert torch.distributed.get_backend() == "gloo"
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
