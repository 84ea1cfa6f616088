"""Log-probabilities against Transformers in float32."""

import re

import pytest
import torch
import transformers
from vllm.config.model import _FLOAT16_NOT_SUPPORTED_MODELS

from tests.support import devices
from tests.support.checkpoints import vllm_packed
from tests.support.engines import (
    HYBRIDS,
    MOE_MODELS,
    SMOL,
    TINY,
    engine,
    generate,
    model_runner,
    quantized_like_the_engine,
    random_prompts,
    tiny_model,
)
from tests.support.marks import cases
from tests.support.parity import assert_parity
from tests.support.steady_decode import assert_steady_decode_changes_nothing, coming_and_going
from vllm_arc.worker.graphs.step_graphs import StepGraphs

# Longer than the windows, and than the 64 tokens of a step, so prefill is chunked and mixed.
PROMPTS = random_prompts(3, 37, 150)

pytestmark = pytest.mark.usefixtures("main_device")


@pytest.fixture(autouse=True)
def gemma_in_fp16(monkeypatch):
    """vLLM refuses it because the real checkpoints overflow, which a tiny one does not."""
    monkeypatch.delitem(_FLOAT16_NOT_SUPPORTED_MODELS, "gemma3_text")


@pytest.fixture(autouse=True)
def no_compiler_on_the_path(request, monkeypatch):
    if not re.search("triton|machine_code", request.node.name):  # the latter may fetch ocloc
        monkeypatch.setenv("PATH", "")
        for name in ("CC", "CXX"):
            monkeypatch.delenv(name, raising=False)


def tiny_engine(directory, **options):
    return engine(directory, dtype="float16", max_num_batched_tokens=64, block_size=16, **options)


@pytest.mark.parametrize("family", TINY)
def test_fused_with_and_without_graphs(family, tmp_path):
    oracle = tiny_model(family, tmp_path)
    buckets = {"prefill_cudagraph_capture_token_sizes": [16, 64]}  # no step is left eager
    with tiny_engine(tmp_path, compilation_config=buckets, enable_prefix_caching=False) as llm:
        runner = model_runner(llm)
        fused = runner.fusion_report.fused
        assert fused["QK-norm + rotary + cache write"] == fused["gate/up + activation"] == 2
        assert runner.cudagraph_manager.dispatch(3, 3, 1).cg_mode.name == "FULL"
        assert_parity(llm, oracle, PROMPTS)
        runner.cudagraph_manager = StepGraphs()
        assert_parity(llm, oracle, PROMPTS)


@pytest.mark.parametrize("family", TINY)
def test_unfused(family, tmp_path):
    oracle = tiny_model(family, tmp_path)
    with tiny_engine(tmp_path, enforce_eager=True) as llm:
        assert_parity(llm, oracle, PROMPTS)
        runner = model_runner(llm)
        assert not runner.fusion_report.fused
        assert runner.cudagraph_manager.dispatch(3, 3, 1).cg_mode.name == "NONE"
        report = runner.kernel_report
    served = {what for what, kernels, _ in report.counts if kernels}
    assert {"attention", "16-bit linear", "rotary embedding"} <= served
    assert any("RMSNorm" in what for what in served) and any("mul" in what for what in served)
    # Besides the token look-up, all that is left to torch is Transformers' cos/sin tables.
    assert all("Embedding" in name for name in report.on_torch), report.on_torch


@pytest.mark.parametrize(
    ("quantized", "odd_width"),
    [
        (False, "on torch's own operations: RowParallelLinear x2"),
        (True, "linear x2: torch's matrix product, since the width is not a multiple of 8"),
    ],
)
def test_the_start_up_log_names_what_falls_back_to_torch(
    quantized, odd_width, tmp_path, monkeypatch
):
    from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

    def with_a_float32_norm(model, *args, **kwargs):
        hidden = forward(model, *args, **kwargs)
        return hidden + 0 * model.model.norm(hidden.float()).to(hidden.dtype)

    forward, said = Qwen3ForCausalLM.forward, []
    monkeypatch.setattr(Qwen3ForCausalLM, "forward", with_a_float32_norm)
    monkeypatch.setattr(
        "vllm_arc.worker.model_runner.logger.info", lambda *a: said.append(a[0] % a[1:])
    )
    model = tiny_model("qwen3", tmp_path, intermediate_size=452)
    if quantized:
        vllm_packed(
            model,
            tmp_path,
            "gptq",
            4,
            32,
            True,
            keep=("lm_head", "gate_proj", "up_proj", "down_proj"),
        )
    with tiny_engine(tmp_path, enforce_eager=True):
        log, unfused = said
    assert unfused.startswith("Fusion is off, so torch computes")
    assert "on torch's own operations after all: RMSNorm of float32 inputs x1" in log
    assert odd_width in log


# In bf16 near ties between experts are common, and would hide any fault. So all are chosen.
_CHOSEN = ("num_experts_per_tok", "top_k_experts")


@pytest.mark.parametrize(
    "family", cases(TINY | MOE_MODELS | HYBRIDS, slow_ones=["deepseek-v2", "deepseek-v3", "gemma4"])
)
def test_bf16(family, tmp_path):
    given = (TINY | MOE_MODELS | HYBRIDS)[family][1]
    changes = {key: 8 for key in _CHOSEN if key in given}
    changes |= {"topk_group": given["n_group"]} if "n_group" in given else {}
    oracle = tiny_model(family, tmp_path, **changes)
    # Tracing is the same in both dtypes, and takes longer than all the rest.
    with engine(tmp_path, dtype="bfloat16", enforce_eager=family != "gemma3") as llm:
        assert_parity(llm, oracle, PROMPTS)


@pytest.mark.slow
@pytest.mark.parametrize("card", devices.SIMULATED)
def test_on_arc_machine_code(card, tmp_path):
    oracle = quantized_like_the_engine(tiny_model("mistral", tmp_path), "sym_int4")
    few = {"decode_cudagraph_capture_request_sizes": [2]}  # each size builds more kernels
    with (
        devices.using(card) as device,
        engine(tmp_path, dtype="float16", quantization="sym_int4", compilation_config=few) as llm,
    ):
        assert_parity(llm, oracle, PROMPTS[:2], new_tokens=6)
        assert {"prefill_f16_64", "gemv_int4_f16_g64_8"} <= device.executed


def test_two_cache_groups_with_large_pages_and_an_allocation_cap(
    tmp_path, main_device, monkeypatch
):
    monkeypatch.setattr(type(main_device), "largest_allocation", 8 << 20)
    kinds = ["sliding_attention", "full_attention"] * 2
    oracle = tiny_model("gemma3", tmp_path, num_hidden_layers=4, layer_types=kinds)
    with engine(tmp_path, dtype="float16", block_size=128, kv_cache_memory_bytes=None) as llm:
        storages = [cache.untyped_storage() for cache in model_runner(llm).kv_caches]
        assert list({s.data_ptr(): s.nbytes() for s in storages}.values()) == [8 << 20] * 2
        assert_parity(llm, oracle, random_prompts(300, 129))
        assert_steady_decode_changes_nothing(llm, lambda llm: coming_and_going(llm, 125))


@pytest.mark.skipif(not devices.REHEARSING, reason="Triton needs a GPU")
def test_triton_attention_is_selectable(tmp_path):
    oracle = tiny_model("mistral", tmp_path)
    with engine(tmp_path, dtype="float16", attention_backend="TRITON_ATTN") as llm:
        assert_parity(llm, oracle, PROMPTS)
        assert model_runner(llm).cudagraph_manager.problem is None
        assert not model_runner(llm).allows_steady_decode
        assert any("TRITON_ATTN" in line for line in model_runner(llm).kernel_report.lines())


def test_smollm2():
    oracle = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    texts = [
        "The capital of France is",
        "def fibonacci(n):\n",
        "Rivers carry water to the sea. " * 9,
    ]
    with engine(SMOL, dtype="float16", max_num_batched_tokens=64) as llm:
        assert_parity(llm, oracle, texts)
        assert "Paris" in generate(llm, texts[:1], max_tokens=8)[0].outputs[0].text
