"""The cards: what they are, their kernel driver, their render node and their BAR."""

import grp
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from vllm_arc.cli.doctor.findings import Finding, error, ok, size, warning
from vllm_arc.cli.doctor.host import Host, numbers
from vllm_arc.device import cards
from vllm_arc.device.sysfs import PciGpu

_MIN_CARD_MEMORY = 4 << 30  # of any Arc card
_PASS_THE_DEVICE = "`devices: [/dev/dri]` in Compose, or `--device /dev/dri` for docker run"


def _label(gpu: PciGpu) -> str:
    return f"{gpu.name} at {gpu.address}"


def _describe(gpu: PciGpu) -> Finding:
    family = gpu.family
    facts = [family.name if family else "not in the card table"]
    facts.append("discrete" if gpu.discrete else "integrated")
    if gpu.card and gpu.card.memory:
        facts.append(size(gpu.card.memory))
    if gpu.kernel_driver:
        facts.append(f"on {gpu.kernel_driver}")
    kernels = "the kernels that its reported capabilities allow"
    if family and family.target:
        kernels = f"the {family.target} kernels"
    return ok(
        "card", f"{_label(gpu)} [8086:{gpu.device_id:04x}]: {', '.join(facts)}; takes {kernels}."
    )


def _kernel_driver(host: Host, gpu: PciGpu) -> Iterator[Finding]:
    family, running = gpu.family, numbers(host.linux)
    upgrade = None
    if family and family.linux and running and running < family.linux:
        upgrade = "Boot Linux {}.{} or later.".format(*family.linux)
    if gpu.kernel_driver is None:
        module = family.kernel_driver if family else "xe"
        yield error(
            "kernel driver",
            f"No kernel driver has taken the {_label(gpu)}, on Linux {host.linux}.",
            upgrade
            or f"Run `sudo modprobe {module}` on the host. If `sudo dmesg | grep {module}` then "
            "names force_probe or firmware, update the kernel and linux-firmware.",
        )
    elif gpu.kernel_driver not in ("i915", "xe"):
        yield error(
            "kernel driver",
            f"The {_label(gpu)} is bound to {gpu.kernel_driver}, not to a graphics driver.",
            "Run in the virtual machine that it is reserved for, or take it out of "
            f"{gpu.kernel_driver}'s settings in /etc/modprobe.d and the kernel command line.",
        )
    elif family is cards.ALCHEMIST and gpu.kernel_driver == "xe":
        yield warning(
            "kernel driver",
            f"The {_label(gpu)} is on xe, where Intel's GPU driver may not find an Alchemist card.",
            f"Go back to i915: take xe.force_probe={gpu.device_id:04x} and i915.force_probe out of "
            "the kernel command line and /etc/modprobe.d, and reboot.",
        )
    elif upgrade:
        yield warning("kernel driver", f"Linux {host.linux} predates the {gpu.name}.", upgrade)


def _cannot_open(host: Host, name: str, node: Path) -> Finding:
    """Explains why a render node cannot be opened, from its owner, group and mode."""
    status = node.stat()
    gid = status.st_gid
    message = (
        f"{name} cannot be opened: its group is {gid} and its mode {status.st_mode & 0o777:03o}."
    )
    member = gid in (os.getegid(), *os.getgroups())
    shift = 6 if status.st_uid == os.geteuid() else 3 if member else 0
    if status.st_mode >> shift & 0o6 == 0o6:
        return error(
            "render node",
            f"{message} That allows it, so a container or a sandbox forbids it.",
            f"Mounting /dev/dri grants no access. Use {_PASS_THE_DEVICE}.",
        )
    fixes = []
    if status.st_mode & (stat.S_IRGRP | stat.S_IWGRP) != stat.S_IRGRP | stat.S_IWGRP:
        fixes.append(f"Let the group use it: `sudo chmod g+rw {name}` on the host.")
    if not host.container:
        try:
            group = grp.getgrgid(gid).gr_name
        except KeyError:
            group = str(gid)
        fixes.append(f"Run `sudo usermod -aG {group} $USER`, and log in again.")
    fixes.append(
        f'In Compose, add `group_add: ["{gid}"]`, which for vllm-arc\'s own file is '
        f"RENDER_GID={gid} in .env."
    )
    return error("render node", message, " ".join(fixes))


def _render_node(host: Host, gpu: PciGpu) -> Iterator[Finding]:
    if gpu.kernel_driver not in ("i915", "xe"):
        return
    if gpu.render_node is None:
        yield error(
            "render node",
            f"{gpu.kernel_driver} made no render node for the {_label(gpu)}.",
            f"`sudo dmesg | grep {gpu.kernel_driver}` on the host says why. Update linux-firmware.",
        )
    elif not host.has(gpu.render_node):
        yield error(
            "render node",
            f"{gpu.render_node}, of the {_label(gpu)}, is not there.",
            f"In a container, add {_PASS_THE_DEVICE}.",
        )
    elif not os.access(node := host.path(gpu.render_node), os.R_OK | os.W_OK, effective_ids=True):
        yield _cannot_open(host, gpu.render_node, node)
    else:
        yield ok("render node", f"{gpu.render_node} can be opened.")


def _bar(gpu: PciGpu) -> Iterator[Finding]:
    """Checks that Resizable BAR lets the host reach all of a card's memory."""
    if not gpu.discrete or gpu.bar_bytes is None:
        return
    window = f"BAR 2 of the {_label(gpu)} is {size(gpu.bar_bytes)}"
    if gpu.bar_bytes >= ((gpu.card and gpu.card.memory) or _MIN_CARD_MEMORY):
        yield ok("resizable BAR", f"{window}.")
        return
    problem = f"Resizable BAR is not in effect: {window}."
    fix = (
        "In the firmware, turn on Above 4G Decoding and Resizable BAR, and turn off CSM. If they "
        "are set already, boot with pci=realloc, try another slot or update the firmware."
    )
    if gpu.kernel_driver == "xe":
        yield error("resizable BAR", f"{problem} On xe, Intel's GPU driver hides such a card.", fix)
    else:
        yield warning("resizable BAR", f"{problem} Copies to the card may be slow.", fix)


def _one_card(host: Host, gpu: PciGpu) -> list[Finding]:
    return [_describe(gpu), *_kernel_driver(host, gpu), *_render_node(host, gpu), *_bar(gpu)]


def _by_path(host: Host, gpus: list[PciGpu]) -> Iterator[Finding]:
    """Checks for /dev/dri/by-path, which oneCCL needs when there are several cards."""
    present = [
        gpu for gpu in gpus if gpu.discrete and gpu.render_node and host.has(gpu.render_node)
    ]
    if len(present) > 1 and not host.has("/dev/dri/by-path"):
        yield warning(
            "by-path",
            "/dev/dri/by-path is missing. A server on one card does without it, but oneCCL, "
            "which joins cards, does not start.",
            "In Compose, add the volume `/dev/dri/by-path:/dev/dri/by-path:ro`.",
        )


def _wsl(host: Host) -> Finding:
    if host.has("/dev/dxg") and host.has("/usr/lib/wsl/lib/libdxcore.so"):
        return ok("WSL2", "GPUs are reached through /dev/dxg, and Windows drives them.")
    fix = (
        "Install Intel's graphics driver in Windows, then run `wsl --update` and `wsl --shutdown`."
    )
    if host.container:
        fix = "Give the container the device /dev/dxg and the volume /usr/lib/wsl:/usr/lib/wsl:ro."
    missing = "/usr/lib/wsl/lib/libdxcore.so" if host.has("/dev/dxg") else "/dev/dxg"
    return error("WSL2", f"{missing} is missing, so no GPU can be reached.", fix)


def check(host: Host, gpus: list[PciGpu], working: set[int]) -> Iterator[Finding]:
    """Checks each GPU. `working` holds the PCI ids of those that torch was seen to use."""
    if host.wsl:
        yield _wsl(host)
        return
    if not gpus and not working:
        yield error(
            "card",
            "Linux lists no Intel GPU.",
            "Check that the card is seated and powered, and that a virtual machine is given it. "
            "To serve without one, set VLLM_ARC_DEVICE=cpu.",
        )
    findings = {gpu: _one_card(host, gpu) for gpu in gpus}
    # A fault is an error only while none of the GPUs that would be preferred can serve.
    free = [gpu for gpu in gpus if gpu.kernel_driver != "vfio-pci"] or gpus
    preferred = [gpu for gpu in free if gpu.discrete] or free
    served = any(
        gpu.device_id in working or all(finding.level != "error" for finding in findings[gpu])
        for gpu in preferred
    )
    for gpu in gpus:
        for finding in findings[gpu]:
            yield finding if gpu in preferred and not served else finding.softened()
    if preferred and all(gpu.family in (cards.XE_LP, cards.DG1) for gpu in preferred):
        yield warning(
            "card",
            f"The {preferred[0].name} is older than Arc, and torch does not support it.",
            "If serving fails, set VLLM_ARC_DEVICE=cpu.",
        )
    yield from _by_path(host, gpus)


def check_unused(gpus: list[PciGpu]) -> Iterator[Finding]:
    """Lists the GPUs that VLLM_ARC_DEVICE=cpu leaves unused."""
    for gpu in gpus:
        yield ok("card", f"The {_label(gpu)} is left unused, because VLLM_ARC_DEVICE=cpu.")
