from typing import Any

from tqdm import tqdm
from vllm.logger import init_logger
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_arc import device
from vllm_arc.layers import bind_kernels
from vllm_arc.quantization.method import Progress
from vllm_arc.worker.checkpoints import naming_damaged_files

logger = init_logger(f"vllm.{__name__}")


class ArcModelRunner(GPUModelRunner):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        Progress.reset()
        with naming_damaged_files(self.vllm_config):
            super().load_model(*args, **kwargs)
        on = device.current()
        self.kernel_report = bind_kernels(self.get_model(), self.model_config.dtype)
        names = sorted(self.kernel_report.kernel_names())
        for name in tqdm(names, "Building kernels", disable=not self.load_config.use_tqdm_on_load):
            on.kernels[name]
        lines = "\n  ".join(self.kernel_report.lines())
        logger.info("The %s kernels that serve this model:\n  %s", on.manifest.target, lines)
