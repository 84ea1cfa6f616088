"""Finds Intel's compilers, fetching them into the user's cache the first time."""

import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

# csrc/xe/spirv.hpp names built-ins that differ between releases, so an icpx on PATH is not used.
DPCPP_VERSION = "2025.3.2"


def cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vllm-arc"


async def _install(prefix: Path) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        [f"dpcpp_impl_linux-64=={DPCPP_VERSION}"],
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, target_prefix=prefix, show_progress=sys.stderr.isatty())


def icpx() -> Path:
    if chosen := os.environ.get("ICPX"):
        return Path(chosen)
    prefix = cache_directory() / f"dpcpp-{DPCPP_VERSION}"
    complete = prefix / ".complete"
    if not complete.exists():
        print(f"Fetching Intel's SYCL compiler (600 MB, once) into {prefix}", flush=True)
        shutil.rmtree(prefix, ignore_errors=True)
        asyncio.run(_install(prefix))
        complete.touch()
    return prefix / "bin" / "icpx"


def ocloc() -> Path:
    if chosen := os.environ.get("OCLOC"):
        return Path(chosen)
    wrapper = cache_directory() / "ocloc" / "ocloc"
    if not wrapper.exists():
        print(f"Fetching Intel's offline GPU compiler into {wrapper.parent}", flush=True)
        script = Path(__file__).with_name("get-ocloc")
        if subprocess.run([script, wrapper.parent], check=False).returncode:
            raise SystemExit("ocloc could not be fetched; see the message above.")
    return wrapper
