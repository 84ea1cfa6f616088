"""Models of full size and random weights, on a GPU that is held to the memory of an Arc card."""

import math
import shlex
from types import SimpleNamespace

import pytest
import transformers
from PIL import Image

from tests.support import devices
from tests.support.engines import engine, generate, model_runner, random_prompts
from tests.support.images import IMAGE, describe_qwen3_5_4b
from tests.support.published_shapes import describe
from vllm_arc.cli.fit import DESKTOP_GIB, plan
from vllm_arc.cli.fit.planned_card import planning_for
from vllm_arc.device import current_device
from vllm_arc.device.base import Device
from vllm_arc.device.cards import DISCRETE

pytestmark = pytest.mark.skipif(not devices.REHEARSING, reason="it needs a GPU")

B580_TOTAL, B580_FREE = 12_526_497_792, 10_700_000_000
NO_FLAGS = {
    "load_format": "dummy",
    **dict.fromkeys(("max_model_len", "max_num_seqs", "kv_cache_memory_bytes")),
}


@pytest.fixture(autouse=True)
def memory(main_device, monkeypatch):
    """The card's total and free bytes, which a test may change before it starts an engine."""
    api, card = main_device.api, SimpleNamespace(total=B580_TOTAL, free=B580_FREE)
    api.empty_cache()
    whole = main_device.total_memory()
    monkeypatch.setattr(main_device, "total_memory", lambda: card.total)
    monkeypatch.setattr(type(main_device), "matmul_rate", Device.matmul_rate)  # for Arc's graphs
    monkeypatch.setattr(
        api, "mem_get_info", lambda *_: (card.free - api.memory_reserved(), card.total)
    )
    yield card
    # The product itself has held the allocator to that.
    assert api.get_per_process_memory_fraction() * whole <= card.free
    api.set_per_process_memory_fraction(1.0)


def assert_serves(llm, *more):
    """Its longest request, beside many short ones."""
    runner, longest = model_runner(llm), llm.model_config.max_model_len
    assert runner.fusion_report.problem is None and runner.cudagraph_manager.problem is None
    prompts = [*random_prompts(longest - 8, *range(1, 200, 5)), *more]
    for output in generate(llm, prompts, max_tokens=8, logprobs=1):
        reply = output.outputs[0]
        assert len(reply.token_ids) == 8 and math.isfinite(reply.cumulative_logprob)
    print(f"It serves {longest} tokens.")
    assert longest >= 4096


def test_qwen3_5_4b_starts_without_flags(tmp_path):
    describe_qwen3_5_4b(tmp_path)
    photo = {"prompt": IMAGE, "multi_modal_data": {"image": Image.new("RGB", (4000, 3000))}}
    with engine(tmp_path, skip_tokenizer_init=False, **NO_FLAGS) as llm:
        assert_serves(llm, photo)


def serve_options(flags):
    """Returns the engine's options that these arguments of `vllm serve` set."""
    names = ("quantization", "kv_cache_dtype", "max_model_len", "additional_config")
    names += ("speculative_config", "language_model_only", "cpu_offload_gb")
    given = vars(plan.serve_parser().parse_args(flags))
    return NO_FLAGS | {name: given[name] for name in names}


def test_35b_a3b_runs_as_the_fit_check_suggests(tmp_path):
    transformers.Qwen3_5MoeTextConfig(
        architectures=["Qwen3_5MoeForCausalLM"], dtype="bfloat16"
    ).save_pretrained(tmp_path)
    asked = ["--quantization", "sym_int4", "--max-model-len", "32768"]
    refused = pytest.raises(ValueError, match="offload_expert_layers")
    with refused as refusal, engine(tmp_path, **serve_options(asked)):
        pass
    print(advice := str(refusal.value).splitlines()[1])
    with engine(tmp_path, **serve_options(asked + shlex.split(advice, comments=True))) as llm:
        assert llm.model_config.max_model_len == 32768
        assert_serves(llm)


@pytest.mark.parametrize(
    ("name", "card", "scheme", "context"),
    [
        ("Qwen/Qwen3-8B", "b580", "sym_int4", 34560),  # the very end of what is estimated to fit
        ("Qwen/Qwen3.5-9B", "b580", "sym_int4", 65536),  # with its drafter
        ("Qwen/Qwen3.5-9B", "a750", "sym_int4", 32768),  # whose head is a fifth of its weights
        ("Qwen/Qwen3.5-4B", "a750", "sym_int8", 16384),
    ],
)
def test_what_fit_prints_serves_its_context(name, card, scheme, context, memory, tmp_path):
    describe(name, tmp_path)
    with planning_for(DISCRETE[{"b580": 0xE20B, "a750": 0x56A1}[card]], DESKTOP_GIB):
        memory.total, memory.free = current_device().total_memory(), current_device().free_memory()
        options = ["--quantization", scheme, *["--language-model-only"] * ("3.5" in name)]
        print(command := plan.plan(str(tmp_path), options, None, context)["command"])
    with engine(tmp_path, **serve_options(shlex.split(command)[3:])) as llm:
        assert llm.model_config.max_model_len == context
        assert_serves(llm)
