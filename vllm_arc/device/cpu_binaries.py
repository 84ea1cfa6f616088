"""Keeps the CPU device's machine code between processes.

A GPU's driver has a cache of its own. The CPU's has none, and takes up to a quarter of a minute
to compile one kernel."""

import contextlib
import gzip
import hashlib
import zlib
from collections.abc import Callable
from typing import Any

from vllm_arc import envs
from vllm_arc.utils import atomic_write

_VERSION = 1


def load_or_build(spirv: bytes, compiler: str, make_kernel: Callable[[bytes, bool], Any]) -> Any:
    """Returns a kernel from the cached binary, or compiles `spirv` and caches the result.

    `compiler` names the CPU and its driver, and is part of the key. `make_kernel(module,
    is_binary)` makes a kernel from either form.
    """
    digest = hashlib.sha256(f"{_VERSION} {compiler}".encode() + spirv).hexdigest()
    path = envs.cache_directory() / "cpu-kernels" / f"{digest[:24]}.gz"
    # gzip's checksum keeps a damaged file from the driver, which would execute it.
    with contextlib.suppress(OSError, EOFError, zlib.error, RuntimeError):
        return make_kernel(gzip.decompress(path.read_bytes()), True)
    kernel = make_kernel(spirv, False)
    # The self-test warns of a cache directory that cannot be written.
    with contextlib.suppress(OSError):
        atomic_write.write_whole(path, gzip.compress(kernel.cpu_binary(), compresslevel=1))
    return kernel
