"""The findings, as text to paste into a bug report or as JSON."""

import json
import platform
import textwrap
from dataclasses import asdict

from vllm_arc.cli.doctor.findings import Finding
from vllm_arc.cli.doctor.host import Host
from vllm_arc.device.sysfs import PciGpu

_WIDTH = 100


def passed(findings: list[Finding]) -> bool:
    """Returns whether no finding is an error."""
    return all(finding.level != "error" for finding in findings)


def _wrap(start: str, text: str) -> str:
    # Commands and paths stay whole, so that they can be copied.
    parts = text.split("`")
    parts[1::2] = [part.replace(" ", "\0") for part in parts[1::2]]
    lines = textwrap.fill(
        "`".join(parts),
        _WIDTH,
        initial_indent=start,
        subsequent_indent=" " * len(start),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return lines.replace("\0", " ")


def _count(findings: list[Finding], level: str) -> str:
    count = sum(finding.level == level for finding in findings)
    return f"{count} {level}{'' if count == 1 else 's'}"


def as_text(host: Host, findings: list[Finding]) -> str:
    where = ", in a container" if host.container else ""
    version = host.version("vllm-arc") or "(not installed)"
    python = platform.python_version()
    lines = [f"vllm-arc {version}, Python {python}, Linux {host.linux}{where}", ""]
    for finding in findings:
        lines.append(_wrap(f"{finding.level:8}{finding.check:15}", finding.message))
        if finding.fix:
            lines.append(_wrap(f"{'Fix: ':>23}", finding.fix))
    return "\n".join([*lines, "", f"{_count(findings, 'error')}, {_count(findings, 'warning')}."])


def as_json(host: Host, gpus: list[PciGpu], findings: list[Finding]) -> str:
    cards = [
        {
            **asdict(gpu),
            "device_id": f"{gpu.device_id:04x}",
            "name": gpu.name,
            "family": gpu.family.name if gpu.family else None,
            "discrete": gpu.discrete,
        }
        for gpu in gpus
    ]
    report = {
        "passed": passed(findings),
        "vllm_arc": host.version("vllm-arc"),
        "python": platform.python_version(),
        "linux": host.linux,
        "container": host.container,
        "cards": cards,
        "findings": [asdict(finding) for finding in findings],
    }
    return json.dumps(report, indent=2)
