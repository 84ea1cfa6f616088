"""The MoE method of every model. It loads experts in any format that a linear layer may have.

A layer's projections are packed one by one once its block of the checkpoint is over, and are then
joined. So loading peaks at the final weights plus one layer.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from vllm_arc.config import additional_config
from vllm_arc.device import current_device
from vllm_arc.ops import activation
from vllm_arc.ops.moe import experts
from vllm_arc.ops.weight_formats import INT8, QuantizedWeight
from vllm_arc.quantization import readers, shards, unpacked_layers, widening
from vllm_arc.quantization.host_weights import HostWeights
from vllm_arc.quantization.linear_method import TENSORS, Progress
from vllm_arc.quantization.weights import check_weight

logger = init_logger(f"vllm.{__name__}")

_SHARDS = ("w1", "w3", "w2")  # vLLM's names for gate, up and down
_ACTIVATIONS = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_tanh": "gelu_tanh",
    "swigluoai": "clamped_swiglu",
    "relu2_no_mul": activation.RELU_SQUARED,
}


def _unsupported_feature(layer: Any) -> str | None:
    if layer.activation.value not in _ACTIVATIONS:
        return f"the activation {layer.activation.value}"
    if (layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta) != (None, None, None):
        return "a clamped activation of their own"
    if layer.apply_router_weight_on_input and (
        layer.top_k > 1 or not layer.custom_routing_function
    ):
        return "weighted inputs, other than Llama 4's"
    if layer.hash_indices_table is not None:
        return "hashed routing"
    return None


class ExpertsMethod(FusedMoEMethodBase):
    """Collects a MoE layer's checkpoint tensors, and packs them into `experts`. Projections are
    numbered 0 for gate, 1 for up and 2 for down. vLLM gives the up projection of ungated experts
    as 0, and they have no 1."""

    def __init__(
        self,
        moe: Any,
        name: str,
        layout: readers.CheckpointLayout,
        quantizer: Callable[[Tensor], QuantizedWeight] | None,
    ) -> None:
        super().__init__(moe)
        config = get_current_vllm_config()
        self._name, self._quantizer = name, quantizer
        # By an expert's number in the checkpoint and its projection, where they can differ.
        self.layout_for: Callable[[int, int], readers.CheckpointLayout] = lambda *_: layout
        self._load_config = config.load_config
        # vLLM lists a layer just after it is made, so this is the number before it.
        earlier = len(config.compilation_config.static_all_moe_layers)
        self._resident = additional_config.offload(config).resident_in(
            earlier, moe.num_experts, moe.experts_per_token
        )
        self._tensors: dict[tuple[int, int], dict[str, Tensor]] = {}  # by expert and projection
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
        if what := _unsupported_feature(layer):
            raise ValueError(f"vllm-arc does not serve experts with {what}, as {self._name} has.")
        parallel = self.moe.moe_parallel_config
        width = intermediate_size_per_partition * parallel.tp_size
        self._span: tuple[int, int] | None = shards.expert_span(
            width, parallel.tp_rank, parallel.tp_size
        )
        self._own_span = slice(*self._span)
        self._local = layer._map_global_expert_id_to_local_expert_id
        self._global = {self._local(expert): expert for expert in range(self.moe.num_experts)}
        self.shapes = (width, hidden_size), (width, hidden_size), (hidden_size, width)
        self._count, self._dtype = num_experts, params_dtype
        self._activation = _ACTIVATIONS[layer.activation.value]
        self._projections = (0, 1, 2) if layer.activation.is_gated else (0, 2)
        for part in ("w13", "w2"):
            for name in (*TENSORS, *["bias"] * self.moe.has_bias):
                placeholder: Any = torch.nn.Parameter(
                    torch.empty(0, dtype=params_dtype), requires_grad=False
                )
                placeholder.weight_loader = partial(self._load, part, name)
                placeholder.copy_ = partial(
                    self._load_all, part, name
                )  # gpt-oss bypasses the loader
                layer.register_parameter(f"{part}_{name}", placeholder)
        self._offload = HostWeights.mover_for(layer, self._name)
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
        elif name == "weight" and loaded_weight.dim() == 3 and loaded_weight.is_floating_point():
            with self._naming_the_layer():  # Llama 4 passes all of this rank's experts at once
                if len(loaded_weight) != self._count:
                    raise ValueError(f"it has {len(loaded_weight)} experts, not {self._count}")
                for local, tensor in enumerate(loaded_weight):
                    self._receive(local, _SHARDS.index(shard_id), name, tensor)
        else:
            with self._naming_the_layer():
                if not 0 <= expert_id < (count := self.moe.num_experts):
                    raise ValueError(f"it has an expert {expert_id}, but the config has {count}")
                if (local := self._local(expert_id)) >= 0:
                    self._receive(local, _SHARDS.index(shard_id), name, loaded_weight)
        return True

    def _load_all(self, part: str, name: str, tensors: Tensor) -> None:
        """Takes gpt-oss's one tensor for all experts, in which gate and up rows alternate. The
        model passes only this rank's part."""
        if (parallel := self.moe.moe_parallel_config).tp_size > 1:
            self._span = None
            if (part, name) == ("w13", "weight"):  # only the last rank's part may be smaller
                width = tensors.shape[1] // 2
                start = max(
                    parallel.tp_rank * width,
                    self.shapes[0][0] - width * (parallel.tp_size - parallel.tp_rank),
                )
                self._own_span = slice(start, start + width)
        if tensors.dtype == torch.uint8 and name == "weight":
            name = "weight_packed"
        with self._naming_the_layer():
            for expert, tensor in enumerate(tensors):
                parts = {2: tensor} if part == "w2" else {0: tensor[::2], 1: tensor[1::2]}
                for projection, rows in parts.items():
                    self._receive(expert, projection, name, rows)

    def own_part(self) -> tuple[list[int], slice]:
        """Returns the numbers of this rank's experts, and its range of their intermediate size."""
        return [self._global[expert] for expert in range(self._count)], self._own_span

    def load_projection(self, projection: int, name: str, tensors: Sequence[Tensor]) -> None:
        """Takes the tensor `name` of one projection of every expert, each of them whole."""
        for expert, tensor in enumerate(tensors):
            self._load("", name, None, tensor, shard_id=_SHARDS[projection], expert_id=expert)

    def _receive(self, expert: int, projection: int, name: str, tensor: Tensor) -> None:
        key = expert, projection
        if name.endswith("g_idx"):
            return readers.check_group_order(tensor)
        if self.experts or name in (tensors := self._tensors.setdefault(key, {})):
            raise ValueError(f"a {name} comes twice, or apart from the rest of its block")
        unpacked_layers.add(self)
        if name != "bias":
            tensors[name] = tensor.detach()
            return
        if self._span and projection < 2:
            tensor = tensor[slice(*self._span)]
        elif self._span and self._span[0]:  # the first rank adds it
            tensor = torch.zeros_like(tensor)
        self._biases[key] = tensor.to(current_device().torch_device, self._dtype, copy=True)

    def _keys(self, projections: Iterable[int]) -> list[tuple[int, int]]:
        return list(product(range(self._count), projections))

    def _layout_of(self, expert: int, projection: int) -> readers.CheckpointLayout:
        return self.layout_for(self._global[expert], projection)

    def _missing(self) -> Iterator[str]:
        """Describes each tensor that the checkpoint has not given yet."""
        names = "gate" if 1 in self._projections else "up", "up", "down"
        for expert, projection in self._keys(self._projections):
            tensors = self._tensors.get((expert, projection), {})
            absent = readers.missing(tensors, self._layout_of(expert, projection))
            absent += ["bias"] * (self.moe.has_bias and (expert, projection) not in self._biases)
            if absent:
                number, name = self._global[expert], names[projection]
                yield f"the {', '.join(absent)} of expert {number}'s {name} projection"

    def _read(self, expert: int, projection: int) -> Tensor | QuantizedWeight:
        """Returns this rank's part of one projection, on the device."""
        tensors, layout = self._tensors[expert, projection], self._layout_of(expert, projection)
        device, (n, k) = current_device().torch_device, self.shapes[projection]
        if self._span is None:
            packed = "weight_packed" in tensors
            n, k = tensors["weight_packed" if packed else "weight"].shape
            k *= 1 + packed
        part: Any = readers.read({name: t.to(device) for name, t in tensors.items()}, layout, n, k)
        if isinstance(part, readers.W8A8):  # the experts' activations stay in 16 bits
            part = QuantizedWeight(
                INT8, part.values.view(torch.uint8) ^ 128, part.scales[:, None], k
            )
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
        if isinstance(part, QuantizedWeight):
            check_weight(part, self._dtype)
        return part

    def _pack_in_one_format(
        self, keys: list[tuple[int, int]]
    ) -> dict[tuple[int, int], experts.Matrix]:
        """Packs projections that one launch serves, widening them if their formats differ."""
        matrices, found = {}, set()
        for key in keys:
            found.add((key[1], widening.kind_of(part := self._read(*key))))
            matrices[key] = experts.pack(part, self._dtype)
        kinds = {kind for _, kind in found}
        # Rather than take 16 bits, the gate and up projections each get a launch.
        apart = len(found) == len(dict(found)) and self._activation in activation.ACTIVATIONS
        if len(kinds) == 1 or (apart and widening.common_kind(kinds) is None):
            return matrices
        common = widening.common_kind(kinds)
        for key in keys:
            matrices[key] = experts.pack(widening.widen(self._read(*key), common), self._dtype)
        label = matrices[keys[0]].label
        logger.warning_once(
            "Some experts of one layer differ in format, so they all get %s.", label
        )
        return matrices

    def awaiting_quantization(self) -> list[tuple[Tensor, tuple[int, int]]]:
        """Returns the weights that packing would quantize, each with its expert and projection."""
        if not self._quantizer:
            return []
        with self._naming_the_layer():
            if missing := next(self._missing(), None):
                raise ValueError(f"the checkpoint lacks {missing}")
        return [(tensors["weight"], key) for key, tensors in self._tensors.items()]

    def pack_if_complete(self) -> None:
        if self.experts or any(self._missing()):
            return
        every, projections = range(self._count), self._projections
        biases: Any = None
        if self._biases:
            biases = [torch.stack([self._biases.pop((e, p)) for e in every]) for p in projections]
        with self._naming_the_layer():
            packed = self._pack_in_one_format(self._keys(projections[:-1]))
            packed |= self._pack_in_one_format(self._keys((2,)))
            self._tensors.clear()
            matrices = [[packed[e, p] for p in projections] for e in every]
            self.experts = experts.assemble(matrices, self._activation, biases, self._resident)
        if isinstance(self.experts.records, Tensor):
            self._offload([self.experts.records])
        Progress.advance(self._load_config.use_tqdm_on_load)

    def _receive_dummies(self) -> None:
        """Gives all experts the same random values, which saves memory until they are packed."""
        for projection in self._projections:
            shape = self.shapes[projection]
            values = torch.randn(shape, device=current_device().torch_device) / 1e3
            for expert in range(self._count):
                self._receive(expert, projection, "weight", values)
                if self.moe.has_bias:
                    self._receive(expert, projection, "bias", values[:, 0])

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.experts:
            return
        with self._naming_the_layer():
            if self._load_config.load_format == "dummy":
                self._receive_dummies()
            if missing := next(self._missing(), None):
                raise ValueError(f"the checkpoint lacks {missing}")
        unpacked_layers.pack_complete_layers()


def method_for(layer: Any, prefix: str, quant_config: Any, moe: Any) -> ExpertsMethod:
    """Returns the method for a MoE layer. `quant_config` is None in a 16-bit model."""
    if quant_config is None:
        return ExpertsMethod(moe, prefix, readers.CheckpointLayout(), None)
    names = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
    layout, quantizer = quant_config.for_experts(f"{prefix}.0.{names[0]}")
    if layout.act_order:  # each expert would need its input in another order
        raise ValueError(f"vllm-arc cannot load {prefix}: {readers.ACT_ORDER}.")
    method = ExpertsMethod(moe, prefix, layout, quantizer)
    method.layout_for = cache(
        lambda expert, which: quant_config.for_experts(f"{prefix}.{expert}.{names[which]}")[0]
    )
    return method
