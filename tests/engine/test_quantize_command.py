"""`vllm-arc quantize`: what it saves, who loads that, and what a failure leaves."""

import errno
import fcntl
import json
import os
import resource
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.engine.test_loading import eager
from tests.engine.test_moe import PeakMemory
from tests.support.checkpoints import editing
from tests.support.drafts import add_head
from tests.support.engines import generate, random_model, random_prompts, tiny_model
from tests.support.images import tiny_vision_model
from tests.support.marks import cases
from vllm_arc import cli
from vllm_arc.cli.quantize import convert
from vllm_arc.device import current_device
from vllm_arc.ops import quantize, reference

pytestmark = pytest.mark.usefixtures("main_device")


def run(source, out, *options):
    return cli.main(["quantize", str(source), str(out), *options])


def tensors_in(directory):
    return {n: t for path in directory.glob("*.safetensors") for n, t in load_file(path).items()}


def with_stacked_experts(directory):
    """As Qwen3.5's own checkpoints have them."""
    model = tiny_model("qwen3.5-moe", directory)
    model.save_pretrained(directory, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in tensors_in(directory)
    return model


def with_mtp_layer(directory):
    model = tiny_model("qwen3.5-moe", directory, mtp_num_hidden_layers=1)
    add_head(model, directory)
    return model


def tiny(family, **changes):
    return lambda directory: tiny_model(family, directory, **changes)


WIDE = {"hidden_size": 256, "intermediate_size": 384}
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
# The model's writer, the scheme and the engines' options. The tiny models' rows of 192 and 448 take
# other groups than those of 384.
KINDS = {
    "llama": (tiny("llama"), "sym_int4", {}),
    "hybrid with stacked experts": (with_stacked_experts, "sym_int4", {}),
    "int8, tied and with biases": (tiny("qwen2"), "sym_int8", {}),
    "fp8": (tiny("qwen3", **WIDE), "fp8", {}),
    "int4 head": (tiny("qwen3"), "sym_int4", {"additional_config": {"quantize_lm_head": True}}),
    "gemma3": (tiny("gemma3"), "sym_int4", {"dtype": "bfloat16"}),
    "dense gemma4": (tiny("gemma4", enable_moe_block=False, num_experts=None), "sym_int4", {}),
    "experts one by one": (tiny("qwen3-moe", **WIDE), "sym_int8", {}),
    "qwen3-next": (tiny("qwen3-next"), "sym_int4", {}),
    "mla": (tiny("deepseek-v3", **WIDE, moe_intermediate_size=128, v_head_dim=64), "sym_int4", {}),
    "vision": (lambda directory: tiny_vision_model("qwen3.5", directory)[0], "sym_int4", {}),
    "mamba-2": (tiny("nemotron-h"), "sym_int4", {}),
    "ungated experts": (tiny("nemotron-moe", moe_intermediate_size=448), "sym_int4", {}),
    "mtp": (with_mtp_layer, "sym_int4", MTP),
}


def scores(directory, **options):
    is_multimodal = "vision_config" in (directory / "config.json").read_text()
    with eager(directory, skip_tokenizer_init=not is_multimodal, **options) as llm:
        outputs = generate(llm, random_prompts(40), max_tokens=6, logprobs=3, prompt_logprobs=3)
    steps = [*outputs[0].prompt_logprobs[1:], *outputs[0].outputs[0].logprobs]
    return [{token: one.logprob for token, one in step.items()} for step in steps]


def assert_transformers_has_our_weights(model, out, scheme):
    """Each matrix is either the original, or what our quantizer makes of it."""
    theirs, report = type(model).from_pretrained(out, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    assert not [name for name in report["unexpected_keys"] if "mtp" not in name]
    theirs(torch.tensor(random_prompts(4)))  # the first pass unpacks the weights
    dtype = getattr(torch, json.loads((out / "config.json").read_text())["dtype"])
    unpacked, changed = theirs.state_dict(), 0
    for name, original in model.named_parameters():
        if not torch.equal(unpacked[name], original):
            rows = original.data.flatten(0, -2).to(current_device().torch_device, dtype)
            ours = reference.dequantize(quantize.SCHEMES[scheme](rows)).cpu()
            # Transformers multiplies an expert's codes and scales in 16 bits.
            torch.testing.assert_close(
                unpacked[name].flatten(0, -2).float(), ours, rtol=torch.finfo(dtype).eps, atol=1e-7
            )
            assert "visual" not in name and "lm_head" not in name
            changed += original.numel()
    assert changed > 0.5 * sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("kind", cases(KINDS, slow_ones=list(KINDS)[2:]))
def test_it_serves_as_if_quantized_while_loading(kind, tmp_path, monkeypatch):
    write, scheme, options = KINDS[kind]
    source, out = tmp_path / "source", tmp_path / "out"
    model = write(source)
    monkeypatch.setattr(convert, "SHARD_BYTES", 200_000)
    assert run(source, out, "--scheme", scheme, "--dtype", options.get("dtype", "float16")) == 0
    assert len(list(out.glob("model-0000?-of-*.safetensors"))) > 2
    assert_transformers_has_our_weights(model, out, scheme)
    assert scores(out, **options) == scores(source, quantization=scheme, **options)


@pytest.mark.slow
def test_experts_with_two_sizes_of_group_keep_their_values(tmp_path):
    """Only the order of their sums changes."""
    model = tiny_model("nemotron-moe", tmp_path / "source", moe_intermediate_size=256)
    assert run(tmp_path / "source", tmp_path / "out", "--dtype", "float16") == 0
    assert_transformers_has_our_weights(model, tmp_path / "out", "sym_int4")
    expected = scores(tmp_path / "source", quantization="sym_int4")
    assert scores(tmp_path / "out") == [pytest.approx(step, abs=0.005) for step in expected]


@pytest.fixture
def source(tmp_path):
    tiny_model("qwen3", tmp_path / "source", **WIDE)
    return tmp_path / "source"


def test_other_files_are_kept_and_other_weights_are_not(source, tmp_path, capsys):
    for name in ("LICENSE", "1_Pooling/config.json", "consolidated.safetensors", "onnx/model.onnx"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("{}")
    out = tmp_path / "it's new"
    assert run(source, out, "--json") == 0
    files = {str(path.relative_to(out)) for path in out.rglob("*.*")} - {"generation_config.json"}
    assert files == {"config.json", "model.safetensors", "1_Pooling/config.json"}
    assert (out / "model.safetensors").stat().st_mode == (out / "LICENSE").stat().st_mode
    report = json.loads(capsys.readouterr().out)
    assert report["quantized_matrices"] == 2 * 7
    assert report["bytes"] == sum(tensor.nbytes for tensor in tensors_in(out).values())
    # This way of loading takes one scheme for all layers.
    at_once = transformers.CompressedTensorsConfig(dequantize=True)
    models = [
        transformers.AutoModelForCausalLM.from_pretrained(out, **options)
        for options in ({}, {"quantization_config": at_once})
    ]
    assert torch.equal(*(model(torch.tensor(random_prompts(9))).logits for model in models))


def test_memory_does_not_grow_with_the_layers(tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "SHARD_BYTES", 100_000)
    write, peaks = convert._write_weights, []

    def watched(*arguments):
        with PeakMemory(least=0) as memory:
            size = write(*arguments)
        peaks.append(memory.peak)
        return size

    monkeypatch.setattr(convert, "_write_weights", watched)
    for layers in (2, 8):
        tiny_model("qwen3", tmp_path / str(layers), num_hidden_layers=layers, **WIDE)
        assert run(tmp_path / str(layers), tmp_path / f"out{layers}") == 0
    assert 0 < peaks[1] <= peaks[0] + 100_000


def damaged(change):
    def write(directory):
        tiny_model("qwen3", directory)
        config = (directory / "config.json").read_text()
        with editing(directory) as tensors:
            change(tensors, "model.layers.1.mlp.up_proj.weight")
        (directory / "config.json").write_text(config)

    return write


def truncated(directory):
    tiny_model("qwen3", directory)
    os.truncate(directory / "model.safetensors", 100_000)


def quantized(directory):
    tiny_model("qwen3", directory)
    with editing(directory, quant_method="fp8"):
        pass


def gpt2(directory):
    random_model(
        transformers.GPT2Config(n_layer=1, n_embd=128, n_head=2, vocab_size=512), directory
    )


REFUSED = {
    "gpt-oss": (tiny("gpt-oss"), [], "cannot save a GptOssForCausalLM, because"),
    "gemma4": (tiny("gemma4"), [], "Gemma4ForCausalLM, because Transformers could not load its"),
    "gpt2": (gpt2, [], "GPT2LMHeadModel, because it rearranges"),
    "odd rows": (tiny("qwen3", intermediate_size=88), [], "rows of 88, which groups of 32"),
    "fp8 experts": (tiny("qwen3-moe", **WIDE), ["--scheme", "fp8"], "Use --scheme sym_int8"),
    "quantized": (quantized, [], "quantized already"),
    "truncated": (truncated, [], "model.safetensors is truncated"),
    "missing": (damaged(dict.pop), [], "lacks its weights of up_proj"),
    "misshapen": (damaged(lambda t, n: t.update({n: t[n][:64]})), [], "the config implies"),
    "nan": (damaged(lambda t, n: t[n][3, 5].fill_(torch.nan)), [], "up_proj cannot be quantized"),
    "empty": (lambda directory: directory.mkdir(), [], "has no config.json"),
}


@pytest.mark.parametrize("kind", cases(REFUSED, slow_ones=["gemma4", "gpt2"]))
def test_a_refusal_names_its_cause_and_leaves_nothing(kind, tmp_path, capsys):
    write, options, words = REFUSED[kind]
    write(tmp_path / "source")
    assert run(tmp_path / "source", tmp_path / "out", *options) == 1
    assert words in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["source"]


def test_nothing_is_overwritten(source, tmp_path, capsys, monkeypatch):
    before = tensors_in(source)
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to("nowhere")
    for out in (source, tmp_path / "file", tmp_path / "link"):
        assert run(source, out) == 1 and "exists already" in capsys.readouterr().err
    assert (tmp_path / "file").read_text() == "mine" and tensors_in(source).keys() == before.keys()

    monkeypatch.setattr(convert, "_check_disk", lambda *_: (tmp_path / "late").write_text("mine"))
    assert run(source, tmp_path / "late") == 1 and (tmp_path / "late").read_text() == "mine"
    assert sorted(os.listdir(tmp_path)) == ["file", "late", "link", "source"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_nothing(number, source, tmp_path, monkeypatch):
    save = convert.save_file

    def save_and_stop(*arguments, **options):
        save(*arguments, **options)
        assert not (tmp_path / "out").exists()
        assert signal.getsignal(number) is signal.default_int_handler
        signal.raise_signal(number)

    monkeypatch.setattr(convert, "save_file", save_and_stop)
    before = signal.signal(
        number, signal.SIG_DFL if number == signal.SIGTERM else signal.default_int_handler
    )
    try:
        assert run(source, tmp_path / "out") == 130
    finally:
        signal.signal(number, before)
    assert os.listdir(tmp_path) == ["source"]


def test_what_a_killed_run_left_is_removed_but_a_running_one_is_not(source, tmp_path, capsys):
    left = tmp_path / ".out.vllm-arc-unfinished" / "content"
    left.mkdir(parents=True)
    (left / "7").write_text("half a shard")
    fcntl.flock(lock := os.open(left.parent, os.O_RDONLY), fcntl.LOCK_EX)
    assert run(source, tmp_path / "out") == 1 and "Another process" in capsys.readouterr().err
    assert (left / "7").exists()
    os.close(lock)
    assert run(source, tmp_path / "out") == 0
    assert sorted(os.listdir(tmp_path)) == ["out", "source"] and not (tmp_path / "out/7").exists()


def test_a_full_disk_leaves_nothing(source, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        assert run(source, tmp_path / "out") == 1 and "GiB free" in capsys.readouterr().err

    # A limit on a file's size makes a write fail halfway, as a disk that fills up does.
    save, limits = convert.save_file, resource.getrlimit(resource.RLIMIT_FSIZE)

    def save_within_a_limit(*arguments, **options):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            save(*arguments, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(convert, "save_file", save_within_a_limit)
    assert run(source, tmp_path / "out") == 1
    assert os.strerror(errno.EFBIG) in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["source"]
