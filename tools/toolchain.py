"""Finds Intel's compilers and other tools, fetching them into the user's cache the first time."""

import asyncio
import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

# csrc/xe/spirv.hpp names built-ins that differ between releases, so an icpx on PATH is not used.
DPCPP_VERSION = "2025.3.2"
LLAMA_CPP_BUILD = 9222
ONECCL_WHEELS = "oneccl==2022.1.2", "impi-rt==2021.19.3", "modified-libfabric==2.6.14"
CHECKERS = {"actionlint": "1.7.12", "docker-compose": "5.5.1", "shellcheck": "0.11.0"}


def cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vllm-arc"


@contextlib.contextmanager
def _locked(name: str) -> Iterator[None]:
    """Makes other processes that need the tool `name` wait while this one fetches it."""
    cache_directory().mkdir(parents=True, exist_ok=True)
    with (cache_directory() / f"{name}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


async def _install(prefix: Path, spec: str) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        [spec],
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, target_prefix=prefix, show_progress=sys.stderr.isatty())


def _fetched(directory: str, spec: str, what: str) -> Path:
    """Returns the cached prefix that holds the conda package `spec`, installing it if need be."""
    prefix = cache_directory() / directory
    complete = prefix / ".complete"
    with _locked(directory):
        if not complete.exists():
            print(f"Fetching {what} into {prefix}", flush=True)
            shutil.rmtree(prefix, ignore_errors=True)
            asyncio.run(_install(prefix, spec))
            complete.touch()
    return prefix


def icpx() -> Path:
    """Returns the path of Intel's SYCL compiler. $ICPX overrides the pinned release."""
    if chosen := os.environ.get("ICPX"):
        return Path(chosen)
    spec = f"dpcpp_impl_linux-64=={DPCPP_VERSION}"
    prefix = _fetched(f"dpcpp-{DPCPP_VERSION}", spec, "Intel's SYCL compiler (600 MB, once)")
    return prefix / "bin" / "icpx"


def checker(name: str) -> Path:
    """Returns the path of one of CHECKERS, the programs that check the deployment files."""
    version = CHECKERS[name]
    return _fetched(f"{name}-{version}", f"{name}=={version}", name) / "bin" / name


def llama_cpp(program: str) -> Path:
    """Returns the path of one of llama.cpp's programs, which make and check the tests' files."""
    spec = f'llama.cpp[version="=={LLAMA_CPP_BUILD}",build="cpu*"]'
    return _fetched(f"llama.cpp-{LLAMA_CPP_BUILD}", spec, "llama.cpp") / "bin" / program


def ocloc() -> Path:
    """Returns the path of Intel's offline GPU compiler. $OCLOC overrides the fetched one."""
    if chosen := os.environ.get("OCLOC"):
        return Path(chosen)
    wrapper = cache_directory() / "ocloc" / "ocloc"
    with _locked("ocloc"):
        if not wrapper.exists():
            print(f"Fetching Intel's offline GPU compiler into {wrapper.parent}", flush=True)
            script = Path(__file__).with_name("get-ocloc")
            if subprocess.run([script, wrapper.parent], check=False).returncode:
                raise SystemExit(
                    "ocloc could not be fetched; see the message above. Install version 26.18 or "
                    "later, and set OCLOC."
                )
    return wrapper


def oneccl() -> Path:
    """Returns the site-packages of a prefix that holds only PyPI's oneCCL and its transport."""
    prefix = cache_directory() / ONECCL_WHEELS[0].replace("==", "-")
    with _locked("oneccl"):
        if not (complete := prefix / ".complete").exists():
            print(f"Fetching oneCCL (900 MB, once) into {prefix}", flush=True)
            install = "pip", "install", "--quiet", "--no-deps", "--ignore-installed", "--prefix"
            subprocess.run([sys.executable, "-m", *install, prefix, *ONECCL_WHEELS], check=True)
            complete.touch()
    return next(prefix.glob("lib/python*/site-packages"))


def gpu_driver() -> Path:
    """Returns a root directory with Intel's Level Zero driver, its loader and Linux's headers."""
    directory = cache_directory() / "gpu-driver"
    with _locked("gpu-driver"):
        if not (complete := directory / ".complete").exists():
            print(f"Fetching Intel's GPU driver into {directory}", flush=True)
            compiler = "intel-ocloc", "libigc2", "libigdfcl2"
            packages = "libze-intel-gpu1", "libze1", "linux-libc-dev", *compiler
            script = Path(__file__).with_name("unpack-debian")
            if subprocess.run([script, directory, *packages], check=False).returncode:
                raise SystemExit("The GPU driver could not be fetched; see the message above.")
            complete.touch()
    return directory / "root"
