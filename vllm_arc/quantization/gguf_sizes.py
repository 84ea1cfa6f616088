"""What a GGUF file's weights take on the card, from its header alone."""

from collections import Counter
from dataclasses import dataclass, field
from math import prod

from vllm_arc.gguf import tensors
from vllm_arc.gguf.reader import FLOATS, GgufFile, GgufTensor
from vllm_arc.ops.launch_geometry import K_TILE_SIZE, ceil_div
from vllm_arc.quantization.ggml_types import CONVERTED, FORMATS


def _amount(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


@dataclass
class Sizes:
    """Sizes are in bytes, and leave out an MTP layer."""

    in_file: int = 0
    on_card: float = 0
    experts: float = 0  # the experts' part of `on_card`
    added: float = 0  # the part of `on_card` that conversions add
    types: Counter[str] = field(default_factory=Counter)  # the number of tensors of each
    converted: Counter[str] = field(default_factory=Counter)
    token_table: float = 0  # the embedding table's part of `on_card`

    def summary(self) -> str:
        types = ", ".join(f"{count} {name}" for name, count in self.types.most_common())
        return (
            f"The GGUF file's tensors ({types}) take {_amount(self.in_file)} there and "
            f"{_amount(self.on_card)} on the card."
        )

    def cost(self) -> str:
        """Says what is converted and what that costs, or nothing if all types have kernels."""
        changes = ", ".join(
            f"{count} {name} tensors to {CONVERTED[name].name.upper()}"
            for name, count in self.converted.most_common()
        )
        return changes and (
            f"Types without kernels are converted while loading ({changes}). That takes "
            f"{_amount(self.added)} more than in the file, and gains no accuracy."
        )


def _packed_bytes(tensor: GgufTensor) -> float:
    *rows, k = tensor.shape
    padded = ceil_div(k, K_TILE_SIZE) * K_TILE_SIZE
    return prod(rows) * padded * FORMATS[tensor.type].stored_bits / 8


def sizes_of(file: GgufFile) -> Sizes:
    """Raises GgufError if a tensor's type is not served."""
    sizes = Sizes()
    for name, in_model in tensors.names(file).items():
        tensor = file.tensors[name]
        if tensor.type not in FORMATS | FLOATS:
            problem = f"{name} has the type {tensor.type}, which is not served"
            raise file.refusal(problem, "Use another quantization of the model.")
        in_blocks = tensors.stays_in_blocks(name, tensor)
        size = _packed_bytes(tensor) if in_blocks else 2 * prod(tensor.shape)
        sizes.in_file += tensor.data.nbytes
        sizes.on_card += size
        sizes.experts += size * bool(tensors.EXPERTS.fullmatch(in_model))
        sizes.token_table += size * (name == "token_embd.weight")
        sizes.types[tensor.type] += 1
        if in_blocks and tensor.type in CONVERTED:
            sizes.converted[tensor.type] += 1
            sizes.added += size - tensor.data.nbytes
    return sizes
