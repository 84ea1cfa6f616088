"""vLLM's default model loader, extended to refuse a checkpoint that does not match the model."""

import contextlib
import time
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.models.utils import PPMissingLayer, StageMissingLayer

from vllm_arc.device import DeviceError, watchdog
from vllm_arc.gguf.paths import file_of
from vllm_arc.loading import missing_weights, recurrent_layers, tensor_order, unused_weights
from vllm_arc.loading.tensor_order import NamedTensor
from vllm_arc.patches import on_demand
from vllm_arc.quantization import unpacked_layers
from vllm_arc.quantization.configs import GgufConfig
from vllm_arc.quantization.linear_method import quantizes_while_loading
from vllm_arc.utils.messages import loading_cause

logger = init_logger(f"vllm.{__name__}")

_NAMES_SHOWN = 8
_DOWNLOAD_AGAIN = "Download it again, or check that its config.json belongs to these weights."
_OR_UNCHECKED = (
    """If they are known to be spare, add --model-loader-extra-config """
    """'{"enable_weights_track": false}'."""
)


def _loading_deadline() -> contextlib.AbstractContextManager[None]:
    return watchdog.deadline("loading weights", watchdog.START_UP_STEPS)


def _refuse_any(names: Iterable[str], problem: str, way_out: str) -> None:
    """Raises a ValueError that lists the first few `names`, if there are any."""
    if names := list(names):
        listed = ", ".join(names[:_NAMES_SHOWN])
        listed += f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
        raise ValueError(f"vllm-arc cannot load this checkpoint: {problem} {listed}. {way_out}")


def refuse_unloaded_embeddings(draft: torch.nn.Module) -> None:
    """Refuses a drafter with an embedding or head that it has neither loaded nor shared."""
    names = (name for name, p in draft.named_parameters() if p.dim() == 2 and not any(p.stride()))
    _refuse_any(names, "the drafter lacks", _DOWNLOAD_AGAIN)


def _stops_early(encoder: Any) -> bool:
    """Returns whether vLLM has left out a tower's last layers, whose outputs LLaVA does not use."""
    blocks = encoder._modules.get("layers")
    depth = getattr(vars(encoder).get("config"), "num_hidden_layers", 0)
    return isinstance(blocks, torch.nn.ModuleList) and len(blocks) < depth


class ArcModelLoader(DefaultModelLoader):
    """Loads a checkpoint block by block, and names any tensor that is missing or left over.

    Quantized layers are packed after each block, as soon as their tensors are complete.
    """

    enable_weights_track: bool | None

    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        self._checks = self.enable_weights_track is not False
        self.enable_weights_track = True  # so that track_weights_loading() is called
        self._ledger = unused_weights.Ledger()
        self._files: list[str] = []
        self._loaded: set[str] | None = None
        self._current: str | None = None  # the name of the tensor that the model is loading
        # A model may stop taking tensors early, which must not leave a deadline running.
        self._open = contextlib.ExitStack()

    def _prepare_weights(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_weights(*args, **kwargs)
        self._files = prepared[1]
        return prepared

    def _get_weights_iterator(self, source: Any) -> Iterator[NamedTensor]:
        tensors = super()._get_weights_iterator(source)  # may download, so it has no deadline
        names = [
            source.prefix + name for path in self._files for name in tensor_order.tensor_names(path)
        ]
        blocks = tensor_order.whole_blocks(tensors, names)
        return self._open.enter_context(contextlib.closing(self._hand_over(blocks)))

    def create_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> torch.nn.Module:
        if model_config.runner_type == "draft":
            # Nemotron's MTP head would keep one layer in the checkpoint's dtype.
            model_config.hf_text_config.dtype = model_config.dtype
        with contextlib.ExitStack() as stack:
            if model_config.quantization == GgufConfig.get_name():
                stack.enter_context(on_demand.quantizing_every_embedding(GgufConfig()))
            if (
                model_config.runner_type == "draft"
                and vllm_config.speculative_config.method != "mtp"
            ):
                stack.enter_context(on_demand.embeddings_allocated_on_loading())
            model = super().create_model(vllm_config, model_config, prefix)
        recurrent_layers.prepare(model)
        for layer in on_demand.tower_layers(model):
            on_demand.accept_flat_tower_names(layer)
            # A tower runs only large GEMMs, which quantizing would not speed up.
            if isinstance(layer, LinearBase) and hasattr(layer.quant_method, "keep_16_bit"):
                layer.quant_method.keep_16_bit()
        return model

    def get_all_weights(
        self, model_config: ModelConfig, model: torch.nn.Module
    ) -> Iterator[NamedTensor]:
        if not (path := file_of(model_config.hf_config)):
            return super().get_all_weights(model_config, model)
        from vllm_arc.loading import gguf_weights

        self.counter_before_loading_weights = time.perf_counter()
        blocks = gguf_weights.by_block(path, model, model_config)
        return self._open.enter_context(contextlib.closing(self._hand_over(blocks)))

    def _hand_over(self, blocks: Iterable[list[NamedTensor]]) -> Generator[NamedTensor, None, None]:
        """Yields the tensors to the model's loader, and packs finished layers after each block."""
        for block in blocks:
            with _loading_deadline():
                for self._current, tensor in block:
                    yield self._current, self._ledger.watch(self._current, tensor)
                self._current = None
                unpacked_layers.pack_complete_layers()

    def track_weights_loading(
        self, model: torch.nn.Module, loaded_weights: set[str] | None, quantized: bool = False
    ) -> None:
        self._loaded = loaded_weights

    def load_model(self, *args: Any, **kwargs: Any) -> torch.nn.Module:
        with self._open:
            return super().load_model(*args, **kwargs)

    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        self._ledger = unused_weights.Ledger()
        if self._checks:
            missing_weights.mark_unfilled(model)
        if quantizes_while_loading(model_config):
            logger.info("Quantizing the weights to %s as they load", model_config.quantization)
        with self._naming_the_tensor(), on_demand.noting_dropped_weights(unused_weights.mark_used):
            super().load_weights(model, model_config)
        self._open.close()
        self._open.enter_context(_loading_deadline())  # for what is packed after the last tensor
        if self._checks:
            self._account(model, model_config)

    @contextlib.contextmanager
    def _naming_the_tensor(self) -> Iterator[None]:
        """Rewrites an error from the model's loader so that it names the current tensor.

        vLLM answers a wrong name or shape with an assertion, or with a list of every parameter.
        """
        try:
            yield
        except (DeviceError, torch.OutOfMemoryError):
            raise
        except (AssertionError, AttributeError, LookupError, RuntimeError, ValueError) as error:
            cause = loading_cause(error)
            if self._current is None or cause.startswith("vllm-arc") or "UR_RESULT" in cause:
                raise
            raise ValueError(
                f"vllm-arc cannot load this checkpoint: the model has no place for {self._current} "
                f"in that shape ({cause or type(error).__name__}). {_DOWNLOAD_AGAIN}"
            ) from error

    def _account(self, model: torch.nn.Module, config: ModelConfig) -> None:
        """Refuses the checkpoint if a tensor is missing, too large or unused."""
        is_draft = config.runner_type == "draft"
        _refuse_any(
            missing_weights.unfilled(model, self._loaded, is_draft), "it lacks", _DOWNLOAD_AGAIN
        )
        if get_tp_group().is_last_rank:
            problem = "its config implies a smaller shape for"
            _refuse_any(self._ledger.too_large(), problem, _DOWNLOAD_AGAIN)
        is_partial = config.runner_type != "generate" or any(
            isinstance(layer, PPMissingLayer | StageMissingLayer) for layer in model.modules()
        )
        is_partial |= any(map(_stops_early, on_demand.tower_layers(model)))
        _refuse_any(
            self._ledger.unused(config.hf_text_config, is_partial),
            "the model that its config describes would not use",
            _OR_UNCHECKED,
        )
