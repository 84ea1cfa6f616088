"""The pinned buffers through which vLLM's runner sends per-request state to the device."""

import torch
from vllm.v1.worker.gpu.buffer_utils import NonUvaBuffer


class MirroredBuffer(NonUvaBuffer):
    """Skips the copy to the device when the device holds the same bytes already.

    vLLM sends every table of sampling parameters for each new request, and the page counts at each
    step, though few of them change. No kernel writes to these buffers.
    """

    _sent: tuple[int | None, bytes] | None = None
    _view: torch.Tensor

    def uva(self, n: int | None = None) -> torch.Tensor:
        contents = n, self.np[:n].tobytes()
        if contents != self._sent:
            self._view, self._sent = super().uva(n), contents
        return self._view
