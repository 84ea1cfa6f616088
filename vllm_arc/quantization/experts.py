"""Loads a mixture's experts, in any format that a linear layer may have.

Each projection is packed as soon as its tensors have come, and a layer's are joined as soon as it
has them all. So loading peaks at the final weights plus one layer.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from vllm_arc import device, options
from vllm_arc.ops.formats import INT8, Quantized
from vllm_arc.ops.moe import experts
from vllm_arc.quantization import readers, shards
from vllm_arc.quantization.method import TENSORS, Progress
from vllm_arc.quantization.weights import check_scales

_SHARDS = ("w1", "w3", "w2")  # vLLM's names for gate, up and down
_ACTIVATIONS = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_tanh": "gelu_tanh",
    "swigluoai": "clamped_swiglu",
}


def _unserved(layer: Any) -> str | None:
    if layer.activation.value not in _ACTIVATIONS:
        return f"the activation {layer.activation.value}"
    if (layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta) != (None, None, None):
        return "a clamped activation of their own"
    if layer.apply_router_weight_on_input or layer.hash_indices_table is not None:
        return "weighted inputs or hashed routing"
    return None


class ExpertsMethod(FusedMoEMethodBase):
    def __init__(
        self,
        moe: Any,
        name: str,
        packing: readers.Packing,
        quantizer: Callable[[Tensor], Quantized] | None,
    ) -> None:
        super().__init__(moe)
        config = get_current_vllm_config()
        self._name, self._packing, self._quantizer = name, packing, quantizer
        self._load_config = config.load_config
        # vLLM lists a layer just after it is made, so this is the number before it.
        earlier = len(config.compilation_config.static_all_moe_layers)
        self._resident = options.offload(config).resident_in(
            earlier, moe.num_experts, moe.experts_per_token
        )
        self._tensors: dict[tuple[int, int], dict[str, Tensor]] = {}  # by expert and projection
        self._matrices: dict[tuple[int, int], experts.Matrix] = {}
        self._biases: dict[tuple[int, int], Tensor] = {}
        self.experts: experts.Experts | None = None

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        if what := _unserved(layer):
            raise ValueError(f"vllm-arc does not serve experts with {what}, as {self._name} has.")
        parallel = self.moe.moe_parallel_config
        width = intermediate_size_per_partition * parallel.tp_size
        self._span: tuple[int, int] | None = shards.expert_span(
            width, parallel.tp_rank, parallel.tp_size
        )
        self._local = layer._map_global_expert_id_to_local_expert_id
        self._shapes = (width, hidden_size), (width, hidden_size), (hidden_size, width)
        self._count, self._dtype = num_experts, params_dtype
        self._activation = _ACTIVATIONS[layer.activation.value]
        for part in ("w13", "w2"):
            for name in (*TENSORS, *["bias"] * self.moe.has_bias):
                inlet: Any = torch.nn.Parameter(
                    torch.empty(0, dtype=params_dtype), requires_grad=False
                )
                inlet.weight_loader = partial(self._load, part, name)
                inlet.copy_ = partial(self._load_all, part, name)  # gpt-oss bypasses the loader
                layer.register_parameter(f"{part}_{name}", inlet)
        Progress.expect()

    @contextlib.contextmanager
    def _naming_the_layer(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise Progress.abandon(self._name, error) from None

    def _load(
        self,
        part: str,
        name: str,
        param: Any,
        loaded_weight: Tensor,
        weight_name: str = "",
        shard_id: str | None = None,
        expert_id: int | None = None,
        return_success: bool = False,
    ) -> bool:
        if shard_id is None or expert_id is None:
            self._load_all(part, name, loaded_weight)
        else:
            with self._naming_the_layer():
                if not 0 <= expert_id < (count := self.moe.num_experts):
                    raise ValueError(f"it has an expert {expert_id}, but the config has {count}")
                if (local := self._local(expert_id)) >= 0:
                    self._receive(local, _SHARDS.index(shard_id), name, loaded_weight)
        return True

    def _load_all(self, part: str, name: str, tensors: Tensor) -> None:
        """gpt-oss has one tensor for all experts, in which gate and up rows alternate. It
        hands over only this rank's part."""
        if self.moe.moe_parallel_config.tp_size > 1:
            self._span = None
        if tensors.dtype == torch.uint8 and name == "weight":
            name = "weight_packed"
        with self._naming_the_layer():
            for expert, tensor in enumerate(tensors):
                own = {2: tensor} if part == "w2" else {0: tensor[::2], 1: tensor[1::2]}
                for projection, rows in own.items():
                    self._receive(expert, projection, name, rows)

    def _receive(self, expert: int, projection: int, name: str, tensor: Tensor) -> None:
        key = expert, projection
        if name.endswith("g_idx"):
            return readers.check_group_order(tensor)
        if self.experts:
            return  # one that is not needed, such as weight_shape
        if name == "bias":
            if self._span and projection < 2:
                tensor = tensor[slice(*self._span)]
            elif self._span and self._span[0]:  # the first rank adds it
                tensor = torch.zeros_like(tensor)
            self._biases[key] = tensor.to(device.current().torch_device, self._dtype, copy=True)
        elif key not in self._matrices:
            tensors = self._tensors.setdefault(key, {})
            tensors[name] = tensor
            if not readers.missing(tensors, self._packing):
                self._matrices[key] = self._pack(self._tensors.pop(key), projection)
        if (
            len(self._matrices) == 3 * self._count
            and len(self._biases) == 3 * self._count * self.moe.has_bias
        ):
            self._assemble()

    def _pack(self, tensors: dict[str, Tensor], projection: int) -> experts.Matrix:
        where, (n, k) = device.current().torch_device, self._shapes[projection]
        if self._span is None:
            packed = "weight_packed" in tensors
            n, k = tensors["weight_packed" if packed else "weight"].shape
            k *= 1 + packed
        part: Any = readers.read(
            {name: t.to(where) for name, t in tensors.items()}, self._packing, n, k
        )
        if isinstance(part, readers.W8A8):  # the experts' activations stay in 16 bits
            part = Quantized(INT8, part.values.view(torch.uint8) ^ 128, part.scales[:, None], k)
        if self._span and projection < 2:
            part = shards.rows(part, slice(*self._span))
        if isinstance(part, Tensor) and self._quantizer:
            part = self._quantizer(part.to(self._dtype))
        if self._span and projection == 2 and self._span != (0, k):
            if shards.first_column(part, self._span[0]) != self._span[0]:
                raise ValueError(
                    "its experts are too narrow for so many ranks; add --enable-expert-parallel"
                )
            part = shards.columns(part, *self._span)
        if isinstance(part, Quantized):
            check_scales(part.scales, part.format.scale_dtype or self._dtype)
        return experts.pack(part, self._dtype)

    def _assemble(self) -> None:
        every, take = range(self._count), self._matrices.pop
        biases: Any = None
        if self._biases:
            biases = tuple(torch.stack([self._biases.pop((e, p)) for e in every]) for p in range(3))
        matrices = [(take((e, 0)), take((e, 1)), take((e, 2))) for e in every]
        self.experts = experts.assemble(matrices, self._activation, biases, self._resident)
        Progress.advance(self._load_config.use_tqdm_on_load)

    def process_weights_after_loading(self, layer: Any) -> None:
        keys = [(expert, projection) for expert in range(self._count) for projection in range(3)]
        with self._naming_the_layer():
            if not self.experts and self._load_config.load_format == "dummy":
                for expert, projection in keys:
                    values = (
                        torch.randn(self._shapes[projection], device=device.current().torch_device)
                        / 1e3
                    )
                    self._receive(expert, projection, "weight", values)
                    if self.moe.has_bias:
                        self._receive(expert, projection, "bias", values[:, 0])
            if not self.experts:
                lacking = [key for key in keys if key not in self._matrices]
                if not lacking:
                    raise ValueError("the checkpoint lacks some of its biases")
                expert, projection = lacking[0]
                absent = readers.missing(self._tensors.get((expert, projection), {}), self._packing)
                name = ("gate", "up", "down")[projection]
                raise ValueError(
                    f"the checkpoint lacks the {', '.join(absent)} of expert {expert}'s "
                    f"{name} projection"
                )


def method_for(layer: Any, prefix: str, quant_config: Any, moe: Any) -> ExpertsMethod:
    packing, quantizer = readers.Packing(), None
    if quant_config is not None:
        packing, quantizer = quant_config.for_experts(f"{prefix}.0.{layer.ckpt_gate_proj_name}")
    return ExpertsMethod(moe, prefix, packing, quantizer)
