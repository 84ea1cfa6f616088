"""Mixture-of-experts (MoE) models and MLA, against Transformers in float32."""

import gc
from functools import partial

import pytest
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.engine.test_decode_step import decode_step_launches
from tests.engine.test_quantization import ct, gptq
from tests.support.checkpoints import (
    block_fp8,
    editing,
    gpt_oss_mxfp4,
    modelopt,
    quark,
    with_separate_experts,
)
from tests.support.engines import (
    MOE_MODELS,
    engine,
    generate,
    model_runner,
    quantized_like_the_engine,
    random_prompts,
    tiny_model,
)
from tests.support.marks import cases
from tests.support.parity import assert_parity
from vllm_arc.layers import attention
from vllm_arc.ops import mla
from vllm_arc.worker.graphs.step_graphs import StepGraphs

pytestmark = pytest.mark.usefixtures("main_device")

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Where two experts nearly tie, 16-bit rounding may choose the other one, and that token's error is
# then near 1. So means are taken over enough tokens for one such choice not to decide them.
PROMPTS = random_prompts(3, 12, 90)


def served(llm):
    return {what for what, _, _ in model_runner(llm).kernel_report.counts}


@pytest.fixture
def mla_plans(monkeypatch):
    """Makes MLA decompress the prefills of all but the smallest steps, and lists its plans."""
    plans, plan = [], mla.plan
    monkeypatch.setattr(attention, "_ALWAYS_ABSORBED_TOKENS", 8)
    monkeypatch.setattr(mla, "_GEMM_COST", 0)
    monkeypatch.setattr(mla, "_BOTH_FORMS_COST", 0)
    monkeypatch.setattr(mla, "plan", lambda *a, **k: plans.append(plan(*a, **k)) or plans[-1])
    return plans


@pytest.mark.parametrize("family", MOE_MODELS)
def test_replayed_and_eager(family, tmp_path, mla_plans):
    oracle = tiny_model(family, tmp_path)
    with engine(
        tmp_path, dtype="float16", max_num_batched_tokens=64, enable_prefix_caching=False
    ) as llm:
        runner = model_runner(llm)
        assert runner.fusion_report.problem is None and runner.cudagraph_manager.problem is None
        assert "16-bit experts" in served(llm)
        assert ("latent attention" in served(llm)) == ("deepseek" in family)
        assert_parity(llm, oracle, PROMPTS)
        runner.cudagraph_manager = StepGraphs()
        mla_plans.clear()
        assert_parity(llm, oracle, PROMPTS)
        assert any(plan.absorbed and plan.groups for plan in mla_plans) == ("deepseek" in family)


def test_gpt_oss_in_mxfp4(tmp_path):
    oracle = tiny_model("gpt-oss", tmp_path)
    gpt_oss_mxfp4(oracle, tmp_path)
    with engine(tmp_path, dtype="float16") as llm:
        assert "mxfp4 experts" in served(llm)
        assert_parity(llm, oracle, PROMPTS)


FORMATS = {
    "gptq": (gptq(4, 128, True), "int4"),
    "awq": (gptq(4, 64, False, "awq"), "int4"),
    "ct-w4a16-zeros": (ct("W4A16_ASYM", ignore=("lm_head", "re:.*mlp.gate$")), "int4"),
    "ct-w8a16": (ct("W8A16"), "int8"),
    "ct-mixed-integers": (
        ct(
            "W4A16",
            others={
                "experts.3.up_proj": ("W4A16_ASYM",),
                "0.mlp.experts.5.gate_proj": ("W8A16",),
                "experts.6.down_proj": ("W4A16_ASYM", 32),
            },
        ),
        "int8 + int4",
    ),
    "ct-mixed-with-floats": (
        ct(
            "W4A16",
            ignore=("lm_head", "re:.*0.mlp.experts.2.down_proj"),
            others={"1.mlp.experts.0.up_proj": ("FP8_DYNAMIC",)},
        ),
        "int4 + 16-bit",
    ),
    "fp8-block": (block_fp8, "fp8"),
    "modelopt-nvfp4": (partial(modelopt, algorithm="NVFP4"), "nvfp4"),
    "quark-mxfp4": (partial(quark, dtype="fp4"), "mxfp4"),
    "sym_int4": (None, "int4"),
}


@pytest.mark.parametrize("name", cases(FORMATS, slow_ones=["awq", "ct-w8a16", "quark-mxfp4"]))
def test_quantized_experts_and_quantized_mla(name, tmp_path, mla_plans):
    write, label = FORMATS[name]
    family, sizes = "qwen3-moe", {"hidden_size": 256, "num_attention_heads": 4}
    if write is None:
        family, sizes = "deepseek-v2", {}
    model, rewrite = (
        tiny_model(family, tmp_path, **sizes),
        write or (lambda tree, _: quantized_like_the_engine(tree, name)),
    )
    oracle = with_separate_experts(rewrite, model, tmp_path)
    with engine(
        tmp_path, dtype="float16", quantization=None if write else name, enforce_eager=True
    ) as llm:
        assert f"{label} experts" in served(llm)
        mla_plans.clear()
        assert_parity(llm, oracle, PROMPTS)
        assert any(plan.groups for plan in mla_plans) == (write is None)


def test_offload_changes_no_result_and_a_block_takes_four_launches(tmp_path):
    tiny_model("qwen3-moe", tmp_path)
    results = []
    for options in ({"offload_expert_layers": 1, "resident_experts": 3}, {}):
        with engine(tmp_path, dtype="float16", additional_config=options) as llm:
            runner = model_runner(llm)
            assert runner.cudagraph_manager.problem is None
            offloaded = [line for line in runner.kernel_report.lines() if "3 of 8 resident" in line]
            assert len(offloaded) == bool(options)
            outputs = generate(llm, PROMPTS, max_tokens=12, logprobs=0)
            results.append(
                [(o.outputs[0].token_ids, o.outputs[0].cumulative_logprob) for o in outputs]
            )
            inside, _ = decode_step_launches(llm)
    assert results[0] == results[1]
    block = ["dense_gemv_f16_1", "route_f16_128", *["experts_plain_f16_g128_1"] * 2]
    assert inside[-6:] == ["dense_gemv_f16_1", *block, "rms_norm_f16_8"]


class PeakMemory(TorchDispatchMode):
    """Tracks the tensors that operations make, which leaves out the checkpoint's mapped file."""

    def __init__(self, least=4096):
        super().__init__()
        self.live, self.peak, self._least = {}, 0, least

    def total(self):
        self.live = {key: size for key, size in self.live.items() if not key.expired()}
        return sum(self.live.values())

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = {
            StorageWeakRef(t.untyped_storage()) for t in tree_leaves(args) if torch.is_tensor(t)
        }
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            storage = tensor.untyped_storage()
            if (
                storage.nbytes() > self._least
                and not tensor.is_meta
                and StorageWeakRef(storage) not in given
            ):
                self.live[StorageWeakRef(storage)] = storage.nbytes()
                self.peak = max(self.peak, self.total())
        return result


@pytest.mark.slow
def test_forty_layers_peak_near_their_final_size(tmp_path, monkeypatch):
    from vllm_arc.worker.model_runner import ArcModelRunner

    tiny_model(
        "qwen3-moe", tmp_path, num_hidden_layers=40, num_experts=4, moe_intermediate_size=256
    )
    memory, load = PeakMemory(), ArcModelRunner.load_model

    def watched(*args, **kwargs):
        with memory:
            load(*args, **kwargs)

    monkeypatch.setattr(ArcModelRunner, "load_model", watched)
    with engine(tmp_path, dtype="float16", quantization="sym_int4", enforce_eager=True) as llm:
        gc.collect()
        final = memory.total()
        with memory:
            generate(llm, PROMPTS[:1], max_tokens=2)
        gc.collect()
        assert memory.total() < 1.01 * final
    assert memory.peak < final * (1 + 3 / 40)


def test_a_missing_expert_is_named(tmp_path):
    tiny_model("qwen3-moe", tmp_path)
    with editing(tmp_path, quant_method="fp8") as tensors:
        del tensors["model.layers.1.mlp.experts.5.up_proj.weight"]
    with (
        pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts.*expert 5's up projection"),
        engine(tmp_path, dtype="float16"),
    ):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("quantization", [None, "sym_int4"])
def test_granite(quantization):
    question = [
        {"role": "user", "content": "What is the capital of France? Answer in one sentence."}
    ]
    with engine(GRANITE, skip_tokenizer_init=False, quantization=quantization) as llm:
        from vllm import SamplingParams

        reply = llm.chat(question, SamplingParams(temperature=0, max_tokens=16))[0].outputs[0].text
        print(reply)
        assert "capital of France is Paris" in reply
        if quantization is None:
            oracle = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
            texts = ["def fibonacci(n):\n", "Rivers carry water to the sea, and rain"]
            assert_parity(llm, oracle, texts)
