"""Names the long waits of a start that vLLM passes in silence."""

import functools

from vllm.model_executor.model_loader import weight_utils
from vllm.model_executor.models import registry

from vllm_arc.utils.progress import DownloadBar, waiting


@functools.cache
def apply() -> None:
    weight_utils.DisabledTqdm = DownloadBar
    inspecting = waiting("Inspecting the model's architecture, which is needed only once")
    registry._run_in_subprocess = inspecting(registry._run_in_subprocess)
