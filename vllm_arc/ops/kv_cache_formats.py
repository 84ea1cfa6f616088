"""The quantized KV cache formats, under vLLM's names. csrc/attention/packed_block.hpp has the
layout."""

import functools
import math
from dataclasses import dataclass
from enum import IntEnum

import torch

from vllm_arc.device.manifest import catalog_facts

_CODINGS = catalog_facts().kv_codings


class Coding(IntEnum):
    """How one token's key or value in one head is stored. The value is the kernels' argument."""

    # FP8, times the layer's scale.
    E4M3 = _CODINGS["e4m3"]["code"]
    E5M2 = _CODINGS["e5m2"]["code"]
    # Symmetric int8, with a float32 scale.
    SIGNED8 = _CODINGS["signed8"]["code"]
    # Even steps from the vector's minimum to its maximum. The minimum and the step are float16.
    LEVELS4 = _CODINGS["levels4"]["code"]
    LEVELS3 = _CODINGS["levels3"]["code"]
    # The nearest centroid after a Hadamard transform, with a float16 scale that restores the norm.
    CENTROIDS4 = _CODINGS["centroids4"]["code"]
    CENTROIDS3 = _CODINGS["centroids3"]["code"]

    def __init__(self, _: int) -> None:
        facts = _CODINGS[self.name.lower()]
        self.bits = facts["bits"]  # per value
        self.scale_bytes = facts["scale_bytes"]  # per vector


# The codings of the keys and of the values, by the value of --kv-cache-dtype.
FORMATS = {
    "fp8": (Coding.E4M3, Coding.E4M3),
    "fp8_e4m3": (Coding.E4M3, Coding.E4M3),
    "fp8_e5m2": (Coding.E5M2, Coding.E5M2),
    "int8_per_token_head": (Coding.SIGNED8, Coding.SIGNED8),
    "turboquant_k8v4": (Coding.E4M3, Coding.LEVELS4),
    "turboquant_4bit_nc": (Coding.CENTROIDS4, Coding.LEVELS4),
    "turboquant_k3v4_nc": (Coding.CENTROIDS3, Coding.LEVELS4),
    "turboquant_3bit_nc": (Coding.CENTROIDS3, Coding.LEVELS3),
}
STRIP = catalog_facts().kv_strip
KERNEL_HEAD_SIZES = tuple(catalog_facts().packed_head_sizes)
_MAX_HEAD_SIZE = KERNEL_HEAD_SIZES[-1]


def slot_bytes(name: str, head_size: int) -> int:
    """Returns the size of one token's key and value in one head, scales included."""
    return sum(head_size * coding.bits // 8 + coding.scale_bytes for coding in FORMATS[name])


@functools.cache
def centroids(bits: int, where: torch.device) -> torch.Tensor:
    """Returns the quantization levels with the least squared error for a unit normal, found by
    Lloyd's algorithm and padded with zeros to float32 [16]."""
    levels = torch.linspace(-2, 2, 1 << bits, dtype=torch.float64, device="cpu")
    outer = levels.new_tensor([math.inf])
    for _ in range(500):
        edges = torch.cat([-outer, (levels[1:] + levels[:-1]) / 2, outer])
        density = (-(edges**2) / 2).exp() / math.sqrt(2 * math.pi)
        levels = -density.diff() / torch.special.ndtr(edges).diff()
    return torch.nn.functional.pad(levels.float(), (0, 16 - len(levels))).to(where)


@dataclass(frozen=True, slots=True)
class KVCacheFormat:
    """One layer's quantized cache, a tensor of bytes [pages, kv_heads, page_size, slot_bytes]."""

    name: str
    head_size: int
    key_scale: float = 1.0  # only FP8 uses these two
    value_scale: float = 1.0

    def __post_init__(self) -> None:
        whole_strips = range(STRIP, _MAX_HEAD_SIZE + 1, STRIP)
        sizes = (STRIP, *KERNEL_HEAD_SIZES) if self.transforms else whole_strips
        if self.head_size not in sizes:
            kind = "powers of two" if self.transforms else f"multiples of {STRIP}"
            raise ValueError(
                f"vllm-arc does not serve --kv-cache-dtype {self.name} with heads of "
                f"{self.head_size}. It takes {kind} from {STRIP} to {_MAX_HEAD_SIZE}; "
                "choose another format."
            )
        if not (0 < self.key_scale < math.inf and 0 < self.value_scale < math.inf):
            raise ValueError(
                f"KV cache scales must be positive, not {self.key_scale} and {self.value_scale}."
            )

    @property
    def transforms(self) -> bool:
        """Whether keys are stored after a Hadamard transform, which the queries then need too."""
        return FORMATS[self.name][0] >= Coding.CENTROIDS4

    @property
    def kernel_head(self) -> int:
        """The head size of the kernels that serve this cache."""
        return next(size for size in KERNEL_HEAD_SIZES if size >= self.head_size)

    def arguments(self, cache: torch.Tensor) -> dict[str, object]:
        """Validates `cache`, and returns the arguments of the kernels that read or write it."""
        keys, values = FORMATS[self.name]
        size = slot_bytes(self.name, self.head_size)
        if not (
            cache.element_size() == 1
            and (cache.shape[3], *cache.stride()[2:]) == (size, size, 1)
            and (cache.shape[2] | cache.data_ptr() | cache.stride(0) | cache.stride(1)) % 16 == 0
        ):
            raise ValueError(
                f"A {self.name} cache must be bytes of [pages, kv_heads, a multiple of 16, "
                f"{size}], dense and aligned in each head's page, not {list(cache.shape)}."
            )
        return {
            "packed": cache,
            "key_coding": int(keys),
            "value_coding": int(values),
            "value_scale": self.value_scale,
            "centroids": centroids(keys.bits, cache.device) if self.transforms else None,
        }


def plain_arguments(cache: torch.Tensor) -> dict[str, object]:
    """Returns what KVCacheFormat.arguments() does, for a 16-bit cache."""
    return {"cache": cache, "key_coding": 0, "value_coding": 0, "value_scale": 1.0}
