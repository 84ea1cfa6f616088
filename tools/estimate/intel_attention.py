"""Intel's own prefill attention for the B70, from its vllm-xpu-kernels wheel, on the simulator.

Nobody here wrote or compiled it, and its time on a real card is published. So it tests both the
interpreter and the cycle model. The wheel is fetched into the user's cache the first time.
"""

import math
import re
import struct
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import torch

from tools import toolchain
from tools.machine_code import dump_sections
from tools.simulator.binary import Binary, memory_of
from tools.simulator.cards import CARDS

VERSION = "0.1.15.1"  # the layout of the arguments below is this release's
HEAD_SIZE, PAGE = 256, 64
_LIBRARY = "vllm_xpu_kernels/libattn_kernels_xe_2.so"
_QUERY_TILE, _WORK_ITEMS = 256, 512
# The library holds an `ar` archive of binaries for each kernel. This is the member for bmg-g31.
_MEMBER = re.compile(rb"64\.20\.2\.0/ {6}.{32}(?P<size>[\d ]{10})`\n")
# Paged, causal and in bf16, with no window or sinks, for heads of 256 and steps of 32 keys.
_KERNEL = re.compile(rb"\.text\.(_ZTS\w*XeFMHAFwdKernel\w*)\0")
_SWITCHES, _SIZES = b"1 1 0 1 0 0 0".split(), b"2 8 32 1 0 256 8 3".split()


def _is_wanted(symbol: bytes) -> bool:
    switches, sizes = re.findall(rb"Lb(\d)E", symbol), re.findall(rb"Li(\d+)E", symbol)
    return (
        (switches, sizes) == (_SWITCHES, _SIZES)
        and b"bfloat16" in symbol
        and b"float_e" not in symbol
    )


def _library() -> bytes:
    """Downloads the wheel, and returns the shared library that holds its attention kernels."""
    print(f"Fetching vllm-xpu-kernels {VERSION} (150 MB, once)", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as directory:
        platform = ["--python-version", "3.12", "--platform", "manylinux_2_28_x86_64"]
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", *platform]
        subprocess.run([*download, "--dest", directory, f"vllm-xpu-kernels=={VERSION}"], check=True)
        with zipfile.ZipFile(next(Path(directory).glob("*.whl"))) as wheel:
            return wheel.read(_LIBRARY)


def _extract(directory: Path) -> None:
    """Finds the wanted kernel in the library, and disassembles it into `directory`."""
    library = _library()
    for member in _MEMBER.finditer(library):
        code = bytearray(library[member.end() : member.end() + int(member["size"])])
        for section in _KERNEL.finditer(bytes(code)):
            if _is_wanted(section[1]):
                # ocloc names a file after each section, and this name is too long for one.
                struct.pack_into("16s", code, section.start(), b".text.attention")
                directory.mkdir(parents=True, exist_ok=True)
                (directory / "kernel.bin").write_bytes(code)
                dump_sections(toolchain.ocloc(), directory / "kernel.bin", CARDS["b70"].chip)
                (directory / "symbol").write_bytes(section[1])
                return
    raise SystemExit(f"vllm-xpu-kernels {VERSION} does not hold the expected kernel.")


def binary() -> Binary:
    """Returns Intel's attention kernel, fetching it the first time."""
    directory = toolchain.cache_directory() / f"vllm-xpu-kernels-{VERSION}"
    if not (directory / "symbol").exists():
        _extract(directory)
    symbol = (directory / "symbol").read_text()
    return Binary("Intel's attention", directory / ".text.attention.asm", symbol, CARDS["b70"])


def launch(
    kernel: Binary,
    out: torch.Tensor,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
) -> tuple[Any, object]:
    """Describes a launch for one sequence, whose queries are its last tokens.

    `queries` and `out` are [tokens, heads, 256]. `keys` and `values` are [length, kv_heads, 256],
    in whole pages. The second result holds the launch's tensors, and must outlive it.
    """
    (tokens, heads, _), (length, kv_heads, _) = queries.shape, keys.shape
    tensors = {"out": out, "queries": queries, "keys": keys, "values": values}
    tensors |= {
        "cu_q_lens": torch.tensor([0, tokens], dtype=torch.int32),
        "kv_lens": torch.tensor([length], dtype=torch.int32),
        "page_table": torch.arange(length // PAGE, dtype=torch.int32),
    }
    at = {name: tensor.data_ptr() for name, tensor in tensors.items()}
    grid = (1, math.ceil(tokens / _QUERY_TILE), heads)
    # The kernel divides by the number of heads with a multiplication and a shift.
    shift = 31 + math.ceil(math.log2(heads))
    parts = [
        struct.pack("3i4x", 1, heads, kv_heads),
        struct.pack("iQ8x", tokens, at["cu_q_lens"]),
        struct.pack("iQ8x", length, at["kv_lens"]),
        struct.pack("2i", HEAD_SIZE, HEAD_SIZE),
        *(
            struct.pack("Q3i4x", at[name], tensors[name].stride(0), HEAD_SIZE, 0)
            for name in ("queries", "keys", "values", "out")
        ),
        bytes(32),  # no sinks, log-sum-exp or mask of prefills
        struct.pack("f20xQ", math.log2(math.e) / math.sqrt(HEAD_SIZE), at["page_table"]),
        struct.pack("6i4x", PAGE, length // PAGE, length, -1, -1, PAGE),
        struct.pack("4i2I", *grid, heads, -(-(1 << shift) // heads), shift - 32),
    ]
    memory = map(memory_of, tensors, tensors.values())
    return kernel.launch(grid, _WORK_ITEMS, b"".join(parts), memory), tensors
