"""What the doctor reads from the packages, the libraries' names and the environment."""

import shutil

import pytest

from tests.cli.machine import A770, B70, IRIS_XE, problems, said
from vllm_arc.cli.doctor import driver, packages, variables
from vllm_arc.cli.doctor.probe_runner import Outcome
from vllm_arc.device import sysfs
from vllm_arc.device.manifest import SHIPPED_KERNELS


def installed(machine):
    return list(packages.check(machine.host, on_gpu=True))


def listed(machine, *ids):
    gpus = [
        {"number": number, "device_id": device_id, "integrated": device_id == IRIS_XE}
        for number, device_id in enumerate(ids or [A770])
    ]
    cards, probe = sysfs.intel_gpus(machine.root), Outcome("done", gpus=gpus)
    return problems(driver.check(machine.host, cards, probe, torch_works=True))


@pytest.mark.parametrize(
    ("name", "version", "words"),
    [
        ("ipex-llm", "2.3.0", "pip uninstall ipex-llm"),
        ("intel_extension_for_pytorch", "2.8.10+xpu", "pip uninstall intel-extension-for-pytorch"),
        ("oneccl_bind_pt", "2.8.0+xpu", "pip uninstall oneccl-bind-pt"),
        ("torch", "2.6.0+xpu", "torch is 2.6.0+xpu, but vllm-arc needs"),
        ("vllm", "0.6.6", "vllm is 0.6.6"),
        ("intel-cmplr-lib-ur", "2025.3.2", "intel-sycl-rt 2026.1.0, intel-cmplr-lib-ur 2025.3.2"),
    ],
)
def test_a_package_that_does_not_belong(machine, name, version, words):
    assert not problems(installed(machine))
    machine.package(name, version)
    (finding,) = problems(installed(machine))
    assert finding.level == "error" and words in said([finding])


@pytest.mark.parametrize("version", ["2.14.0+xpu", "2.15.0+xpu"])
def test_both_releases_of_torch_belong(machine, version):
    machine.package("torch", version)
    assert not problems(installed(machine))


def test_a_missing_package(machine):
    shutil.rmtree(machine.site / "intel_sycl_rt-0.dist-info")
    assert "intel-sycl-rt is not installed" in said(problems(installed(machine)))


def test_the_cpu_driver_may_be_of_another_release(machine):
    machine.package("intel-opencl-rt", "2026.2.1")
    assert not problems(installed(machine))


def test_only_a_runtime_that_would_be_loaded_and_differs_clashes(machine):
    ours = machine.root / "venv/lib"
    other = machine.write("oneapi/libur_loader.so.0", "another release")
    machine.set(LD_LIBRARY_PATH=f"{ours}:{other.parent}")
    assert not problems(installed(machine))
    machine.set(LD_PRELOAD=f"libtcmalloc.so {other}")
    assert f"{other}, on LD_PRELOAD" in said(problems(installed(machine)))
    shutil.copy(ours / other.name, other)
    machine.set(LD_LIBRARY_PATH=other.parent, SETVARS_COMPLETED=1)
    (finding,) = problems(installed(machine))
    assert finding.level == "warning" and "setvars.sh" in finding.message


def test_no_compiler_is_no_problem(machine):
    machine.set(PATH=machine.root)
    findings = installed(machine)
    assert not problems(findings) and "There is no C compiler" in said(findings)


def test_two_tritons(machine):
    machine.package("triton-xpu", "3.8.0")
    assert not problems(installed(machine))
    machine.package("triton", "3.8.0")
    assert "pip uninstall triton triton-xpu" in said(problems(installed(machine)))


@pytest.mark.parametrize("damage", ["a module", "the manifest", "the directory"])
def test_damaged_kernels(machine, damage):
    directory = shutil.copytree(SHIPPED_KERNELS / "xehpg", machine.root / "kernels/xehpg")
    machine.set(VLLM_ARC_KERNEL_DIR=directory.parent)
    assert not problems(installed(machine))
    if damage == "a module":
        next(directory.glob("*.spv")).unlink()
    elif damage == "the manifest":
        (directory / "manifest.json").write_text("{")
    else:
        shutil.rmtree(directory)
    assert "missing or damaged" in said(problems(installed(machine), "kernels"))


@pytest.mark.parametrize(
    ("versions", "words"),
    [
        (("1.15.38308", "1.28.2"), None),
        (("1.15.0", "1.32.0"), None),
        (("1.14.37020", "1.32.0"), "build 37020, older than release 26.18"),
        (("1.15.38308", "1.9.9"), "loader 1.9.9 is older than 1.28.2"),
        (("1.15.39122", "1.28.6"), "needs the Level Zero loader 1.32 or later, not 1.28.6"),
    ],
)
def test_driver_and_loader_versions(machine, versions, words):
    machine.driver(*versions)
    assert [words in finding.message for finding in listed(machine)] == ([True] if words else [])


def test_a_second_loader_and_no_opencl(machine):
    second = machine.write("usr/local/lib/libze_loader.so.1")
    (machine.root / "etc/OpenCL/vendors/intel.icd").unlink()
    copies, opencl = listed(machine)
    assert f"libze_loader.so.1.32.0 hides {second}" in copies.message
    assert "intel-opencl-icd" in opencl.fix


def test_a_card_that_the_driver_passes_over(machine):
    machine.card(IRIS_XE, "i915")
    node = machine.card(B70)
    assert not listed(machine, IRIS_XE, B70)
    (finding,) = listed(machine, IRIS_XE)
    assert finding.level == "error" and "does not list the Arc Pro B70" in finding.message
    assert [finding.level for finding in listed(machine, IRIS_XE, A770)] == ["warning"]
    node.unlink()  # a container that was not given it
    assert not listed(machine, IRIS_XE, A770)


@pytest.mark.parametrize("order", [(IRIS_XE, A770), (A770, IRIS_XE)])
def test_the_mask_is_held_to_level_zeros_order(machine, order):
    discrete, integrated = order.index(A770), order.index(IRIS_XE)
    for mask, levels in {
        "": [],
        f"{discrete}": [],
        f"{discrete}.0": [],
        "0, 1": [],
        f"{integrated}": ["warning"],
        "0,1,2": ["warning"],
        "2": ["error"],
        "gpu0": ["error"],
        "0;1": ["error"],
        '"0"': ["error"],
    }.items():
        machine.set(ZE_AFFINITY_MASK=mask)
        findings = listed(machine, *order)
        assert [finding.level for finding in findings] == levels, mask
        assert all(f"set it to {discrete} for the Arc A770" in f.fix for f in findings)


@pytest.mark.parametrize(
    ("name", "value", "level"),
    [
        ("SYCL_CACHE_PERSISTENT", "1", "warning"),
        ("SYCL_CACHE_PERSISTENT", "0", None),
        ("OCL_ICD_VENDORS", "/opt/conda/etc/OpenCL/vendors", "warning"),
        ("USE_XETLA", "OFF", "warning"),
        ("IPEX_LLM_QUANTIZE_KV_CACHE", "1", "warning"),
        ("VLLM_WORKER_MULTIPROC_METHOD", "fork", "warning"),
        ("VLLM_WORKER_MULTIPROC_METHOD", "spawn", None),
        ("VLLM_PLUGINS", "", "error"),
        ("VLLM_PLUGINS", "other,arc", None),
        ("VLLM_ARC_DEVICE", "gpu", "error"),
        ("VLLM_ARC_KERNELS", "xe3", "error"),
    ],
)
def test_variables(machine, name, value, level):
    machine.set(**{name: value})
    findings = list(variables.check(on_gpu=True))
    assert [finding.level for finding in findings] == ([level] if level else [])
    assert all(name in finding.message and "unset" in finding.fix.lower() for finding in findings)


@pytest.mark.parametrize(
    ("selector", "gpu", "cpu"),
    [
        ("level_zero:0", True, False),
        ("LEVEL_ZERO:GPU;opencl:cpu", True, True),
        ("*:gpu", True, False),
        ("opencl:*", False, True),
        ("*:*;!level_zero:gpu", False, True),
        ("!opencl:*", True, False),
        ("level_zero:*;!level_zero:1", True, False),
        ("level_zero", False, False),
    ],
)
def test_the_selector_must_leave_the_device(machine, selector, gpu, cpu):
    machine.set(ONEAPI_DEVICE_SELECTOR=selector)
    assert [not list(variables.check(on_gpu)) for on_gpu in (True, False)] == [gpu, cpu]
