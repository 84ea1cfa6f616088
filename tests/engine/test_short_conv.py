"""LFM2, a hybrid of attention and gated short convolutions, against Transformers in float32."""

import pytest
import transformers

from tests.support.engines import (
    SIZES,
    engine,
    generate,
    model_runner,
    quantized_like_the_engine,
    random_model,
    random_prompts,
)
from tests.support.marks import slow
from tests.support.parity import Reply, assert_close_in_fp16, assert_parity
from vllm_arc.worker.graphs.step_graphs import StepGraphs

pytestmark = pytest.mark.usefixtures("main_device")

# One is shorter than the convolution, and one longer than a step.
PROMPTS = random_prompts(1, 17, 150)


def lfm2(directory):
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 3}
    kinds = ["conv", "full_attention", "conv"]
    model = random_model(
        transformers.Lfm2Config(**SIZES | sizes, layer_types=kinds, conv_bias=True), directory
    )
    for layer in model.model.layers[::2]:
        layer.conv.conv.weight.data *= 8  # so that the earlier tokens matter
    model.save_pretrained(directory)
    return model


@pytest.mark.parametrize(
    ("dtype", "quantization"),
    [("float16", "sym_int4"), slow("float16", None), slow("bfloat16", None)],
)
def test_replayed_eager_and_from_a_cached_prefix(dtype, quantization, tmp_path):
    oracle = lfm2(tmp_path)
    if quantization:
        quantized_like_the_engine(oracle, quantization)
    options = {"max_num_batched_tokens": 64, "block_size": 16, "enable_prefix_caching": True}
    with engine(tmp_path, dtype=dtype, quantization=quantization, **options) as llm:
        runner = model_runner(llm)
        assert runner.fusion_report.fused["idle copies"] == 2
        assert runner.cudagraph_manager.problem is None and runner.allows_steady_decode
        assert not runner.kernel_report.on_torch
        assert_parity(llm, oracle, PROMPTS, new_tokens=20)
        if dtype == "float16":
            (resumed,) = generate(llm, [[*PROMPTS[2], 7]], max_tokens=4, logprobs=5)
            assert resumed.num_cached_tokens == 144
            assert_close_in_fp16([Reply.of(resumed, 4)], oracle)
        runner.cudagraph_manager = StepGraphs()
        assert_parity(llm, oracle, PROMPTS, new_tokens=4)
