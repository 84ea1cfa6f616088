"""Finds what `--quantization` would quantize in a checkpoint, by watching a load without data.

vLLM's model is built on the meta device and given tensors of the checkpoint's names and shapes. So
the answer is the loader's own, for any architecture.
"""

import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import cleanup_dist_env_and_memory, destroy_model_parallel
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

from vllm_arc import patches
from vllm_arc.patches import on_demand
from vllm_arc.quantization.linear_method import Progress, QuantizedLinearMethod
from vllm_arc.quantization.moe_method import ExpertsMethod
from vllm_arc.utils.messages import loading_cause

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Matrix:
    """A weight [n, k] to quantize: a tensor of the checkpoint, or one expert's part of one."""

    layer: str  # its name in the new checkpoint, without ".weight"
    view: Tensor  # on the meta device, with its offset and strides within the tensor

    def within(self, tensor: Tensor) -> Tensor:
        offset = tensor.storage_offset() + self.view.storage_offset()
        return tensor.as_strided(self.view.shape, self.view.stride(), int(offset))


class _SkippingCopies(TorchDispatchMode):
    """Skips the copies of a tensor without data to a real device, on which some layers insist."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.copy_.default and args[1].is_meta:
            return args[0]
        if op is torch.ops.aten._to_copy.default and args[0].is_meta:
            kwargs = {**kwargs, "device": args[0].device}
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def _model_without_data(config: VllmConfig) -> Iterator[Any]:
    patches.install(patches.Stage.WORKER)
    config.device_config.device = torch.device("meta")
    with tempfile.TemporaryDirectory() as directory, set_current_vllm_config(config):
        destroy_model_parallel()  # an engine that failed to start may have left its groups
        init_worker_distributed_environment(config, 0, f"file://{directory}/store", 0, "gloo")
        on_demand.forget_shared_rotary_tables()
        try:
            with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
                model = initialize_model(config)
            yield model
        finally:
            Progress.reset()
            cleanup_dist_env_and_memory()
            on_demand.forget_shared_rotary_tables()


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def matrices_to_quantize(
    config: VllmConfig, tensors: Mapping[str, Tensor]
) -> dict[str, list[Matrix]]:
    """Returns the matrices by the name of the tensor that holds them. The LM head is not one."""
    names = {_storage(tensor): name for name, tensor in tensors.items()}
    found: dict[str, dict[str, Matrix]] = defaultdict(dict)
    with _model_without_data(config) as model:
        try:
            with _SkippingCopies():
                model.load_weights(iter(sorted(tensors.items())))
        except (AssertionError, AttributeError, LookupError, RuntimeError, ValueError) as error:
            cause = loading_cause(error)
            raise ValueError(
                f"Its weights do not load as its config describes them ({cause})"
            ) from error
        for module, layer in model.named_modules():
            method = getattr(layer, "quant_method", None)
            if not isinstance(method, QuantizedLinearMethod | ExpertsMethod):
                continue
            for view, place in method.awaiting_quantization():
                name = names.get(_storage(view))
                whole = tensors.get(name or "", view)
                if name and place and whole.dim() == 3:
                    expert, projection = place
                    parent = name.partition(".experts.")[0]
                    matrix = Matrix(f"{parent}.experts.{expert}.{_PROJECTIONS[projection]}", view)
                elif name and whole.dim() == 2 and view.stride() == whole.stride():
                    matrix = Matrix(name.removesuffix(".weight"), whole)  # rows are independent
                else:
                    raise ValueError(
                        f"vllm-arc cannot save a {config.model_config.architecture}, because it "
                        f"rearranges the weight of {module} while loading. Serve it with "
                        "--quantization instead"
                    )
                found[name][matrix.layer] = matrix
    return {name: list(matrices.values()) for name, matrices in found.items()}
