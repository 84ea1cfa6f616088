"""The self-test at a first start, and the commands that a user runs next."""

import array
import contextlib
import csv
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from tests.support import devices
from tests.support.checkpoints import compressed
from tests.support.engines import (
    engine,
    model_runner,
    quantized_like_the_engine,
    random_prompts,
    tiny_model,
)
from tests.support.parity import assert_parity
from vllm_arc import cli, device, envs
from vllm_arc.device import current_device, watchdog
from vllm_arc.device.manifest import SHIPPED_KERNELS
from vllm_arc.ops import quantize
from vllm_arc.selftest import checks, startup_gate

pytestmark = pytest.mark.usefixtures("main_device")
on_the_cpu = pytest.mark.skipif(devices.REHEARSING, reason="it needs the SYCL CPU device")


@pytest.fixture
def new_user(tmp_path, monkeypatch):
    """Nothing has been self-tested yet. Gives the checks that then run, and the logged errors."""
    ran, errors, run = [], [], checks.run
    (compiled := envs.cache_directory() / "cpu-kernels").mkdir(parents=True, exist_ok=True)
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / compiled.name).symlink_to(compiled)
    monkeypatch.setattr(envs, "cache_directory", lambda: tmp_path / "cache")
    monkeypatch.setattr(checks, "run", lambda check: ran.append(check.name) or run(check))
    monkeypatch.setattr(
        startup_gate.logger, "error", lambda text, *values: errors.append(text % values)
    )
    return ran, errors


def test_it_runs_once_per_card_driver_and_version(new_user, main_device, monkeypatch):
    ran, _ = new_user
    counts = []
    for change in (None, None, "driver", "version"):
        if change == "driver":
            monkeypatch.setattr(type(main_device), "driver", "newer")
        if change == "version":
            monkeypatch.setattr("importlib.metadata.version", lambda name: "99")
        ran.clear()
        startup_gate.admit(torch.float16, 64)
        counts.append(len(ran))
    assert counts[0] == counts[2] == counts[3] > 8 and counts[1] == 0


def test_bf16_is_refused_where_torchs_matmul_is_wrong(new_user, main_device, monkeypatch):
    def summed_in_16_bits(x, weight, bias, out=None):
        total = bias.expand(len(x), -1)
        for column in range(x.shape[1]):
            total = total + x[:, column, None] * weight[:, column]
        return total

    matmul = main_device.matmul
    monkeypatch.setattr(
        main_device,
        "matmul",
        lambda x, *rest: (summed_in_16_bits if x.dtype == torch.bfloat16 else matmul)(x, *rest),
    )
    with pytest.raises(
        device.DeviceError, match=r"in bfloat16.*torch's matrix product.*--dtype float16"
    ):
        startup_gate.admit(torch.bfloat16, 64)
    startup_gate.admit(torch.float16, 64)


def doubled_ones(module):
    """The int4 GEMV sums its inputs by multiplying them with ones."""
    words, at = array.array("I", module.read_bytes()), 5
    while at < len(words):
        if words[at] == 4 << 16 | 43:  # OpConstant, of one word
            words[at + 3] = {0x3C00: 0x4000, 0x3C003C00: 0x40004000}.get(
                words[at + 3], words[at + 3]
            )
        at += words[at] >> 16
    assert words.tobytes() != module.read_bytes()
    return words.tobytes()


def another_kernel(module):
    return module.with_name("positions.spv").read_bytes()


@pytest.mark.slow
@on_the_cpu
@pytest.mark.parametrize(
    ("damage", "reported"),
    [(doubled_ones, "times the tolerance"), (another_kernel, "could not build")],
)
def test_a_wrong_module_among_the_xmx_kernels(
    damage, reported, new_user, tmp_path, request, capsys
):
    from tools.simulator.device import SimulatedDevice

    name = "gemv_int4_f16_g128_1"
    shutil.copytree(SHIPPED_KERNELS / "xe2", tmp_path / "kernels" / "xe2")
    module = tmp_path / "kernels" / "xe2" / f"{name}.spv"
    module.write_bytes(damage(module))
    request.addfinalizer((stack := contextlib.ExitStack()).close)
    stack.enter_context(SimulatedDevice("b580", "xe2", tmp_path / "kernels").in_use())

    if damage is another_kernel:
        startup_gate.admit(torch.float16, 64)
    else:
        assert cli.main(["selftest", "--quick", "--dtype", "float16"]) == 1
        assert "| gemm | int4 in groups of 128, 1 rows, f16 |" in capsys.readouterr().out
        oracle = quantized_like_the_engine(
            tiny_model("qwen3", tmp_path, hidden_size=256), "sym_int4"
        )
        with engine(tmp_path, dtype="float16", quantization="sym_int4", enforce_eager=True) as llm:
            assert_parity(llm, oracle, random_prompts(3), new_tokens=4)
    assert current_device().manifest.target == "generic"
    (message,) = new_user[1]
    assert "FALLING BACK" in message and "int4 in groups of 128" in message and reported in message


def adding_in_place_of_multiplying(module):
    words, at = array.array("I", module.read_bytes()), 5
    while at < len(words):
        if words[at] & 0xFFFF == 133:  # OpFMul becomes OpFAdd
            words[at] -= 4
        at += words[at] >> 16
    assert words.tobytes() != module.read_bytes()
    return words.tobytes()


@on_the_cpu
@pytest.mark.parametrize(
    ("name", "check"),
    [
        ("gemv_fp8_f16_g128_16", "fp8 in groups of 128, 16 rows"),
        ("dequantize_fp8_f16", "fp8 in groups of 128, 513 rows"),
    ],
)
def test_a_wrong_module_that_only_this_checkpoint_launches(name, check, new_user, tmp_path):
    from tools.simulator.device import SimulatedDevice

    shutil.copytree(SHIPPED_KERNELS / "xe2", tmp_path / "kernels" / "xe2")
    module = tmp_path / "kernels" / "xe2" / f"{name}.spv"
    module.write_bytes(adding_in_place_of_multiplying(module))
    oracle = tiny_model("qwen3", tmp_path, hidden_size=256, intermediate_size=256)
    compressed(oracle, tmp_path, "FP8_DYNAMIC")
    with (
        SimulatedDevice("b580", "xe2", tmp_path / "kernels").in_use(),
        engine(tmp_path, dtype="float16", enforce_eager=True) as llm,
    ):
        assert current_device().manifest.target == "generic"
        for length in (12, 140):
            assert_parity(llm, oracle, random_prompts(length), new_tokens=2)
    (message,) = new_user[1]
    assert "FALLING BACK" in message and check in message


def test_each_block_of_weights_has_a_deadline_but_reading_it_has_none(tmp_path, monkeypatch):
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    watched, seen, read = [], set(), DefaultModelLoader._get_weights_iterator

    @contextlib.contextmanager
    def deadline(what, steps=1):
        watched.append(what)
        yield
        watched.pop()

    def weights_iterator(*arguments):
        seen.add(("read", *watched))  # this is where they are downloaded
        return (seen.add(("read", *watched)) or weight for weight in read(*arguments))

    def sym_int4(weight, quantize=quantize.SCHEMES["sym_int4"]):
        seen.add(("quantized", *watched))
        return quantize(weight)

    monkeypatch.setenv("VLLM_ARC_SELFTEST", "off")
    monkeypatch.setattr(watchdog, "deadline", deadline)
    monkeypatch.setattr(DefaultModelLoader, "_get_weights_iterator", weights_iterator)
    monkeypatch.setitem(quantize.SCHEMES, "sym_int4", sym_int4)
    tiny_model("qwen3", tmp_path)
    with engine(tmp_path, dtype="float16", quantization="sym_int4", enforce_eager=True):
        assert seen == {("read",), ("quantized", "loading weights")} and not watched


def test_the_kv_cache_is_split_although_the_device_reports_no_limit(tmp_path, main_device):
    tiny_model("qwen3", tmp_path)
    assert main_device.largest_allocation is None
    with engine(tmp_path, dtype="float16", enforce_eager=True) as llm:
        sizes = [cache.untyped_storage().nbytes() for cache in model_runner(llm).kv_caches]
    assert sizes == [32 << 20] * 2


def test_the_selftest_command(new_user, capsys):
    assert cli.main(["selftest", "--quick", "--dtype", "float16", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["passed"] and report["driver"] and report["card"] == current_device().card.name
    assert {check["family"] for check in report["checks"]} == {
        "torch",
        "attention",
        "gemm",
        "fused",
        "runner",
    }


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(
    tmp_path, main_device, monkeypatch
):
    tiny_model("qwen3", tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"never opened")
    monkeypatch.setattr(main_device, "free_memory", lambda: 1 << 20)
    with pytest.raises(ValueError, match="does not fit on"), engine(tmp_path, dtype="float16"):
        pass


def test_the_bench_command(tmp_path, capfd):
    from vllm.distributed import cleanup_dist_env_and_memory

    tiny_model("qwen3", tmp_path)
    command = ["bench", str(tmp_path), "--pairs", "8-4", "40-6", "--batch", "2", "--rounds", "1"]
    options = ["--", "--dtype", "float16", "--skip-tokenizer-init"]
    capfd.readouterr()
    assert cli.main([*command, "--json", "--csv", str(tmp_path / "table.csv"), *options]) == 0
    cleanup_dist_env_and_memory()
    output = capfd.readouterr().out
    rows = json.loads(output[output.index('{\n  "model"') :])["rows"]
    assert [(row["input_tokens"], row["output_tokens"]) for row in rows] == [(8, 4), (40, 6)]
    for row, stored in zip(
        rows, csv.DictReader((tmp_path / "table.csv").read_text().splitlines()), strict=True
    ):
        assert {name: float(stored[name]) for name in row} == row
        assert row["tokens_per_second"] == pytest.approx(2000 / row["next_token_ms"], rel=0.05)
        assert row["first_token_ms"] > 0 < row["peak_memory_gib"]

    assert cli.main([*command, *options, "--max-model-len", "16"]) == 1
    assert "needs --max-model-len 46" in capfd.readouterr().err
    for wrong in (
        ["--pairs", "32"],
        ["--pairs", "8-1"],
        ["--batch", "0"],
        ["--csv", str(tmp_path / "a" / "b")],
    ):
        with pytest.raises(SystemExit, match="2"):
            cli.main([*command, *wrong])


@pytest.mark.slow
@on_the_cpu
def test_an_unguarded_script_on_stdin_with_two_engines(tmp_path):
    tiny_model("qwen3", tmp_path)
    script = f"""
from vllm import LLM, SamplingParams
from vllm_arc import device
from vllm_arc.device import current_device
current_device().card  # starts the runtime, which would not survive a fork
for _ in range(2):
    llm = LLM({str(tmp_path)!r}, skip_tokenizer_init=True, dtype="float16", max_model_len=64)
    greedy = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
    (output,) = llm.generate({{"prompt_token_ids": [5]}}, greedy)
    print("REPLY", *output.outputs[0].token_ids)
"""
    # What vllm-arc sets by default is left for it to set.
    environment = {k: v for k, v in os.environ.items() if "MULTIPROC" not in k}
    result = subprocess.run(
        [sys.executable, "-"],
        input=script,
        env=environment,
        capture_output=True,
        text=True,
        check=True,
    )
    first, second = re.findall(r"REPLY (\d+ \d+ \d+)", result.stdout)
    assert first == second
