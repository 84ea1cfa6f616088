"""Gated delta net models, against Transformers in float32."""

import sys

import pytest
import torch

from tests.engine.test_decode_step import decode_step_launches
from tests.support.checkpoints import vllm_packed, with_separate_experts
from tests.support.engines import (
    engine,
    generate,
    model_runner,
    quantized_like_the_engine,
    random_prompts,
    tiny_model,
)
from tests.support.marks import slow
from tests.support.memory import GuardedMemory
from tests.support.parity import FP16_ERROR, FP16_WORST, assert_parity
from tests.support.steady_decode import assert_steady_decode_changes_nothing

pytestmark = pytest.mark.usefixtures("main_device")

LONG = 8192
GATES = ("lm_head", "in_proj_a", "in_proj_b")


def errors_at_lengths(llm, oracle, tokens, lengths):
    """Returns, for each prefix of `tokens`, the error of the top log-probabilities after it and
    after one more token, which is decoded from the state that the prefix left."""
    oracle.set_attn_implementation("sdpa")
    with torch.no_grad():
        truth = oracle(torch.tensor([tokens])).logits[0].log_softmax(-1)
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": tokens[:length]} for length in lengths]
    forced = [
        SamplingParams(max_tokens=2, logprobs=5, allowed_token_ids=[tokens[length]])
        for length in lengths
    ]
    errors = [
        [abs(v.logprob - float(truth[length - 1 + step, token])) for token, v in ranks.items()][:5]
        for length, output in zip(
            lengths, llm.generate(prompts, forced, use_tqdm=False), strict=True
        )
        for step, ranks in enumerate(output.outputs[0].logprobs)
    ]
    errors = torch.tensor(errors).view(len(lengths), 10)  # which fails if a reply is short
    assert (errors <= FP16_WORST).all()
    return errors.mean(1)


@pytest.mark.parametrize("quantization", [None, slow("int4")])
@pytest.mark.parametrize("family", ["qwen3.5", slow("qwen3.5-moe")])
def test_every_length_to_200_and_8192(family, quantization, tmp_path):
    oracle = tiny_model(family, tmp_path, max_position_embeddings=2 * LONG, num_attention_heads=2)
    is_moe, options = family.endswith("moe"), {}
    if quantization and is_moe:
        oracle = with_separate_experts(
            lambda *given: vllm_packed(*given, "gptq", 4, 64, True, keep=GATES), oracle, tmp_path
        )
    elif quantization:
        oracle, options = (
            quantized_like_the_engine(oracle, "sym_int4"),
            {"quantization": "sym_int4"},
        )
    (tokens,) = random_prompts(LONG + 1)
    with engine(
        tmp_path,
        dtype="float16",
        max_model_len=LONG + 2,
        max_num_batched_tokens=2048,
        enable_prefix_caching=False,
        **options,
    ) as llm:
        runner = model_runner(llm)
        assert runner.fusion_report.problem is None and runner.cudagraph_manager.problem is None
        with GuardedMemory() as memory:  # every scratch tensor and output starts as NaN
            short = errors_at_lengths(llm, oracle, tokens[:201], range(1, 201))
        memory.check()
        errors = torch.cat([short, errors_at_lengths(llm, oracle, tokens, [LONG])])
    print(f"mean error {errors.mean():.4f}, worst {errors.max():.4f}, at 8k {errors[-1]:.4f}")
    assert (errors <= FP16_ERROR).all()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3-next", {"dtype": "float16"}),
        slow("qwen3.5", {"dtype": "bfloat16", "mamba_ssm_cache_dtype": "float16"}),
        slow(
            "qwen3.5",
            {"dtype": "bfloat16", "enforce_eager": True, "mamba_ssm_cache_dtype": "float32"},
        ),
    ],
)
def test_chunked_prefill_beside_decodes(family, options, tmp_path):
    oracle = tiny_model(family, tmp_path)
    with engine(tmp_path, max_num_batched_tokens=64, **options) as llm:
        assert_parity(llm, oracle, random_prompts(1, 12, 69, 150))


@pytest.fixture
def high_addresses(monkeypatch):
    """Level Zero's may exceed 2 ** 63. vLLM is shown such an address wherever it asks for one,
    except for its page tables, whose addresses our kernels must follow."""
    real = torch.Tensor.data_ptr

    def data_ptr(tensor):
        caller = sys._getframe(1).f_globals["__name__"]
        faked = caller.startswith("vllm.") and not caller.endswith(("block_table", "buffer_utils"))
        return real(tensor) | (0xFFFF800000001000 if faked else 0)

    monkeypatch.setattr(torch.Tensor, "data_ptr", data_ptr)


def test_a_quantized_moe_layer_takes_seven_launches(tmp_path):
    """Its norms, gates and shared expert all ride in the launches of their neighbours."""
    sizes = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    oracle = with_separate_experts(
        lambda tree, _: quantized_like_the_engine(tree, "sym_int4", lm_head=False),
        tiny_model("qwen3.5-moe", tmp_path, **sizes),
        tmp_path,
    )
    options = {"quantization": "sym_int4", "additional_config": {"quantize_lm_head": False}}
    with engine(tmp_path, dtype="float16", **options) as llm:
        assert_parity(llm, oracle, random_prompts(9), new_tokens=12)
        inside, _ = decode_step_launches(llm)
    assert not any(name.startswith("torch.") for name in inside[1:])
    gemv, experts = "gemv_int4_f16_g128_1", "experts_int4_f16_g128_1"
    block = ["dense_gemv_f16_1", "route_f16_128", experts, experts]
    out_proj = "gemv_int4_f16_g64_1"  # its K is no multiple of 128
    assert inside[-9:-1] == [experts, gemv, "delta_step_f16_1", out_proj, *block]


@pytest.mark.usefixtures("high_addresses")
def test_prefix_caching_preemption_and_launches(tmp_path):
    oracle = tiny_model("qwen3.5", tmp_path)
    with engine(
        tmp_path,
        dtype="float16",
        enable_prefix_caching=True,
        max_model_len=256,
        num_gpu_blocks_override=20,
    ) as llm:
        shared, *endings = random_prompts(130, 1, 9, 30, 50)
        generate(llm, [shared], max_tokens=1)
        outputs = generate(llm, [shared + ending for ending in endings], max_tokens=70, logprobs=0)
        assert all(output.num_cached_tokens for output in outputs)
        assert next(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions")
        for output in outputs:
            reply, tokens = (
                output.outputs[0],
                [*output.prompt_token_ids, *output.outputs[0].token_ids],
            )
            with torch.no_grad():
                truth = oracle(torch.tensor([tokens])).logits[0, -71:-1].log_softmax(-1)
            ours = [
                ranks[token].logprob
                for token, ranks in zip(reply.token_ids, reply.logprobs, strict=True)
            ]
            assert (
                torch.tensor(ours) - truth[range(70), reply.token_ids]
            ).abs().mean() <= FP16_ERROR
        assert_steady_decode_changes_nothing(llm)
        inside, _ = decode_step_launches(llm)
    assert inside[0] == "torch.embedding" and not any(n.startswith("torch.") for n in inside[1:])
    gemv = "dense_gemv_f16_1"
    assert inside[-7:-1] == [gemv, gemv, "delta_step_f16_1", gemv, gemv, gemv]
