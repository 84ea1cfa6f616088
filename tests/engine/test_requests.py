"""A request, or an adapter, can only fail itself."""

import json
import os
import shutil
import signal
import sys

import pytest
import torch
from safetensors.torch import save_file
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams

from tests.support.engines import engine, generate, model_runner, random_prompts, tiny_model
from tests.support.images import tiny_processor

pytestmark = pytest.mark.usefixtures("main_device")

# More rows than the LoRA kernel takes, so that all slots meet in torch.matmul.
(PROMPT,) = random_prompts(100)
OPTIONS = {"dtype": "float16", "enforce_eager": True, "skip_tokenizer_init": False}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    tiny_model("qwen3", directory := tmp_path_factory.mktemp("requests"), vocab_size=2000)
    tiny_processor().tokenizer.save_pretrained(directory)
    return directory


def reply(llm, adapter=None, **settings):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 4, **settings})
    prompt = {"prompt_token_ids": PROMPT}
    return llm.generate(prompt, params, lora_request=adapter, use_tqdm=False)[0].outputs[0]


def write_adapter(directory, change=lambda a, b: (a, b), alpha=8):
    torch.manual_seed(0)
    a, b = change(torch.randn(8, 448) / 10, torch.randn(192, 8) / 10)
    name = "base_model.model.model.layers.0.mlp.down_proj"
    tensors = {f"{name}.lora_A.weight": a.contiguous(), f"{name}.lora_B.weight": b.contiguous()}
    directory.mkdir(exist_ok=True)
    save_file(tensors, directory / "adapter_model.safetensors")
    settings = {"r": 8, "lora_alpha": alpha, "target_modules": ["down_proj"], "peft_type": "LORA"}
    (directory / "adapter_config.json").write_text(json.dumps(settings))
    return str(directory)


class TestOnOneEngine:
    @pytest.fixture(scope="class")
    def started(self, checkpoint):
        with engine(checkpoint, enable_lora=True, enable_prefix_caching=False, **OPTIONS) as llm:
            yield llm, reply(llm).token_ids

    @pytest.fixture
    def llm(self, started):
        llm, canary = started
        yield llm
        assert reply(llm).token_ids == canary

    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            ({"logit_bias": dict.fromkeys(range(1025), 1.0)}, "logit_bias .* at most 1024"),
            ({"allowed_token_ids": list(range(1025))}, "allowed_token_ids .* at most 1024"),
            ({"min_tokens": 1, "stop_token_ids": [*range(3, 131)]}, "stop_token_ids .* most 128"),
            ({"min_tokens": 2**31, "max_tokens": 2**32}, "min_tokens may be at most"),
            ({"n": 2, "temperature": 1, "seed": 2**63 - 1}, "seed may be at most"),
            ({"seed": 2**63}, "seed must fit"),
            ({"seed": -(2**63) - 1}, "seed must fit"),
            ({"seed": "7"}, "seed must be an integer"),
            ({"logprobs": 1.5}, "logprobs must be an integer"),
            ({"logit_bias": {5: float("nan")}}, "logit_bias must give each token a number"),
            ({"allowed_token_ids": [5.5]}, "allowed_token_ids must hold token ids"),
        ],
    )
    def test_beyond_a_limit_is_refused_by_name(self, llm, settings, message):
        with pytest.raises(VLLMValidationError, match=message):
            reply(llm, **settings)

    @pytest.mark.parametrize(
        "settings",
        [
            {"logit_bias": dict.fromkeys(range(1024), 1.0)},
            {"allowed_token_ids": list(range(1024))},
            {"min_tokens": 4, "stop_token_ids": [*range(3, 129)]},
            {"n": 2, "temperature": 1, "seed": 2**63 - 2},
            {"max_tokens": sys.maxsize, "logit_bias": {9: 100}, "stop_token_ids": [9]},
        ],
    )
    def test_at_a_limit_is_served(self, llm, settings):
        assert reply(llm, **settings).finish_reason in ("length", "stop")

    @pytest.mark.parametrize("penalty", [1e-300, 1e300])
    def test_a_masked_token_stays_masked(self, llm, penalty):
        allowed, bias = [1990, 1991], dict.fromkeys([PROMPT[0], 0], float("inf"))
        settings = {"repetition_penalty": penalty, "logit_bias": bias, "temperature": 0.01}
        tokens = reply(llm, allowed_token_ids=allowed, max_tokens=6, **settings).token_ids
        assert len(tokens) == 6 and set(tokens) <= set(allowed)

    @pytest.mark.parametrize(
        "settings",
        [
            {"allowed_token_ids": [9], "stop_token_ids": [9], "min_tokens": 2},
            {"allowed_token_ids": [9], "logit_bias": {9: -float("inf")}, "logprobs": 2},
            {"allowed_token_ids": [0], "bad_words": ["!"], "temperature": 1, "top_p": 0.5},
            {"allowed_token_ids": [9], "structured_outputs": StructuredOutputsParams(regex="ab")},
        ],
    )
    def test_constraints_that_leave_no_token_are_an_error(self, llm, settings):
        prompts = [{"prompt_token_ids": PROMPT}] * 2
        params = [
            SamplingParams(**{"temperature": 0, "max_tokens": 4, **s}) for s in (settings, {})
        ]
        stuck, beside = (o.outputs[0] for o in llm.generate(prompts, params, use_tqdm=False))
        assert (stuck.finish_reason, list(stuck.token_ids)) == ("error", [])
        assert len(beside.token_ids) == 4

    @pytest.mark.parametrize(
        ("change", "alpha", "message"),
        [
            (lambda a, b: (a, b.index_fill(0, torch.tensor([0]), 7e4)), 8, "not all finite"),
            (lambda a, b: (a * torch.nan, b), 8, "not all finite"),
            (lambda a, b: (a, b), 8e6, "not all finite"),
            (lambda a, b: (a[:, :400], b), 8, "does not fit this model"),
            (lambda a, b: (a, b.repeat(2, 1)), 8, "does not fit this model"),
        ],
    )
    def test_a_bad_adapter_is_refused(self, llm, change, alpha, message, tmp_path):
        adapter = LoRARequest("bad", 1, write_adapter(tmp_path, change, alpha))
        for load in (llm.llm_engine.add_lora, lambda adapter: reply(llm, adapter)):
            with pytest.raises(ValueError, match=f"the adapter bad: .*down_proj.*{message}"):
                load(adapter)
        assert 1 not in llm.llm_engine.list_loras()

    def test_an_adapter_that_cannot_be_read_again_fails_its_own_requests(self, llm, tmp_path):
        gone, kept = (
            LoRARequest(n, i, write_adapter(tmp_path / n)) for i, n in ((2, "a"), (3, "b"))
        )
        expected = reply(llm, gone).token_ids
        assert reply(llm, kept).token_ids == expected != reply(llm).token_ids
        shutil.rmtree(gone.path)  # the one slot has gone to the other
        assert reply(llm, gone).finish_reason == "error"
        assert reply(llm, kept).token_ids == expected

    def test_a_sleep_that_fails_pauses_nothing(self, llm, monkeypatch):
        monkeypatch.setattr("vllm_arc.device.host_memory.available", lambda: 0)
        with pytest.raises(RuntimeError, match=r"keeps its memory: .* of RAM. Sleep level 2"):
            llm.sleep()
        assert not llm.llm_engine.is_sleeping() and reply(llm).token_ids

    def test_ctrl_c_takes_effect_between_steps(self, llm, monkeypatch, request):
        runner = model_runner(llm)

        def interrupted(*given):
            monkeypatch.undo()
            os.kill(os.getpid(), signal.SIGINT)
            return runner.sample(*given)

        monkeypatch.setattr(runner, "sample", interrupted)
        # A shell starts a background job with SIGINT ignored, and Python then installs no handler.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
        with pytest.raises(KeyboardInterrupt):
            reply(llm)
        assert len(llm.wait_for_completion(use_tqdm=False)[0].outputs[0].token_ids) == 4


def test_with_drafts_only_a_row_that_gives_a_token_can_be_empty(checkpoint):
    drafts = {"method": "ngram", "num_speculative_tokens": 3}
    with engine(checkpoint, speculative_config=drafts, **OPTIONS) as llm:
        # Drafts repeat the last token, which is rejected. Nothing may follow such a pair.
        words = ["##", "$$", "##$", "$$#"]
        settings = {"allowed_token_ids": [2, 3], "ignore_eos": True, "max_tokens": 9}
        tokens = list(reply(llm, bad_words=words, **settings).token_ids)
        assert tokens in ([2, 3] * 4 + [2], [3, 2] * 4 + [3])
        stuck = reply(llm, bad_words=["##", "$$", "#$#", "$#$"], **settings)
        assert stuck.finish_reason == "error" and len(stuck.token_ids) <= 2


@pytest.mark.parametrize("method", ["add_requests", "sample"])
def test_after_a_step_has_raised_the_engine_raises_and_never_spins(method, checkpoint):
    with engine(checkpoint, **OPTIONS) as llm:
        runner = model_runner(llm)
        setattr(runner, method, lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            generate(llm, [PROMPT], max_tokens=3)
        delattr(runner, method)
        with pytest.raises(RuntimeError, match="stopped when a step raised ZeroDivisionError"):
            generate(llm, [PROMPT], max_tokens=3)
