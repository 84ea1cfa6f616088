"""The Compose files, as Compose itself reads them. No Docker engine is needed."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tools import toolchain

DOCKER = Path(__file__).resolve().parents[2] / "docker"
EXAMPLE = (DOCKER / ".env.example").read_text()
FILLED_IN = EXAMPLE.replace("KEY=\n", "KEY=secret\n").replace("GID=\n", "GID=992\n")
TWO_CARDS = ("compose.yaml", "compose.two-cards.yaml")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def compose(tmp_path):
    directory = shutil.copytree(DOCKER, tmp_path / "docker")

    def config(*files, settings=FILLED_IN, **shell):
        (directory / ".env").write_text(settings)
        chosen = [f"--file={file}" for file in files]
        result = subprocess.run(
            [toolchain.checker("docker-compose"), *chosen, "config", "--format=json"],
            cwd=directory,
            env={"HOME": str(tmp_path), **shell},
            capture_output=True,
            text=True,
            check=False,
        )
        if result.returncode or result.stderr:
            raise ValueError(result.stderr)
        return json.loads(result.stdout)["services"]

    return config


def published(service):
    return [(port["host_ip"], port["published"], port["target"]) for port in service["ports"]]


def mounts(service):
    return {volume["target"]: volume for volume in service["volumes"]}


@pytest.mark.parametrize("files", [(), ("compose.cpu.yaml",), TWO_CARDS])
def test_every_server_is_closed_watched_and_keeps_its_caches(compose, files):
    stages = re.findall(r"^FROM .* AS (\S+)", (DOCKER / "Dockerfile").read_text(), re.M)
    services = compose(*files)
    assert services["vllm"]["build"]["target"] in stages
    for service in services.values():
        assert [host for host, _, _ in published(service)] == ["127.0.0.1"]
        assert service["environment"]["VLLM_API_KEY"] == "secret"
        assert not {"privileged", "cap_add", "user", "ipc", "network_mode"} & set(service)
        assert service["restart"] == "unless-stopped"
        assert service["healthcheck"]["test"] == ["CMD", "healthcheck.py"]
        assert mounts(service)["/home/vllm/.cache/huggingface"]["type"] == "volume"
        assert service["command"] == [SMOL]


def test_the_card_is_passed_with_its_group_and_links(compose):
    service = compose()["vllm"]
    assert [device["source"] for device in service["devices"]] == ["/dev/dri"]
    assert service["group_add"] == ["992"]
    assert mounts(service)["/dev/dri/by-path"]["read_only"]
    assert service["environment"]["ZE_AFFINITY_MASK"] is None  # unset, rather than empty


def test_the_cpu_needs_no_card(compose):
    service = compose("compose.cpu.yaml", settings="VLLM_API_KEY=secret")["vllm"]
    assert "devices" not in service and service["build"]["target"] == "cpu"


@pytest.mark.parametrize(
    ("given", "missing"), [("RENDER_GID=9", "a key"), ("VLLM_API_KEY=k", "stat")]
)
def test_what_must_be_filled_in_says_how(compose, given, missing):
    with pytest.raises(ValueError, match=missing):
        compose(settings=f"{EXAMPLE}{given}\n")


def test_two_cards_get_a_server_each(compose):
    first, second = compose(*TWO_CARDS).values()
    assert [s["environment"]["ZE_AFFINITY_MASK"] for s in (first, second)] == ["0", "1"]
    assert published(first) + published(second) == [
        ("127.0.0.1", "8000", 8000),
        ("127.0.0.1", "8001", 8000),
    ]
    assert first["image"] == second["image"] and "build" not in second


def test_the_examples_settings_arrive(compose):
    settings = re.sub(r"^#(?=[A-Z_]+=)", "", FILLED_IN, flags=re.M) + "HF_TOKEN=token\n"
    first, second = compose(*TWO_CARDS, settings=settings.replace("\n", "\r\n")).values()
    assert first["command"] == [SMOL, "--quantization", "sym_int4", "--max-model-len", "8192"]
    assert second["command"] == ["Qwen/Qwen3-4B", "--max-model-len", "8192"]
    assert mounts(first)["/models"]["source"] == "/srv/models"
    assert first["environment"]["HF_TOKEN"] == "token"


def test_an_option_may_hold_json(compose):
    arguments = """ARGS=--additional-config '{"quantize_lm_head": true}'\n"""
    command = compose(settings=FILLED_IN + arguments)["vllm"]["command"]
    assert json.loads(command[-1]) == {"quantize_lm_head": True}


def test_the_examples_quoting_keeps_json_and_a_dollar_sign(compose):
    quoted = [re.search(pattern, EXAMPLE)[0] for pattern in ("VLLM_API_KEY='.*'", "ARGS=.*'")]
    service = compose(settings=FILLED_IN + "\n".join(quoted))["vllm"]
    assert json.loads(service["command"][-1]) == {"sleep_after_minutes": 10}
    assert service["environment"]["VLLM_API_KEY"] == "my$$key"  # as Compose writes a literal $


def test_any_variable_reaches_every_server(compose):
    given = {"HF_HUB_OFFLINE": "1", "HTTPS_PROXY": "http://proxy.example.com", "VLLM_OTHER": "2"}
    settings = FILLED_IN + "".join(f"{name}={value}\n" for name, value in given.items())
    for service in compose(*TWO_CARDS, settings=settings, VLLM_LOGGING_LEVEL="DEBUG").values():
        assert (given | {"VLLM_LOGGING_LEVEL": "DEBUG"}).items() <= service["environment"].items()


def test_the_second_server_can_have_no_options(compose):
    settings = FILLED_IN + "ARGS=--seed 1\n"
    assert compose(*TWO_CARDS, settings=settings)["vllm-2"]["command"] == [SMOL, "--seed", "1"]
    assert compose(*TWO_CARDS, settings=settings + "SECOND_ARGS=")["vllm-2"]["command"] == [SMOL]


def test_the_example_names_every_setting():
    files = "".join(path.read_text() for path in DOCKER.glob("*.yaml"))
    used = {*re.findall(r"\$\{(\w+)", files), *re.findall(r"^ +([A-Z_]+):$", files, re.M)}
    assert used | {"HTTPS_PROXY"} == set(re.findall(r"^#?([A-Z_]+)=", EXAMPLE, re.M))


def test_a_split_model_is_granted_one_capability_and_nothing_else(compose):
    plain, split = compose()["vllm"], compose("compose.yaml", "compose.split.yaml")["vllm"]
    assert {key: value for key, value in split.items() if plain.get(key) != value} == {
        "cap_add": ["SYS_PTRACE"],
        "command": [SMOL, "--tensor-parallel-size", "2"],
    }
