"""Which exceptions count as refusals, how they are worded, and which lines of the log change."""

import logging
import socket
import sys
import time
from types import SimpleNamespace

import pydantic
import pytest
import torch
from huggingface_hub import snapshot_download
from vllm import EngineArgs
from vllm.entrypoints.launchers.launcher import create_server_socket
from vllm.platforms import current_platform

from tests.support.engines import SMOL, tiny_config
from vllm_arc.config import sizing
from vllm_arc.ops import activation
from vllm_arc.patches import failed_start, refusals
from vllm_arc.utils import progress


def raised(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except Exception as error:
        return error
    pytest.fail("nothing was raised")


@pytest.fixture
def configure(tmp_path):
    config = tiny_config("qwen3")
    config.architectures = ["Qwen3ForCausalLM"]
    config.save_pretrained(tmp_path)

    def create(model=str(tmp_path), **options):
        return EngineArgs(model, skip_tokenizer_init=True, **options).create_engine_config()

    return create


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"quantization": "bitsandbytes"}, "vllm-arc does not serve"),
        ({"additional_config": {"quantize_lm_head": "maybe"}}, "quantize_lm_head"),
        ({"max_model_len": 100_000}, "Lower --max-model-len"),
        ({"gpu_memory_utilization": 2}, "gpu_memory_utilization is 2"),
        ({"tensor_parallel_size": 5}, "must be divisible"),
        ({"hf_overrides": {"architectures": ["NoSuchModel"]}, "model_impl": "vllm"}, "models.md"),
        ({"model": "/no/such/directory"}, "/no/such/directory"),
    ],
)
def test_a_refused_configuration_takes_a_few_lines(configure, options, words):
    error = raised(configure, **options)
    assert isinstance(error, ValueError | OSError)
    message = refusals.message_of(error)
    assert words in message and len(message) < 700
    assert not any(word in message for word in ("CUDA", "pydantic", "ArgsKwargs"))


def test_a_program_ends_with_its_refusal_or_with_its_traceback(configure, monkeypatch, capfd):
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    failed_start.print_refusals_last.__wrapped__()

    def printed(error):
        capfd.readouterr()
        sys.excepthook(type(error), error, error.__traceback__)
        return capfd.readouterr().err.strip()

    refusal = raised(configure, quantization="bitsandbytes")
    assert printed(refusal) == f"Error: {refusal}"
    # Outside a start, the line of the user's program matters.
    assert "Traceback" in printed(raised(current_platform.check_if_supports_dtype, torch.int8))
    with monkeypatch.context() as patch:
        patch.setattr(failed_start.logger, "isEnabledFor", lambda level: True)
        assert "Traceback" in (text := printed(refusal)) and text.endswith(f"Error: {refusal}")
    with monkeypatch.context() as patch:
        patch.setattr(sizing, "_BATCHES", [(1, 2)])  # a ValueError in our code, but of no `raise`
        assert "Traceback" in printed(raised(configure))
    monkeypatch.setattr(sizing, "fit_defaults", lambda *_: int("a bug"))
    bug = raised(configure)
    assert isinstance(bug, pydantic.ValidationError) and "Traceback" in printed(bug)


def test_an_ops_own_check_is_a_bug():
    error = raised(activation.gated_activation, torch.zeros(2, 7).half(), "silu")
    assert isinstance(error, ValueError) and refusals.message_of(error) is None


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as ours:
        error = raised(create_server_socket, ours.getsockname(), reuse_port=False)
    assert "another --port" in refusals.message_of(error)


def test_a_model_that_is_not_cached_while_offline(configure, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    error = raised(configure, "nobody/nothing")
    assert "HF_HUB_OFFLINE" in refusals.message_of(error)


@pytest.mark.parametrize(
    ("options", "ways"),
    [
        ({"num_gpu_blocks_override": 2}, ["--num-gpu-blocks-override"]),
        ({"kv_cache_memory_bytes": 9}, ["--kv-cache-memory-bytes", "--kv-cache-dtype"]),
        (
            {"gpu_memory_utilization": 0.5, "kv_cache_dtype": "fp8"},
            ["--max-num-batched-tokens", "--gpu-memory-utilization", "--quantization"],
        ),
        (
            {"gpu_memory_utilization": 0.98, "quantization": "sym_int4"},
            ["--max-num-batched-tokens", "--kv-cache-dtype"],
        ),
    ],
)
def test_the_advice_for_a_small_cache_names_what_would_help(configure, options, ways):
    from vllm.v1.core import kv_cache_planning

    check = kv_cache_planning._check_enough_kv_cache_memory
    message = refusals.message_of(raised(check, None, configure(**options), [], 0))
    assert [word.rstrip(",.") for word in message.split() if word.startswith("--")] == ways


@pytest.fixture
def records(monkeypatch):
    found = []
    handler = SimpleNamespace(level=0, handle=found.append)
    monkeypatch.setattr(logging.getLogger("vllm"), "handlers", [handler])
    return found


@pytest.mark.parametrize(
    ("stored", "stays"), [(torch.float32, False), (torch.int8, True), (torch.float8_e4m3fn, True)]
)
def test_only_a_conversion_between_wide_floats_is_no_warning(records, stored, stays):
    from vllm.model_executor.models.utils import AutoWeightsLoader

    layer = torch.nn.Linear(2, 2, bias=False, dtype=torch.float16)
    AutoWeightsLoader(layer).load_weights([("weight", torch.zeros(2, 2, dtype=stored))])
    assert [record.levelname for record in records] == ["WARNING"] * stays


def test_a_long_wait_is_repeated_until_it_ends(records, monkeypatch):
    monkeypatch.setattr(progress, "REMINDER_SECONDS", 0.001)
    with pytest.raises(KeyError), progress.waiting("Tracing"):
        deadline = time.monotonic() + 60
        while len(records) < 2 and time.monotonic() < deadline:
            time.sleep(0.001)
        raise KeyError
    count = len(records)
    time.sleep(0.02)
    first, second, *_ = (record.getMessage() for record in records)
    assert first == "Tracing" and second.endswith(" s so far") and len(records) == count


def test_a_download_has_a_bar_and_a_cached_model_none(tmp_path, capfd):
    options = {"allow_patterns": "merges.txt", "tqdm_class": progress.DownloadBar}
    snapshot_download(SMOL, cache_dir=tmp_path, **options)
    assert "Downloading: 100%" in capfd.readouterr().err
    snapshot_download(SMOL, cache_dir=tmp_path, **options)
    assert capfd.readouterr().err == ""
