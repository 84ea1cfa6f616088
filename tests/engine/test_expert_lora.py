"""LoRA on mixtures of experts, against Transformers with each adapter merged."""

from functools import partial
from zlib import crc32

import pytest
import torch
import transformers
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from tests.support import adapters
from tests.support.checkpoints import gpt_oss_mxfp4, with_separate_experts
from tests.support.engines import (
    engine,
    model_runner,
    quantized_like_the_engine,
    random_model,
    random_prompts,
    tiny_config,
    tiny_model,
)
from tests.support.parity import FP16_ERROR, Reply, assert_close_in_fp16, errors
from vllm_arc.worker.graphs.step_graphs import StepGraphs

pytestmark = pytest.mark.usefixtures("main_device")

STACKED = "experts.gate_up_proj", "experts.down_proj"
OPTIONS = {"dtype": "float16", "enable_lora": True, "enable_prefix_caching": False}


def base_model(family, directory, quantization=None):
    model = tiny_model(family, directory)
    if quantization == "mxfp4":
        gpt_oss_mxfp4(model, directory)
    elif quantization:
        quantize = partial(quantized_like_the_engine, scheme=quantization)
        model = with_separate_experts(lambda tree, _: quantize(tree), model, directory)
    return model


def assert_each_matches(llm, oracles, lengths=(5, 70, 9, 3, 20)):
    """`oracles` has the merged model for each adapter's directory, and the base for None."""
    requests = [
        path and LoRARequest(path.name, 1 + crc32(path.name.encode()) % 9999, str(path))
        for path in oracles
    ]
    outputs = llm.generate(
        [{"prompt_token_ids": prompt} for prompt in random_prompts(*lengths[: len(oracles)])],
        SamplingParams(temperature=0, max_tokens=8, logprobs=5, prompt_logprobs=5, ignore_eos=True),
        lora_request=requests,
        use_tqdm=False,
    )
    for (path, oracle), output in zip(oracles.items(), outputs, strict=True):
        assert_close_in_fp16(replies := [Reply.of(output, 8)], oracle)
        assert path is None or errors(replies, oracles[None]).mean > 2 * FP16_ERROR


def three_adapters(base, directory):
    paths = [directory / name for name in ("everything", "one-parameter", "each")]
    doubled = {"rank_pattern": {"gate_up_proj": 8}, "alpha_pattern": {"gate_up_proj": 16}}
    modules, stacked = "all-linear", STACKED
    if base.config.model_type == "nemotron_h":  # ungated, and PEFT refuses a Mamba layer's out_proj
        modules, stacked = r".*(in|q|up|down)_proj", ("experts.up_proj", STACKED[1])
    oracles = {
        None: base,
        paths[0]: adapters.by_peft(base, paths[0], modules, stacked),
        paths[1]: adapters.by_peft(base, paths[1], (), stacked[:1], **doubled),
    }
    if base.config.model_type in ("gpt_oss", "nemotron_h"):
        return oracles | {paths[2]: adapters.by_peft(base, paths[2], (), STACKED[1:])}
    return oracles | {paths[2]: adapters.for_each_expert(base, paths[2])}


@pytest.fixture(scope="class")
def served(main_device, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    oracles = three_adapters(base_model("qwen3.5-moe", directory, "sym_int4"), directory)
    with engine(directory, quantization="sym_int4", max_loras=3, **OPTIONS) as llm:
        yield llm, oracles, directory


class TestOneEngine:
    def test_several_adapters_and_the_base_in_one_batch(self, served):
        llm, oracles, _ = served
        runner = model_runner(llm)
        assert runner.fusion_report.problem is None and runner.cudagraph_manager.kind
        assert any("int4 experts with LoRA x3" in line for line in runner.kernel_report.lines())
        assert_each_matches(llm, oracles)

    def test_an_adapter_of_an_older_peft(self, served):
        llm, oracles, directory = served

        def exchange_a_and_b(tensors):
            for name in [name for name in tensors if ".experts." in name and "lora_A" in name]:
                a, b = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
                tensors[name] = b.unflatten(1, (-1, 8)).permute(2, 1, 0).flatten(0, 1)
                tensors[other] = a.unflatten(0, (8, -1)).permute(2, 1, 0).flatten(1)

        path = adapters.edited(directory / "everything", directory / "old", exchange_a_and_b)
        assert_each_matches(llm, {None: oracles[None], path: oracles[directory / "everything"]})

    def test_a_bad_adapter_is_refused_and_changes_nothing(self, served):
        llm, oracles, directory = served
        layer = f"{adapters.PREFIX}model.layers.1.mlp.experts"
        stacked, single = f"{layer}.lora_B.weight", f"{layer}.2.up_proj.lora_B.weight"

        def move(old, new):
            return lambda t: t.update({n.replace(old, new): t.pop(n) for n in list(t) if old in n})

        faults = [
            ("everything", lambda t: t[stacked][0].fill_(7e4), "not all finite"),
            ("each", lambda t: t[single][0].fill_(torch.nan), "not all finite"),
            ("everything", lambda t: t.update({stacked: t[stacked][:-8]}), "does not fit"),
            ("each", lambda t: t.update({single: t[single][:-8]}), r"2\.up_proj is .*does not fit"),
            ("each", lambda t: t.pop(single), "lacks its lora_B"),
            ("each", move("layers.1.", "layers.7."), "has no model.layers.7"),
            ("each", move("experts.2.", "experts.8."), "experts.8"),
        ]
        for number, (source, change, cause) in enumerate(faults, 20000):
            path = adapters.edited(directory / source, directory / str(number), change)
            with pytest.raises(ValueError, match=cause):
                llm.llm_engine.add_lora(LoRARequest(path.name, number, str(path)))
        assert_each_matches(llm, dict(list(oracles.items())[:2]))

    @pytest.mark.slow
    def test_eager_steps(self, served, monkeypatch):
        llm, oracles, _ = served
        monkeypatch.setattr(model_runner(llm), "cudagraph_manager", StepGraphs())
        assert_each_matches(llm, oracles)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "quantization", "options"),
    [
        ("qwen3-moe", None, {"additional_config": {"offload_expert_layers": "all"}}),
        ("qwen2-moe", None, {}),
        ("gpt-oss", "mxfp4", {}),
        ("gemma4", None, {}),
        ("deepseek-v3", None, {}),
        ("nemotron-moe", None, {}),
    ],
)
def test_other_mixtures(family, quantization, options, tmp_path):
    """Three adapters take turns in two slots."""
    oracles = three_adapters(base_model(family, tmp_path, quantization), tmp_path)
    with engine(tmp_path, max_loras=2, **OPTIONS | options) as llm:
        runner = model_runner(llm)
        assert runner.fusion_report.problem is None and runner.cudagraph_manager.kind
        assert_each_matches(llm, oracles)


@pytest.mark.slow
def test_a_model_with_a_vision_tower(tmp_path):
    """Its layers have other names in vLLM, and adapters name them with or without the tower."""
    vision = {"depth": 1, "hidden_size": 64, "num_heads": 2, "out_hidden_size": 256}
    text = tiny_config("qwen3.5-moe").to_dict()
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=vision)
    base = random_model(config, tmp_path, transformers.AutoModelForImageTextToText)
    whole, modules = tmp_path / "whole", r".*language_model.*_proj"
    oracles = {None: base, whole: adapters.by_peft(base, whole, modules, STACKED)}
    each = adapters.for_each_expert(base, tmp_path / "each")

    def without_the_tower(tensors):
        tensors |= {n.replace(".language_model", ""): tensors.pop(n) for n in list(tensors)}

    oracles[adapters.edited(tmp_path / "each", tmp_path / "text", without_the_tower)] = each
    options = {"language_model_only": True, "enforce_eager": True, "max_loras": 2}
    with engine(tmp_path, **OPTIONS | options) as llm:
        assert_each_matches(llm, oracles)
