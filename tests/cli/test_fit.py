"""`vllm-arc fit`: what it takes, what it chooses, and that its commands start."""

import json
import shlex
import subprocess
import sys

import pytest
import torch
import transformers
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from tests.support.engines import SMOL, tiny_config
from tests.support.published_shapes import SHAPES, describe
from vllm_arc import cli
from vllm_arc.cli.fit import family, plan
from vllm_arc.cli.fit.planned_card import planning_for
from vllm_arc.config import stored_bits
from vllm_arc.config.memory_footprint import footprint
from vllm_arc.config.ways_to_fit import CACHE_4_BIT, CACHE_8_BIT, Choice
from vllm_arc.device import host_memory, sysfs
from vllm_arc.device.cards import DISCRETE

GIB = 1 << 30
B580 = DISCRETE[0xE20B]
DENSE, HYBRID, LARGE = "Qwen/Qwen3-8B", "Qwen/Qwen3.5-9B", "Qwen/Qwen3.6-27B"
MOE, GPT_OSS = "Qwen/Qwen3.6-35B-A3B", "openai/gpt-oss-20b"


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    """Each published name is a directory here, on a machine with 32 GiB of RAM to spare."""
    for name in SHAPES:
        describe(name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(host_memory, "available", lambda: 32 * GIB)


@pytest.fixture
def fit(capfd):
    def run(model, *arguments, status=0, card=("--card", "b580")):
        capfd.readouterr()
        assert cli.main(["fit", str(model), "--json", *card, *arguments]) == status
        out, err = capfd.readouterr()
        return json.loads(out) if out else err

    return run


def options_of(command):
    return plan.serve_parser().parse_args(shlex.split(command)[2:])


def test_the_figures_of_an_8b_model(fit):
    rows = {row["weights"]: row for row in fit(DENSE)["formats"]}
    assert list(rows) == ["16-bit", "sym_int8", "fp8", "sym_int4"]
    table, layers = 151936 * 4096, 8_190_735_360 - 2 * 151936 * 4096
    assert rows["16-bit"]["tokens_per_second"] == round(456e9 / (2 * (layers + table)))
    int4 = (layers * 4.125 + table * 8.125) / 8
    assert rows["sym_int4"]["tokens_per_second"] == round(456e9 / int4)
    assert not any(rows["16-bit"]["longest_context"].values())
    # The card offers 95%, of which 2% and the desktop's 1.5 GiB stay free. The embedding can go.
    room = 12 * GIB * 0.95 * 0.98 - 1.5 * GIB - GIB - int4
    assert rows["sym_int4"]["longest_context"]["auto"] == room // (144 * 1024 * 256) * 256
    assert rows["sym_int4"]["longest_context"]["fp8"] == 40960


def test_a_step_of_a_moe_model_reads_only_its_chosen_experts(fit):
    (row,) = fit(GPT_OSS, card=("--card", "b60"))["formats"]
    assert row["weight_gib"] == 12.8
    experts, rest = 24 * 4 * 3 * 2880**2 * 4.25 / 8, 2 * (0.64e9 + 201088 * 2880)
    assert row["tokens_per_second"] == pytest.approx(456e9 / (experts + rest), rel=0.01)


@pytest.mark.parametrize(
    ("model", "context", "expected"),
    [
        (DENSE, 8192, {"quantization": "sym_int8", "kv_cache_dtype": "auto"}),
        (DENSE, 20000, {"quantization": "sym_int8", "kv_cache_dtype": CACHE_8_BIT}),
        (DENSE, 32768, {"quantization": "sym_int4", "kv_cache_dtype": "auto"}),
        (HYBRID, 262144, {"kv_cache_dtype": CACHE_8_BIT, "language_model_only": True}),
        (MOE, 32768, {"quantization": "sym_int4", "cpu_offload_gb": 0}),
        (GPT_OSS, 131072, {"quantization": None}),
        (LARGE, 32768, {"quantization": "sym_int4", "additional_config": {}}),
    ],
)
def test_the_context_is_kept_and_every_command_starts(model, context, expected, fit):
    report = fit(model, "--context", str(context))
    options = vars(options_of(report["command"]))
    assert (options["max_model_len"], options["host"]) == (context, "127.0.0.1")
    assert expected.items() <= options.items()
    for way in (report, *report["alternatives"]):
        _, _, name, *arguments = shlex.split(way["command"])
        with planning_for(B580, 1.5):
            config = plan.check_start(name, arguments)
        assert config.model_config.max_model_len == way["context"]
    if model in (MOE, GPT_OSS, LARGE):
        assert "offload" in report["command"] and report["tokens_per_second"] is None
        assert "--tensor-parallel-size 2" in report["alternatives"][-1]["command"]
        assert "offload" not in report["alternatives"][-1]["command"]


@pytest.mark.parametrize(
    ("model", "choice"),
    [
        (DENSE, Choice("sym_int4", CACHE_4_BIT, small_head=True, cards=2)),
        (DENSE, Choice("sym_int8", cards=3, offload_gib=2)),
        (MOE, Choice("sym_int4", CACHE_8_BIT, text_only=True, cards=4, resident_experts=40)),
    ],
)
def test_a_choice_is_sized_as_its_flags_are(model, choice):
    length = ["--max-model-len", "4096", "--no-async-scheduling"]
    with planning_for(DISCRETE[0xE223], 0):
        config = plan.configure(model, length)
        flagged = plan.configure(model, length + choice.flags(config))
        assert footprint(choice.applied_to(config)) == footprint(flagged) != footprint(config)


def test_a_kv_head_is_not_split_among_cards():
    with planning_for(B580, 0):
        config = plan.configure(MOE, ["--max-model-len", "4096"])
        shares = [footprint(Choice(cards=n).applied_to(config)) for n in (1, 2, 4)]
    assert [needs.kv_bytes(2) - needs.kv_bytes(1) for needs in shares] == [20480, 10240, 10240]


def test_whisper_counts_its_encoder_and_the_cache_of_its_output(tmp_path):
    config = transformers.WhisperConfig(
        decoder_layers=2, architectures=["WhisperForConditionalGeneration"]
    )
    config.save_pretrained(tmp_path / "whisper")
    with torch.device("meta"):
        parameters = transformers.WhisperForConditionalGeneration(config).num_parameters()
    with planning_for(B580, 0):
        needs = footprint(plan.configure("whisper", []))
    assert needs.weight_bytes == 2 * parameters
    assert needs.kv_bytes(100) == 2 * 4 * 384 * (100 + 1500)


def test_what_cannot_be_had_fails_and_says_what_can(fit, monkeypatch):
    monkeypatch.setattr(host_memory, "available", lambda: 2 * GIB)
    report = fit(
        DENSE,
        "--context",
        "40k",
        "--",
        "--quantization",
        "sym_int8",
        "--kv-cache-dtype",
        "fp8",
        status=1,
    )
    assert not report["fits"] and 2048 < report["context"] < 40960
    assert options_of(report["command"]).quantization == "sym_int8"
    report = fit(LARGE, status=1)
    assert report["command"] is None and report["alternatives"][0]["remark"] == "with a second card"
    assert "more than the model's 40,960" in fit(DENSE, "--context", "64k", status=1)


def test_without_a_context_a_roomy_card_is_left_to_take_all(fit):
    report = fit(DENSE, card=("--card", "Intel Arc Pro B70"))
    assert report["context"] == 40960 and options_of(report["command"]).max_model_len is None


def test_a_cache_of_a_given_size_bounds_the_context(fit):
    options = ["--kv-cache-memory-bytes", str(GIB), "--kv-cache-dtype", "fp8"]
    command = fit(DENSE, "--", *options, card=("--card", "b70"))["command"]
    assert options_of(command).max_model_len == GIB // (72 * 1024 * 256) * 256


def test_the_drafter_needs_its_weights(fit, tmp_path):
    assert options_of(fit(HYBRID)["command"]).speculative_config["method"] == "mtp"
    index = {"weight_map": {"lm_head.weight": "model.safetensors"}}
    (tmp_path / HYBRID / "model.safetensors.index.json").write_text(json.dumps(index))
    assert options_of(fit(HYBRID)["command"]).speculative_config is None


@pytest.mark.parametrize(
    ("config", "parsers", "drafts"),
    [
        (transformers.Glm4MoeLiteConfig(num_nextn_predict_layers=1), ("glm47", "glm45"), True),
        (tiny_config("nemotron-moe"), ("qwen3_coder", "nemotron_v3"), False),
        (tiny_config("gemma4"), ("gemma4", "gemma4"), False),
    ],
    ids=["glm", "nemotron", "gemma4"],
)
def test_other_families(config, parsers, drafts, fit, tmp_path):
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.save_pretrained(tmp_path / "model")
    options = options_of(fit("model", card=("--card", "b70"))["command"])
    assert (options.tool_call_parser, options.reasoning_parser) == parsers
    assert bool(options.speculative_config) == drafts


THINKS = "{% if add_generation_prompt %}<think>{% endif %}"
STRIPS_THOUGHTS = "{{ x.split('<think>') }}{% if add_generation_prompt %}{% endif %}"


@pytest.mark.parametrize(
    ("template", "parsers"),
    [
        (None, ("hermes", "qwen3")),
        (f"<tool_call>{THINKS}", ("hermes", "qwen3")),
        (f"<tool_call>{STRIPS_THOUGHTS}", ("hermes", "")),
        ("<tool_call><function=f>\n<parameter=p>", ("qwen3_coder", "")),
        ("{{ messages }}", (None, "")),
    ],
)
def test_the_template_decides_the_parsers(template, parsers, fit, tmp_path):
    if template:
        settings = json.dumps({"chat_template": template})
        (tmp_path / DENSE / "tokenizer_config.json").write_text(settings)
    options = options_of(fit(DENSE)["command"])
    assert (options.tool_call_parser, options.reasoning_parser) == parsers
    assert options.enable_auto_tool_choice == bool(parsers[0])


def test_vllm_has_every_parser():
    tools, reasoning = map(set, zip(*family.FAMILIES.values(), strict=True))
    assert tools | set(family.TOOL_MARKS.values()) <= set(ToolParserManager.list_registered())
    assert reasoning - {None} | {"deepseek_r1"} <= set(ReasoningParserManager.list_registered())


def test_a_name_and_options_stay_text_in_a_shell(fit, tmp_path):
    name = describe(DENSE, tmp_path / "my 'models' $(touch x); #1")
    command = fit(name, "--", "--served-model-name", "a b&c")["command"]
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {command}"], text=True)
    assert words.splitlines()[:5] == ["vllm", "serve", name, "--served-model-name", "a b&c"]
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_alone(encoding, fit, tmp_path):
    path = tmp_path / "config (1).json"
    path.write_text((tmp_path / DENSE / "config.json").read_text(), encoding, newline="\r\n")
    alone, whole = fit(path), fit(DENSE)
    assert alone["formats"] == whole["formats"]
    assert alone["command"] == whole["command"].replace(DENSE, "MODEL")


def test_a_config_beside_its_weights_stands_for_the_directory(fit, tmp_path):
    (tmp_path / DENSE / "pytorch_model.bin").touch()
    assert fit(f"{DENSE}/config.json")["model"] == str(tmp_path / DENSE)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("{", "not valid JSON"),
        ("[]", "not hold a JSON object"),
        ('{"bos_token_id": 1}', "has no model_type"),
        ('{"model_type": "qwen3", "hidden_size": "wide"}', "hidden_size"),
        ('{"model_type": "no_such_model"}', "no_such_model"),
    ],
)
def test_a_file_that_is_no_config(content, words, fit, tmp_path):
    (tmp_path / "file.json").write_text(content)
    assert words in fit("file.json", status=1)


def test_the_card_of_this_machine_is_the_default(fit, monkeypatch, capfd):
    gpus = [sysfs.PciGpu("0000:03:00.0", 0x56A0, "i915", None, 8 * GIB)]
    monkeypatch.setattr(sysfs, "intel_gpus", lambda: gpus)
    found = fit("Qwen/Qwen3.5-4B", card=())
    assert found == fit("Qwen/Qwen3.5-4B", card=("--card", "a770", "--memory", "8"))
    gpus.clear()
    for arguments in ([], ["--card", "4090"], ["--card", "b580", "--context", "32,7"]):
        with pytest.raises(SystemExit, match="2"):
            cli.main(["fit", DENSE, *arguments])
    assert "give --card or --memory" in capfd.readouterr().err


INT4 = {"num_bits": 4, "group_size": 32}
GROUPS = {
    "all": {"targets": ["Linear"], "weights": INT4},
    "some": {"targets": ["re:.*down_proj$"], "weights": {"num_bits": 8, "group_size": None}},
}


@pytest.mark.parametrize(
    ("settings", "bits"),
    [
        ({"bits": 4, "group_size": 128, "dynamic": {"-:.*attn.*": {}}}, (16, 4.125, 4.125)),
        (
            {"bits": 4, "group_size": -1, "modules_to_not_convert": ["mlp.gate", "visual"]},
            (4, 4, 4),
        ),
        ({"quant_method": "fp8", "modules_to_not_convert": ["self_attn"]}, (16, 8, 8)),
        ({"config_groups": GROUPS}, (4.5, 4.5, 8)),
        (
            {"config_groups": GROUPS, "ignore": ["model.language_model.layers.1.mlp.gate_proj"]},
            (4.5, 16, 8),
        ),
        ({"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["*attn*"]}}, (16, 4.5, 4.5)),
        ({"quant_algo": "FP8", "ignore": ["model.layers.10*"]}, (8, 8, 8)),
        ({"bits": 4, "extra_config": {"model.layers.1.mlp.down_proj": {"bits": 16}}}, (4, 4, 16)),
    ],
)
def test_the_bits_of_a_quantized_checkpoints_layers(settings, bits):
    layers = "self_attn.q_proj", "mlp.gate_proj", "mlp.down_proj"
    assert tuple(stored_bits.bits_of(settings, f"model.layers.1.{x}") for x in layers) == bits


@pytest.mark.slow
def test_a_hub_name_on_a_machine_with_no_card(monkeypatch):
    monkeypatch.delenv("VLLM_ARC_DEVICE")
    command = [sys.executable, "-m", "vllm_arc.cli", "fit", f"https://huggingface.co/{SMOL}"]
    result = subprocess.run(
        [*command, "--card", "a750"], capture_output=True, text=True, check=True
    )
    assert result.stdout.endswith(f"\n  vllm serve {SMOL} --host 127.0.0.1\n")
    assert "WARNING" not in result.stderr and "estimates" in result.stdout
