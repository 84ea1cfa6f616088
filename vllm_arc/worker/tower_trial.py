"""Runs a small input of each modality through the model's tower, to learn whether it is served.

A tower is served if its code runs on this device, whatever its name. The trial also shows what
torch computes in it, which the walk over its layers cannot: much of that is in plain functions.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config.multimodal import ImageDummyOptions, MultiModalDummyOptions, VideoDummyOptions
from vllm.logger import init_logger
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.processing import TimingContext

from vllm_arc.config import modalities
from vllm_arc.device import DeviceError
from vllm_arc.parallel.communicator import first_problem

logger = init_logger(f"vllm.{__name__}")

_SMALL = MultiModalDummyOptions(
    image=ImageDummyOptions(width=224, height=224),
    video=VideoDummyOptions(width=224, height=224, num_frames=2),
)


class _TorchOperations(TorchDispatchMode):
    """Collects the names of torch's operations that make floats from floats."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__.strip("_")
        on_floats = all(torch.is_tensor(x) and x.is_floating_point() for x in (result, *args[:1]))
        if args and on_floats and not (op.is_view or "empty" in name):
            self.names.add(name)
        return result


def _try(runner: Any, modality: str) -> str | None:
    """Returns why the modality cannot be encoded, or logs what torch did for it."""
    model = runner.model_config
    try:
        processor = MULTIMODAL_REGISTRY.create_processor(model)
        inputs = processor.get_dummy_inputs(model.max_model_len, {modality: 1}, _SMALL)
        item = processor.apply(inputs, TimingContext(enabled=False))["mm_kwargs"][modality][0]
        with _TorchOperations() as operations:
            runner.model_state.encoder_runner.execute_mm_encoder([(modality, item)])
    except (DeviceError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a missing CUDA operation, Triton or a library may raise anything
        logger.debug("The trial of %s input failed", modality, exc_info=True)
        return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
    names = ", ".join(sorted(operations.names))
    logger.info("The tower encodes %s input, with these of torch's operations: %s", modality, names)
    return None


def unserved_modalities(runner: Any) -> Iterator[str]:
    """Yields the modalities whose trial fails. All ranks must call this, and they agree."""
    model = runner.model_config
    if not model.supports_multimodal_inputs or model.is_encoder_decoder:
        return
    if model.skip_tokenizer_init or model.multimodal_config.skip_mm_profiling:
        return
    for modality in modalities.accepted(model):
        if problem := first_problem(_try(runner, modality) if runner.is_first_pp_rank else None):
            logger.warning(
                "The model starts without %s input, because vLLM's code for it cannot run here "
                "(%s). Such requests are refused.",
                modality,
                problem,
            )
            yield modality
