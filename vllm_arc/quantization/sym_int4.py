"""`--quantization sym_int4`: any 16-bit checkpoint, quantized layer by layer as it loads."""

from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing
from vllm.model_executor.parameter import ModelWeightParameter
from vllm.model_executor.utils import replace_parameter

from vllm_arc.ops import quantize
from vllm_arc.ops.quantized_linear import pack, quantized_linear

_VALUES_AT_ONCE = 1 << 22


class SymInt4LinearMethod(LinearMethodBase):
    # The 16-bit weight exists only between its last shard's arrival and its quantization.
    uses_meta_device = True

    def create_weights(
        self,
        layer: torch.nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        self._shape = sum(output_partition_sizes), input_size_per_partition
        self._group_size = quantize.group_size_for(input_size_per_partition)
        weight = ModelWeightParameter(
            data=torch.empty(self._shape, dtype=params_dtype, device="meta"),
            input_dim=1,
            output_dim=0,
            weight_loader=attributes["weight_loader"],
        )
        layer.register_parameter("weight", weight)
        initialize_online_processing(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        if not layer.weight.is_floating_point():  # vLLM calls this again at the end
            return
        rows = max(_VALUES_AT_ONCE // self._shape[1], 1)
        parts = [quantize.sym_int4(part, self._group_size) for part in layer.weight.split(rows)]
        codes, scales = (torch.cat(tensors) for tensors in zip(*parts, strict=True))
        del parts
        self.packed = pack(codes, scales, self._group_size)
        replace_parameter(layer, "weight", self.packed.words)
        replace_parameter(layer, "weight_scale", self.packed.scales)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return quantized_linear(x, self.packed, bias)


@register_quantization_config("sym_int4")
class SymInt4Config(QuantizationConfig):
    @classmethod
    def get_name(cls) -> str:
        return "sym_int4"

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SymInt4Config":
        raise ValueError(
            "sym_int4 quantizes a 16-bit checkpoint while loading, but this checkpoint has a "
            "quantization_config. Use the original 16-bit model."
        )

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> SymInt4LinearMethod | None:
        return SymInt4LinearMethod() if isinstance(layer, LinearBase) else None
