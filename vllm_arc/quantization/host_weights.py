"""Keeps weights in pinned host memory, as --cpu-offload-gb and --cpu-offload-params ask.

Each weight moves as soon as it has its final form, so the card never holds more than one of them:
a 16-bit weight when its layer is made, and a quantized one when it is packed. vLLM's own offloader
moves parameters, which the packed weights are not, and leaves out the embedding.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

from torch import Tensor
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_arc.device import current_device, pinned_memory
from vllm_arc.patches import on_demand

logger = init_logger(f"vllm.{__name__}")

# In --cpu-offload-params this names the embedding table, whatever the model calls it.
EMBEDDING = "embed_tokens"
_NARROWEST = 16  # vLLM keeps the few taps of a convolution in a linear layer too

Mover = Callable[[Iterable[Tensor]], None]


def _leave(tensors: Iterable[Tensor]) -> None:
    """Is the mover of a weight that stays on the card."""


class HostWeights:
    """Chooses the weights of one model that go to the host, and moves them."""

    _choosing: ClassVar["HostWeights | None"] = None

    def __init__(self, config: VllmConfig) -> None:
        settings, model = config.offload_config.uva, config.model_config
        self._budget, self._names = settings.cpu_offload_gb * 2**30, settings.cpu_offload_params
        self._is_tied = getattr(model.hf_text_config, "tie_word_embeddings", False)
        # A stage of a pipeline may rightly lack a weight.
        self._unmatched = set(
            self._names if config.parallel_config.pipeline_parallel_size == 1 else ()
        )
        self.count = self.nbytes = 0

    @contextlib.contextmanager
    def choosing(self) -> Iterator[None]:
        """Applies the settings to the layers that are made within this context."""
        if not self._budget:
            yield
            return
        HostWeights._choosing = self
        try:
            with on_demand.after_making_16_bit_weights(self._move_parameter):
                yield
        finally:
            HostWeights._choosing = None
        if self._unmatched:
            raise ValueError(
                f"--cpu-offload-params names {', '.join(sorted(self._unmatched))}, but no linear "
                "layer, experts or untied head of this model is called so. Use whole parts of "
                f"vLLM's names, such as {EMBEDDING}, experts, qkv_proj, gate_up_proj or down_proj."
            )

    @classmethod
    def mover_for(cls, layer: Any, prefix: str) -> Mover:
        """Returns what a layer that is being made must call with its weight's final tensors."""
        own = cls._choosing
        return own._move if own and own._is_chosen(layer, prefix) else _leave

    def _is_chosen(self, layer: Any, prefix: str) -> bool:
        is_head = isinstance(layer, ParallelLMHead)
        is_table = isinstance(layer, VocabParallelEmbedding) and not is_head
        if is_head and self._is_tied:  # its weight is about to be replaced with the table
            return False
        if not self._names:
            # A head is read at every step like any weight, but would overshoot the budget by more.
            return not (is_head or (is_table and self._is_tied))
        prefixes = prefix, EMBEDDING * is_table, "lm_head" * is_head
        paths = [f".{one}.{name}." for one in prefixes for name in layer._parameters]
        matched = {name for name in self._names if any(f".{name}." in path for path in paths)}
        self._unmatched -= matched
        return bool(matched)

    def _move_parameter(self, layer: Any) -> None:
        if min(layer.weight.shape) >= _NARROWEST and not layer.weight.is_meta:
            self.mover_for(layer, layer.prefix)([layer.weight])

    def _move(self, tensors: Iterable[Tensor]) -> None:
        """Moves in place. As in vLLM, the weight that fills the budget may go beyond it."""
        if self.nbytes < self._budget:
            self.count += 1
            for tensor in tensors:
                tensor.data = pinned_memory.copy_of(tensor.data)
                self.nbytes += tensor.nbytes
            # Otherwise a smaller weight would settle in the freed segment, and keep all of it.
            current_device().release_cached_memory()

    def log(self) -> None:
        if self._budget:
            logger.info(
                "Weights in host RAM: %d, of %.2f GiB. Kernels read them over the bus.",
                self.count,
                self.nbytes / 2**30,
            )
