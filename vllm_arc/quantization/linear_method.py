"""The linear method of every quantized model.

It takes a layer's tensors as the checkpoint yields them, and packs the layer once its block of the
checkpoint is over. So loading peaks at the final weights plus one layer, on the host and on
the device.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, ClassVar

import torch
from torch import Tensor
from tqdm import tqdm
from vllm.config import ModelConfig, get_current_vllm_config, get_current_vllm_config_or_none
from vllm.model_executor.layers.linear import LinearMethodBase

from vllm_arc.device import current_device
from vllm_arc.ops import quantize
from vllm_arc.ops.weight_formats import QuantizedWeight
from vllm_arc.quantization import act_order, readers, shards, unpacked_layers
from vllm_arc.quantization.host_weights import HostWeights
from vllm_arc.quantization.weights import Plain, Weight, after_zeros, multiply

# What a linear layer may have in a checkpoint, and which dimension runs over its outputs.
TENSORS = {
    **dict.fromkeys(("weight", "weight_packed", "weight_zero_point"), 0),
    **dict.fromkeys(("weight_scale", "weight_scale_inv"), 0),
    **dict.fromkeys(("qweight", "qzeros", "scales"), 1),
    **dict.fromkeys(("g_idx", "weight_g_idx", "weight_global_scale", "weight_scale_2"), None),
    **dict.fromkeys(readers.SPARE, None),
    **dict.fromkeys(("weight_type", "weight_column_order"), None),  # beside a GGUF file's blocks
}
_LAYERS_WITH_PLAIN_SHARDS = (
    "ReplicatedLinear",
    "ColumnParallelLinear",
    "MergedColumnParallelLinear",
    "QKVParallelLinear",
    "RowParallelLinear",
    "VocabParallelEmbedding",
)


def quantizes_while_loading(model: ModelConfig) -> bool:
    stored = model.quantization == "gguf" or model.model_arch_config.quantization_config
    return model.quantization is not None and not stored


class Progress:
    """The progress bar of the layers that are being packed."""

    _waiting: ClassVar[int] = 0
    _bar: ClassVar[tqdm | None] = None

    @classmethod
    def expect(cls) -> None:
        """Counts one more layer to pack."""
        cls._waiting += 1

    @classmethod
    def advance(cls, shown: bool) -> None:
        if cls._bar is None:
            cls._bar = tqdm(desc="Packing layers", total=cls._waiting, disable=not shown)
        cls._bar.update()
        cls._waiting -= 1
        if cls._waiting <= 0:
            cls._bar.close()
            cls._bar = None

    @classmethod
    def abandon(cls, layer: str, cause: ValueError) -> ValueError:
        """Ends a failed load, and returns the error to raise, which names the layer."""
        cls.reset()
        config, otherwise = (
            get_current_vllm_config_or_none(),
            "a 16-bit one works with --quantization sym_int4",
        )
        if config and config.model_config and quantizes_while_loading(config.model_config):
            otherwise = "if it is not, leave out --quantization"
        return ValueError(
            f"vllm-arc cannot load {layer}: {str(cause).rstrip('.')}. If the checkpoint is "
            f"damaged, download it again; {otherwise}."
        )

    @classmethod
    def reset(cls) -> None:
        if cls._bar is not None:
            cls._bar.close()
        cls._waiting, cls._bar = 0, None
        unpacked_layers.forget()


class QuantizedLinearMethod(LinearMethodBase):
    """Collects a layer's checkpoint tensors, and packs them into `weights`.

    The layer's parameters are empty placeholders, one for each name in TENSORS, whose weight
    loaders pass the tensors here. A fused layer's shards are, for example, Q, K and V.
    """

    def __init__(
        self,
        name: str,
        layout: readers.CheckpointLayout,
        quantizer: Callable[[Tensor], QuantizedWeight] | None = None,
    ) -> None:
        """`quantizer` is for weights that arrive in 16 bits."""
        self._name, self._quantizer = name, quantizer
        # The name and the layout of each part of a fused layer, as the checkpoint has them.
        self.parts: Callable[[], list[tuple[str, readers.CheckpointLayout]]] = lambda: [
            (name, layout)
        ]
        self._layout = layout
        self._load_config = get_current_vllm_config().load_config
        self._tensors: dict[tuple[int, ...], dict[str, Tensor]] = {}  # by the shards that they hold
        self._tied: Tensor | None = None
        self.weights: list[Weight] = []

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        if type(layer).weight_loader.__qualname__.split(".")[0] not in _LAYERS_WITH_PLAIN_SHARDS:
            raise ValueError(f"vllm-arc cannot quantize {self._name}, a {type(layer).__name__}.")
        self._dtype, self._k, rank = params_dtype, input_size, layer.tp_rank
        start = rank * input_size_per_partition % input_size
        self._columns, self._lead = (start, start + input_size_per_partition), 0
        # _sizes has each shard's rows in the checkpoint, and _rows this rank's (first, count).
        vocabulary = getattr(layer, "org_vocab_size", 0)
        self._is_head = bool(vocabulary)
        if self._is_head:
            # An LM head is padded, but its checkpoint is not, and the spare logits are never used.
            first, own = layer.shard_indices.padded_org_vocab_start_index, output_partition_sizes[0]
            self._sizes, self._rows = (
                [vocabulary],
                [(first, own if layer.tp_size > 1 else vocabulary)],
            )
        else:
            ranks = output_size // sum(output_partition_sizes)
            # Where there are fewer KV heads than ranks, several ranks have the same head.
            copies = [1, *[getattr(layer, "num_kv_head_replicas", 1)] * len(output_partition_sizes)]
            shares = list(zip(output_partition_sizes, copies, strict=False))
            self._sizes = [size * ranks // replicas for size, replicas in shares]
            self._rows = [(rank % ranks // replicas * size, size) for size, replicas in shares]
        self._shard_ids = list(getattr(layer, "shard_ids", range(len(self._sizes))))
        # Models hand tensors over either to the layer or to a parameter of the tensor's name.
        layer.load_weights = lambda weights: self._load_named(layer, weights)
        self._add_placeholders(layer)
        self._offload = HostWeights.mover_for(layer, self._name)
        Progress.expect()

    def divide_rows(self, layer: Any, parts: Sequence[tuple[int, bool]]) -> None:
        """Says that the checkpoint's rows are these parts, each a size and whether the ranks divide
        it. Every rank gets the other parts whole."""
        self._sizes, self._shard_ids = [size for size, _ in parts], list(range(len(parts)))
        self._rows = [
            (layer.tp_rank * size // layer.tp_size, size // layer.tp_size) if divided else (0, size)
            for size, divided in parts
        ]
        self._add_placeholders(layer)  # the model may have replaced their weight loaders

    def _add_placeholders(self, layer: Any) -> None:
        for name, output_dim in TENSORS.items():
            placeholder: Any = torch.nn.Parameter(
                torch.empty(0, dtype=self._dtype), requires_grad=False
            )
            placeholder.output_dim = output_dim
            placeholder.weight_loader = lambda _, *given, name=name: self._receive(name, *given)
            layer.register_parameter(name, placeholder)

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        layer.weight = self._tied = embed_tokens.weight
        return layer

    @contextlib.contextmanager
    def _naming_the_layer(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise Progress.abandon(self._name, error) from None

    def _load_named(self, layer: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[str]:
        for name, tensor in weights:
            shard = getattr(tensor, "shard_id", None)
            if name != "bias":
                self._receive(name, tensor, shard)
            elif layer.bias is not None:
                layer.bias.weight_loader(layer.bias, tensor, *([] if shard is None else [shard]))
            yield name

    def _receive(self, name: str, tensor: Tensor, shard: Any = None) -> None:
        ids = self._shard_ids if shard is None else shard if isinstance(shard, tuple) else [shard]
        held = tuple(self._shard_ids.index(one) for one in ids)
        with self._naming_the_layer():
            if name not in TENSORS:
                raise ValueError(f"it has a tensor '{name}', of a format that is not served")
            if name.endswith("g_idx") and not (
                self._part(held)[1].act_order or readers.is_reordered(tensor)
            ):
                return
            if self.weights or name in (tensors := self._tensors.setdefault(held, {})):
                raise ValueError(f"its {name} comes twice, or apart from the rest of its block")
            tensors[name] = tensor.detach()
            unpacked_layers.add(self)

    def _part(self, held: tuple[int, ...]) -> tuple[str, readers.CheckpointLayout]:
        """Returns the name and layout of the tensor that holds the shards `held`. It may hold
        several, as the first tensor of Qwen3.5's `in_proj_qkvz` does."""
        if len(held) == len(self._sizes):
            return self._name, self._layout
        parts = self.parts()
        return parts[held[0] if len(parts) == len(self._sizes) else -bool(held[0])]

    def _missing(self) -> Iterator[str]:
        """Describes each tensor that the checkpoint has not given yet."""
        given = {shard for held in self._tensors for shard in held}
        absent: dict[tuple[int, ...], list[str]] = {
            (shard,): ["weights"] for shard in range(len(self._sizes)) if shard not in given
        }
        for held, tensors in self._tensors.items():
            absent[held] = readers.missing(tensors, self._part(held)[1])
        for held, names in absent.items():
            if names and (part := self._part(held)[0]) != self._name:
                yield f"{', '.join(names)} of {part.rpartition('.')[2]}"
            elif names:
                yield ", ".join(names)

    def awaiting_quantization(self) -> list[tuple[Tensor, None]]:
        """Returns the weights that packing would quantize, unless this is an LM head."""
        if self._is_head or not self._quantizer:
            return []
        self._check_complete()
        for held, tensors in self._tensors.items():
            n = sum(self._sizes[i] for i in held)
            with self._naming_the_layer():
                readers.read(tensors, self._layout, n, self._k)  # checks the shape
        return [(tensors["weight"], None) for tensors in self._tensors.values()]

    def _check_complete(self) -> None:
        if missing := dict.fromkeys(self._missing()):
            with self._naming_the_layer():
                raise ValueError(f"the checkpoint lacks its {', and its '.join(missing)}")

    def pack_if_complete(self) -> None:
        if self.weights or any(self._missing()):
            return
        with self._naming_the_layer():
            if sum(map(len, self._tensors)) != len(self._sizes):
                raise ValueError("the checkpoint has it both fused and in parts")
            self.weights = self._packed()
        self._offload(tensor for weight in self.weights for tensor in weight.tensors)
        if self._is_head:
            # Packing has freed a large segment of torch's allocator. A small tensor placed there
            # later would keep all of it from returning to the card.
            current_device().release_cached_memory()
        Progress.advance(self._load_config.use_tqdm_on_load)

    def _packed(self) -> list[Weight]:
        parts = [self._convert(held) for held in sorted(self._tensors)]
        return [after_zeros(weight, self._lead) for weight in act_order.pack(parts, self._dtype)]

    def _own_rows(self, part: Plain, held: tuple[int, ...], device: torch.device) -> Plain:
        if all(self._rows[i] == (0, self._sizes[i]) for i in held):
            return part
        offsets = accumulate((self._sizes[i] for i in held), initial=0)
        spans = [
            offset
            + (self._rows[i][0] + torch.arange(self._rows[i][1])).clamp(max=self._sizes[i] - 1)
            for i, offset in zip(held, offsets, strict=False)
        ]
        return shards.rows(part, torch.cat(spans).to(device))

    def keep_16_bit(self) -> None:
        """Leaves weights that arrive in 16 bits as they are. Call it before they are loaded."""
        self._quantizer = None

    def _convert(self, held: tuple[int, ...]) -> Plain | act_order.Reordered:
        """Returns this rank's part of the shards `held`, in plain form and on the device."""
        device, n = current_device().torch_device, sum(self._sizes[i] for i in held)
        tensors = self._tensors.pop(held)
        # An LM head is larger than a whole block, and is often loaded last, when the card is full.
        in_pieces = self._is_head and self._quantizer and tensors.keys() == {"weight"}
        home = tensors["weight"].device if in_pieces else device
        tensors = {name: tensor.to(home) for name, tensor in tensors.items()}
        groups = tensors.pop("g_idx", tensors.pop("weight_g_idx", None))
        part = self._own_rows(readers.read(tensors, self._part(held)[1], n, self._k), held, home)
        if groups is not None and readers.is_reordered(groups):
            return act_order.sort_columns(part, groups, *self._columns)
        if "weight_column_order" in tensors and isinstance(part, QuantizedWeight):
            part = shards.gather_columns(part, tensors["weight_column_order"])
        if isinstance(part, Tensor) and self._quantizer and in_pieces:
            part = quantize.in_pieces(self._quantizer, part, self._dtype)
        elif isinstance(part, Tensor):
            part = part.to(self._dtype)
            part = self._quantizer(part) if self._quantizer else part
        if self._columns != (0, self._k):  # after quantizing, so that codes match one card's
            start, end = self._columns
            self._lead = start - shards.first_column(part, start)
            part = shards.columns(part, start - self._lead, end)
        return part

    def _dummy_weight(self, device: torch.device) -> Tensor:
        """Returns random values. A head's rows overlap: a real one is never whole on the card."""
        n, k = sum(self._sizes), self._k
        stride = 8 if self._is_head else k
        values = torch.randn((n - 1) * stride + k, dtype=self._dtype, device=device).div_(1e3)
        return values.as_strided((n, k), (stride, 1))

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.weights:
            return
        if self._tied is not None and not self._tensors:
            own = self._rows[0][1]  # the embedding is this rank's part already
            self._sizes, self._rows = [own], [(0, own)]
            self._receive("weight", self._tied.data[:own])
        elif self._load_config.load_format == "dummy":
            self._receive("weight", self._dummy_weight(layer.weight.device))
        self._check_complete()
        unpacked_layers.pack_complete_layers()

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._is_head and bias is not None:
            bias = bias[: self._rows[0][1]]  # vLLM pads it
        return multiply(x, self.weights, bias)
