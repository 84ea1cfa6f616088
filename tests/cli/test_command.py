"""The command line: its help, its two forms of output and its exit status."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.machine import B580, MIB
from vllm_arc import cli
from vllm_arc.cli import doctor

WITHOUT_TORCH = """
import runpy, sys
sys.modules["torch"] = sys.modules["vllm"] = None
runpy.run_module("vllm_arc.cli", run_name="__main__")
"""


@pytest.fixture
def command(machine, monkeypatch, capsys):
    def run(*arguments):
        machine.prepare_probes()
        monkeypatch.setattr(doctor, "Host", lambda: machine.host)
        return cli.main(["doctor", "--timeout", "60", *arguments]), capsys.readouterr().out

    return run


def test_a_sound_machine(machine, command):
    machine.card(B580)
    machine.torch["free"] = 11 << 30
    status, text = command()
    assert status == 0 and text.endswith("0 errors, 0 warnings.\n")
    assert "GPU 0 answers: Arc B580, 11 GiB free of 12 GiB" in text


def test_warnings_pass_and_show_their_fix(machine, command):
    machine.card(B580)
    machine.set(SYCL_CACHE_PERSISTENT=1, HF_TOKEN="hf_secret")
    status, text = command()
    assert status == 0 and "Fix: Run `unset SYCL_CACHE_PERSISTENT`." in text
    assert "hf_secret" not in text


def test_errors_fail_in_json_too(machine, command):
    machine.card(B580, bar=256 * MIB)
    machine.level_zero, machine.torch["gpus"] = "", []
    status, text = command("--json")
    report = json.loads(text)
    assert status == 1 and report["passed"] is False
    (card,) = report["cards"]
    assert (card["device_id"], card["family"], card["bar_bytes"]) == (
        "e20b",
        "Battlemage",
        256 * MIB,
    )
    assert all(bool(f["fix"]) == (f["level"] != "ok") for f in report["findings"])


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["doctor", "--help"], 0, "exit status"),
        ([], 2, "required: COMMAND"),
        (["docter"], 2, "invalid choice"),
        (["doctor", "--timeout", "nan"], 2, "not a positive number"),
        (["doctor", "--timeout", "8s"], 2, "not a positive number"),
    ],
)
def test_usage(capsys, arguments, status, words):
    with pytest.raises(SystemExit) as stop:
        cli.main(arguments)
    assert stop.value.code == status and words in " ".join("".join(capsys.readouterr()).split())


def test_the_script_lists_every_command():
    text = subprocess.check_output(
        [Path(sys.executable).with_name("vllm-arc"), "--help"], text=True
    )
    assert all(name in text for name in cli.COMMANDS)


def test_the_real_cpu_device_with_no_torch_in_the_doctors_own_process():
    command = [sys.executable, "-c", WITHOUT_TORCH, "doctor", "--json", "--timeout", "120"]
    last = json.loads(subprocess.check_output(command))["findings"][-1]
    assert (last["level"], last["check"]) == ("ok", "CPU device")


def test_a_checkout_in_which_nothing_is_installed():
    result = subprocess.run(
        [Path(sys.executable).resolve(), "-S", "-m", "vllm_arc.cli", "doctor", "--json"],
        cwd=Path(cli.__file__).parents[2],
        capture_output=True,
        text=True,
        check=False,
    )
    assert (result.returncode, result.stderr) == (1, "")
    messages = [finding["message"] for finding in json.loads(result.stdout)["findings"]]
    assert any("vllm-arc is not installed" in message for message in messages)


@pytest.mark.slow
def test_the_doctor_passes_where_nothing_has_bytecode_yet(tmp_path):
    variables = {"PYTHONPYCACHEPREFIX": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-m", "vllm_arc.cli", "doctor"]
    result = subprocess.run(
        command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=False
    )
    assert result.returncode == 0 and "0 errors" in result.stdout, result.stdout
