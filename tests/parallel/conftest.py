import pytest
import torch

from tests.support import devices
from tests.support.checkpoints import block_fp8, gpt_oss_mxfp4, vllm_packed, with_separate_experts
from tests.support.engines import engine, generate, tiny_model
from tests.support.images import tiny_processor
from tests.support.parity import FP16_ERROR
from tests.support.servers import python_path

NEW_TOKENS = 10
GATES = ("lm_head", "in_proj_a", "in_proj_b")
# Widths are odd multiples of 64, so that two ranks would share a group of 128.
MODELS = {
    "dense": ("llama", {}, None),
    "int4": (
        "qwen3",
        {"hidden_size": 256, "intermediate_size": 384, "num_key_value_heads": 1},
        (4, 128, False),
    ),
    "moe": (
        "qwen3.5-moe",
        {"num_hidden_layers": 2, "layer_types": ["full_attention", "linear_attention"]},
        None,
    ),
    "int4-hybrid-moe": (
        "qwen3.5-moe",
        {"moe_intermediate_size": 384, "shared_expert_intermediate_size": 384},
        (4, 64, True),
    ),
    "fp8-block": (
        "qwen3",
        {"hidden_size": 256, "intermediate_size": 384, "tie_word_embeddings": True},
        block_fp8,
    ),
    "nemotron": ("nemotron-moe", {}, None),
    # Both ranks have its one group, and its norm spans them.
    "int4-granite4": (
        "granite4",
        {"num_local_experts": 0, "mamba_n_heads": 16, "mamba_d_head": 24},
        (4, 64, True),
    ),
    "mxfp4": ("gpt-oss", {"num_local_experts": 2}, gpt_oss_mxfp4),
}
# Two ranks share a block of 256 columns. The first has a tied head and the second reordered heads.
GGUF_FILES = {
    "gguf-dense": ("qwen2", {"intermediate_size": 768}),
    "gguf-hybrid-moe": ("qwen3.5-moe", {}),
}


@pytest.fixture(autouse=True)
def ranks_share_the_gpu(monkeypatch):
    if devices.REHEARSING:
        monkeypatch.setenv("PYTHONPATH", python_path())


@pytest.fixture
def checkpoint(request, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ARC_SELFTEST", "off")
    monkeypatch.setenv("VLLM_ARC_COLLECTIVES", "kernels")  # or else the clock would choose
    monkeypatch.setenv("ZE_AFFINITY_MASK", "2,3")
    if request.param in GGUF_FILES:
        from tests.support import gguf_files  # its package is not needed for the other models

        family, changes = GGUF_FILES[request.param]
        model = gguf_files.tiny_family(family, tmp_path, **changes)
        path = gguf_files.write(tmp_path / "model.gguf", *gguf_files.contents(model))
        return gguf_files.quantized(path, "Q4_K_M")
    family, changes, quantization = MODELS[request.param]
    model = tiny_model(family, tmp_path, **changes)
    if callable(quantization):
        quantization(model, tmp_path)
    elif quantization:
        with_separate_experts(
            lambda *given: vllm_packed(*given, "gptq_v2", *quantization, keep=GATES),
            model,
            tmp_path,
        )
    tiny_processor().tokenizer.save_pretrained(tmp_path)
    return tmp_path


@pytest.fixture
def assert_as_one_process(checkpoint, main_device):
    def check(replies):
        """Each is a prompt, the tokens after it and their log-probabilities."""
        assert {len(tokens) for _, tokens, _ in replies} == {NEW_TOKENS}
        with engine(checkpoint, dtype="float16", enforce_eager=True) as llm:
            outputs = generate(
                llm, [[*p, *tokens] for p, tokens, _ in replies], max_tokens=1, prompt_logprobs=0
            )
        for (_, tokens, ours), output in zip(replies, outputs, strict=True):
            theirs = [
                ranks[t].logprob
                for t, ranks in zip(tokens, output.prompt_logprobs[-len(tokens) :], strict=True)
            ]
            assert (torch.tensor(ours) - torch.tensor(theirs)).abs().mean() <= FP16_ERROR

    return check
