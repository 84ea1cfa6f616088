"""A made-up machine: its sysfs and /dev, its driver, its Python packages and its environment."""

import json
import os
import shutil
from importlib import metadata
from pathlib import Path

import vllm_arc
from vllm_arc.cli import doctor
from vllm_arc.cli.doctor import hardware
from vllm_arc.cli.doctor.host import Host
from vllm_arc.device import runtime, sysfs

GIB, MIB = 1 << 30, 1 << 20
A770, B580, B70, IRIS_XE, ARC_140V = 0x56A0, 0xE20B, 0xE223, 0x46A6, 0x64A0
INTEGRATED = (IRIS_XE, ARC_140V)
LIBRARIES = "usr/lib/x86_64-linux-gnu"
_OURS = metadata.distribution("vllm-arc").read_text("METADATA")
_RUNTIME = runtime.library("intel-sycl-rt", "libsycl.so.9").parent


def problems(findings, check=None):
    return [f for f in findings if f.level != "ok" and check in (None, f.check)]


def said(findings):
    return "\n".join(f"{finding.message} {finding.fix or ''}" for finding in findings)


class Machine:
    """It starts with a sound installation and no card."""

    def __init__(self, root, monkeypatch, loader):
        self.root, self.site, self._monkeypatch = root, root / "venv/site", monkeypatch
        self.host = Host(root, [str(self.site), str(Path(vllm_arc.__file__).parents[1])])
        self.cards = []
        self.level_zero = None  # by default it lists every card, as does torch
        self.torch = {"xpu_build": True, "faults": {}, "pid_file": str(root / "pid")}
        self.write("proc/sys/kernel/osrelease", "6.17.0-20-generic\n")
        self.write("etc/OpenCL/vendors/intel.icd")
        self._loader = loader
        self.driver("1.15.39122", "1.32.0")
        self.write("venv/site/vllm_arc-0.1.0.dist-info/METADATA", _OURS)
        for name in (
            "vllm",
            "torchvision",
            "packaging",
            "gguf",
            "transformers",
            "pydantic",
            "av",
            "soundfile",
        ):
            self.package(name, metadata.version(name))
        self.package("torch", "2.14.0+xpu")
        shutil.copy(Path(__file__).with_name("made_up_torch.py"), self.site / "torch.py")
        self.package("intel-sycl-rt", "2026.1.0", "../lib/libsycl.so.9,,\n")
        (root / "venv/lib").mkdir()
        for name in ("libsycl.so.9", "libur_loader.so.0"):
            (root / "venv/lib" / name).symlink_to(_RUNTIME / name)
        for name in set(os.environ) - {"PATH", "HOME"}:
            monkeypatch.delenv(name)
        self.set(LD_LIBRARY_PATH=root / LIBRARIES)

    def set(self, **variables):
        for name, value in variables.items():
            self._monkeypatch.setenv(name, str(value))

    def write(self, name, text=""):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def package(self, name, version, record=""):
        directory = f"venv/site/{name.replace('-', '_')}-0.dist-info"
        self.write(f"{directory}/METADATA", f"Name: {name}\nVersion: {version}\n")
        self.write(f"{directory}/RECORD", record)

    def driver(self, driver, loader):
        shutil.rmtree(self.root / LIBRARIES, ignore_errors=True)
        for name, version in (("libze_intel_gpu.so", driver), ("libze_loader.so", loader)):
            if version:
                file = self.write(f"{LIBRARIES}/{name}.{version}")
                shutil.copy(self._loader, file)
                file.with_name(f"{name}.1").symlink_to(file.name)

    def pci(self, address, device_id, vendor=0x8086, pci_class=0x030000):
        directory = f"sys/bus/pci/devices/{address}"
        self.write(f"{directory}/vendor", f"{vendor:#06x}\n")
        self.write(f"{directory}/device", f"{device_id:#06x}\n")
        return self.write(f"{directory}/class", f"{pci_class:#08x}\n").parent

    def card(self, device_id, driver="xe", bar=32 * GIB, address=None):
        """Returns its render node."""
        number = len(self.cards)
        self.cards.append(device_id)
        usual = "0000:00:02.0" if device_id in INTEGRATED else f"0000:{3 + number:02x}:00.0"
        directory = self.pci(address or usual, device_id)
        bars = [
            (0x84000000, 0x84FFFFFF, 0x140204),
            (0, 0, 0),
            (1 << 38, (1 << 38) + bar - 1, 0x220C),
        ]
        lines = [" ".join(f"{field:#018x}" for field in row) for row in [*bars, *[(0, 0, 0)] * 10]]
        (directory / "resource").write_text("\n".join(lines) + "\n")
        if driver:
            (directory / "driver").symlink_to(f"../../../bus/pci/drivers/{driver}")
        if driver not in ("xe", "i915"):
            return None
        (directory / f"drm/renderD{128 + number}").mkdir(parents=True)
        return self.write(f"dev/dri/renderD{128 + number}")

    def hardware(self, working=()):
        return list(hardware.check(self.host, sysfs.intel_gpus(self.root), set(working)))

    def prepare_probes(self):
        ids = " ".join(f"{card | (card in INTEGRATED) << 16:x}" for card in self.cards)
        gpus = [
            {
                "name": f"Intel(R) Graphics [{card:#x}]",
                "device_id": card,
                "driver_version": "1.15.39122+11",
                "total_memory": 12 * GIB,
            }
            for card in self.cards
        ]
        self.set(
            MADE_UP_LEVEL_ZERO=ids if self.level_zero is None else self.level_zero,
            MADE_UP_TORCH=json.dumps({"gpus": gpus, **self.torch}),
        )

    def examine(self, timeout=60):
        self.prepare_probes()
        return doctor.examine(self.host, sysfs.intel_gpus(self.root), timeout)
