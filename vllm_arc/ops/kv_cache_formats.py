"""Quantized KV caches, by vLLM's names. Their layout is in csrc/attention/packed_block.hpp."""

import functools
import math
from dataclasses import dataclass
from enum import IntEnum

import torch


class Coding(IntEnum):
    """Of one token's key or value in one head."""

    E4M3 = 0  # FP8, times a scale of the layer
    E5M2 = 1
    SIGNED8 = 2  # symmetric, with a float32 scale
    LEVELS4 = 3  # evenly from the least to the greatest value; the least and the step in float16
    LEVELS3 = 4
    CENTROIDS4 = 5  # of the Hadamard transform, with a float16 scale that restores the length
    CENTROIDS3 = 6

    @property
    def bits(self) -> int:
        return (8, 8, 8, 4, 3, 4, 3)[self]

    @property
    def scale_bytes(self) -> int:
        return (0, 0, 4, 4, 4, 2, 2)[self]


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
STRIP = 32
KERNEL_HEAD_SIZES = (64, 128, 256, 512)


def slot_bytes(name: str, head_size: int) -> int:
    return sum(head_size * coding.bits // 8 + coding.scale_bytes for coding in FORMATS[name])


@functools.cache
def centroids(bits: int, where: torch.device) -> torch.Tensor:
    """The levels with the least squared error for a unit normal, by Lloyd's iteration. Zeros pad
    them to sixteen."""
    levels = torch.linspace(-2, 2, 1 << bits, dtype=torch.float64, device="cpu")
    outer = levels.new_tensor([math.inf])
    for _ in range(500):
        edges = torch.cat([-outer, (levels[1:] + levels[:-1]) / 2, outer])
        density = (-(edges**2) / 2).exp() / math.sqrt(2 * math.pi)
        levels = -density.diff() / torch.special.ndtr(edges).diff()
    return torch.nn.functional.pad(levels.float(), (0, 16 - len(levels))).to(where)


@dataclass(frozen=True, slots=True)
class KVCacheFormat:
    """One layer's cache is then bytes: [pages, kv_heads, page_size, slot_bytes]."""

    name: str
    head_size: int
    key_scale: float = 1.0  # these two are for FP8
    value_scale: float = 1.0

    def __post_init__(self) -> None:
        sizes = (STRIP, *KERNEL_HEAD_SIZES) if self.transforms else range(STRIP, 513, STRIP)
        if self.head_size not in sizes:
            kind = "powers of two" if self.transforms else "multiples of 32"
            raise ValueError(
                f"vllm-arc does not serve --kv-cache-dtype {self.name} with heads of "
                f"{self.head_size}. It takes {kind} from 32 to 512; choose another format."
            )
        if not (0 < self.key_scale < math.inf and 0 < self.value_scale < math.inf):
            raise ValueError(
                f"KV cache scales must be positive, not {self.key_scale} and {self.value_scale}."
            )

    @property
    def transforms(self) -> bool:
        """Whether keys are stored, and queries are wanted, after the Hadamard transform."""
        return FORMATS[self.name][0] >= Coding.CENTROIDS4

    @property
    def kernel_head(self) -> int:
        return next(size for size in KERNEL_HEAD_SIZES if size >= self.head_size)

    def arguments(self, cache: torch.Tensor) -> dict[str, object]:
        """Those that the kernels which read and write such a cache share."""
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
    return {"cache": cache, "key_coding": 0, "value_coding": 0, "value_scale": 1.0}
