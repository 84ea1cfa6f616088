"""`vllm-arc report`: what it holds, what it leaves out, and what survives a failure."""

import getpass
import json
import socket

import pytest

from tests.support.engines import tiny_model
from vllm_arc import cli
from vllm_arc.cli import report
from vllm_arc.cli.report import markdown
from vllm_arc.cli.report.privacy import Redactor


@pytest.fixture
def home(tmp_path, monkeypatch):
    (home := tmp_path / "some one").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("HF_TOKEN", "hf_abc+123")
    monkeypatch.setenv("LD_LIBRARY_PATH", "/opt/my libs/intel:/srv/lib")
    monkeypatch.setattr(getpass, "getuser", lambda: "owner7")
    monkeypatch.setattr(socket, "gethostname", lambda: "study-pc")
    monkeypatch.chdir(home)
    return home


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("No file HOME/models/a.bin.", "No file <path>."),
        ("/opt/my libs/intel/libsycl.so hides '/usr/lib/x.so'", "<path> hides '<path>'"),
        ("Remove ~/.cache/vllm, ../notes or DIR=/data/x", "Remove <path>, <path> or DIR=<path>"),
        ("Run `sudo usermod -aG render owner7`", "Run `sudo usermod -aG render <name>`"),
        ("study-pc refused Bearer hf_abc+123", "<name> refused Bearer <secret>"),
        ("Cannot reach https://me:pw@example.org/v1?key=1 now", "Cannot reach <path> now"),
        ("bad value swordfish; bad key sesame42", "bad value <secret>; bad key <secret>"),
        ("/dev/dri/renderD128 gives 456 GB/s, and/or 1 / 2", None),
    ],
)
def test_private_words_are_replaced(home, message, shown):
    redact = Redactor(None, ["--hf-token=swordfish", "--hf-overrides", '{"a": "sesame42"}'])
    assert redact(message.replace("HOME", str(home))) == (shown or message)


def test_a_model_and_its_options_are_shown_without_their_places(home):
    (model := home / "my models" / "qwen").mkdir(parents=True)
    options = ["--dtype", "half", "--download-dir", "/mnt/big disk", "--max_model_len=99", "--x=1"]
    redact = Redactor("my models/qwen", options)
    assert redact.model == "qwen"
    assert redact.options == "--dtype half --download-dir <value> --max_model_len 99 --x <value>"
    assert redact(f"{model}/a, my models/qwen/b, /mnt/big disk/c") == "<path>, <path>, <path>"


def test_text_stays_text():
    row = {"case": "a|b\n# <img src=x> [c](d) `e` @f"}
    text = markdown.render({"kernels": [row]}, {})
    assert r"| a\|b \# \<img src=x\> \[c\](d) \`e\` \@f |" in text


def script(tmp_path, monkeypatch, source):
    (tmp_path / "section.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return ["section"]


@pytest.mark.parametrize(
    ("source", "timeout", "problem"),
    [
        ("import os; os.kill(os.getpid(), 9)", 60, "signal 9"),
        ("raise SystemExit('no card')", 60, "status 1. no card"),
        ("import time; time.sleep(600)", 0.2, "not finished after 0.2 seconds"),
    ],
)
def test_a_section_that_crashes_or_hangs(source, timeout, problem, tmp_path, monkeypatch):
    with pytest.raises(report.SectionError, match=problem):
        report.run_section(script(tmp_path, monkeypatch, source), timeout)


def test_sections_run_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    monkeypatch.delenv("VLLM_NO_USAGE_STATS")
    source = "import os, json; print(json.dumps(dict(os.environ)))"
    variables = report.run_section(script(tmp_path, monkeypatch, source), 60)
    assert variables["HF_HUB_OFFLINE"] == variables["VLLM_NO_USAGE_STATS"] == "1"


def test_failures_and_an_interruption_keep_the_rest(home, monkeypatch):
    def section(command, timeout):
        if "doctor" in command:
            finding = {"level": "error", "check": "card", "message": "owner7 may not", "fix": None}
            facts = dict.fromkeys(("vllm_arc", "python", "linux", "container", "cards"), "1")
            return {"passed": False, "findings": [finding], **facts}
        if "selftest" in command:
            raise report.SectionError(f"{home}/driver.so crashed")
        raise KeyboardInterrupt

    monkeypatch.setattr(report, "run_section", section)
    assert cli.main(["report", "--skip", "rates"]) == 130
    (path,) = home.glob("vllm-arc-report-*.md")
    text = path.read_text()
    assert r"| error | card | \<name\> may not |  |" in text and r"\<path\> crashed" in text
    assert "was skipped" in text and "stopped before this section" in text
    assert cli.main(["report", "--skip", "rates", "kernels", "model", "tuning"]) == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["nobody/nothing"], "downloads nothing"), (["--output", "no/such.md"], "cannot be written")],
)
def test_bad_arguments_stop_it_at_once(home, arguments, words, capsys):
    with pytest.raises(SystemExit):
        cli.main(["report", *arguments])
    assert words in capsys.readouterr().err and not any(home.iterdir())


@pytest.mark.slow
def test_a_real_report(tmp_path, capsys):
    tiny_model("qwen3", model := tmp_path / "tiny", max_position_embeddings=2048)
    path = tmp_path / "report.md"
    command = ["report", str(model), "--json", "--output", str(path), "--skip", "selftest"]
    assert cli.main([*command, "--", "--skip-tokenizer-init"]) == 0
    result, text = json.loads(capsys.readouterr().out), path.read_text()
    rates = {name: rate["value"] for name, rate in result["rates"]["rates"].items()}
    assert len(rates) == 12 and min(rates.values()) > 0
    assert len(result["kernels"]) == 15 and len(result["model"]["rows"]) == 2
    assert "- model: tiny" in text and str(tmp_path) not in text
