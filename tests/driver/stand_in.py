"""Runs Python on Intel's real GPU stack, with cards that are made up beneath the user-space driver.

The SYCL runtime, its adapter, the Level Zero loader with its validation layer, the driver and its
compiler are all real. xe.cpp stands in for Linux's driver, and torch_xpu.py for torch's xpu build.
"""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import astuple, dataclass
from pathlib import Path

from filelock import FileLock

from tools import toolchain
from vllm_arc.device import runtime

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]


@dataclass(frozen=True)
class Hardware:
    """What Linux would tell of a card. All else is the driver's own knowledge."""

    device_id: int
    revision: int
    ip_major: int
    ip_minor: int
    cores: int
    engines_per_core: int
    memory_gib: int


CARDS = {
    "b580": Hardware(0xE20B, 0, 20, 1, 20, 8, 12),
    "a770": Hardware(0x56A0, 8, 0, 0, 32, 16, 16),
    "meteor-lake": Hardware(0x7D55, 4, 12, 71, 8, 16, 0),
    # These are only asked what they are.
    "b70": Hardware(0xE223, 0, 20, 2, 32, 8, 32),
    "arrow-lake-h": Hardware(0x7D51, 4, 12, 74, 8, 16, 0),
    "arrow-lake-s": Hardware(0x7D67, 4, 12, 70, 4, 16, 0),
    "lunar-lake": Hardware(0x64A0, 4, 20, 4, 8, 8, 0),
    "panther-lake": Hardware(0xB080, 4, 30, 0, 12, 8, 0),
    "wildcat-lake": Hardware(0xFD80, 1, 30, 3, 2, 8, 0),
    "nova-lake": Hardware(0xD740, 4, 30, 4, 2, 8, 0),
}
TESTED = ("b580", "a770", "meteor-lake")


def _compile(source, library, *options):
    if not library.exists() or library.stat().st_mtime < source.stat().st_mtime:
        command = ["c++", "-O1", "-std=c++17", "-shared", "-fPIC", source, *options]
        subprocess.run([*command, "-o", library], check=True)


def _link(path, target):
    if not path.is_symlink() or path.readlink() != target:
        path.unlink(missing_ok=True)
        path.symlink_to(target)


class Stack:
    def __init__(self):
        self._work = ROOT / "build" / "driver" / Path(sys.prefix).name
        self._work.mkdir(parents=True, exist_ok=True)
        with FileLock(self._work / "lock"):
            self._prepare()

    def _prepare(self):
        """Leaves alone what is up to date, since another of pytest's workers may be using it."""
        root, sycl = toolchain.gpu_driver(), runtime.library("intel-sycl-rt", "libsycl.so.9")
        self.libraries = root / "usr/lib/x86_64-linux-gnu"
        # Only the headers of the graphics drivers are taken. drm.h includes the empty one.
        (include := self._work / "include").joinpath("linux").mkdir(parents=True, exist_ok=True)
        (include / "linux" / "bits.h").touch()
        _link(include / "drm", root / "usr/include/drm")
        _compile(HERE / "xe.cpp", self._work / "xe.so", "-U_FORTIFY_SOURCE", f"-I{include}")
        (self._work / "by-path").mkdir(exist_ok=True)
        for bus in (3, 4):
            (self._work / "by-path" / f"pci-0000:{bus:02x}:00.0-render").touch()
        # The doctor looks for the driver on the library path, where the rest would break the shell.
        (self._work / "lib").mkdir(exist_ok=True)
        for name in ("libze_intel_gpu.so.1", "libze_loader.so.1"):
            _link(self._work / "lib" / name, self.libraries / name)
        headers = "-w", "-isystem", sycl.parents[1] / "include"
        _compile(HERE / "xpu.cpp", self._work / "xpu.so", *headers, sycl)

        # The driver needs a newer glibc than the host's, so Python runs on Debian testing's loader.
        self.python = self._work / "python"
        command = [
            *(self.libraries / "ld-linux-x86-64.so.2", "--preload", self._work / "xe.so"),
            *("--library-path", f"{self.libraries}:{sycl.parent}", "--argv0", sys.executable),
            Path(sys.executable).resolve(),
        ]
        script = f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n'
        if not self.python.exists() or self.python.read_text() != script:
            self.python.write_text(script)
            self.python.chmod(0o755)

    def start(self, cards, *arguments, **variables):
        """A finished process, with the cards given by name or as Hardware."""
        numbers = [number for card in cards for number in astuple(CARDS.get(card, card))]
        dropped = ("VLLM_ARC_", "ZE_", "ONEAPI_", "OCL_ICD_", "VLLM_ENABLE_V1")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(dropped)} | {
            "STAND_IN_CARDS": " ".join(map(str, numbers)),
            "STAND_IN_DIRECTORY": str(self._work),
            "PYTHONPATH": os.pathsep.join([str(HERE / "site"), str(ROOT)]),
            "LD_LIBRARY_PATH": str(self._work / "lib"),
            "ZE_ENABLE_ALT_DRIVERS": str(self.libraries / "libze_intel_gpu.so.1"),
            "ZE_ENABLE_VALIDATION_LAYER": "1",
            "ZE_ENABLE_PARAMETER_VALIDATION": "1",
            "NEO_CACHE_DIR": str(ROOT / "build" / "driver"),
            # With direct submission the card would poll a ring, and nothing would reach xe.cpp.
            "NEOReadDebugKeys": "1",
            "EnableDirectSubmission": "0",
        }
        return subprocess.run(
            [self.python, *arguments],
            env=environment | variables,
            cwd=ROOT,
            capture_output=True,
            text=True,
            timeout=1200,
        )

    def call(self, cards, function, *arguments, **variables):
        """The result of a function of on_card.py, whose process must also exit cleanly."""
        asked = "-m", "tests.driver.on_card", function, json.dumps(arguments)
        finished = self.start(cards, *asked, **variables)
        printed = finished.stdout[-3000:] + finished.stderr[-6000:]
        assert finished.returncode == 0, f"{printed}\nExit status {finished.returncode}"
        return json.loads(finished.stdout.rpartition("RESULT ")[2].splitlines()[0])
