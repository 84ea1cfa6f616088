"""Models with Mamba-2 layers, against Transformers in float32."""

import copy
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.test_decode_step import decode_step_launches
from tests.support import checkpoints
from tests.support.engines import (
    engine,
    generate,
    loaded,
    model_runner,
    quantized_like_the_engine,
    random_prompts,
    tiny_model,
)
from tests.support.marks import slow
from tests.support.memory import place
from tests.support.parity import Reply, assert_close_in_fp16, assert_parity
from tests.support.steady_decode import assert_steady_decode_changes_nothing
from vllm_arc.config.memory_footprint import footprint
from vllm_arc.device import current_device
from vllm_arc.ops import quantize, reference
from vllm_arc.worker.graphs.step_graphs import StepGraphs

pytestmark = pytest.mark.usefixtures("main_device")

# The last is longer than a step, so prefill is chunked, and mixed with decodes.
PROMPTS = random_prompts(1, 12, 90)
FP16, INT4 = {"dtype": "float16"}, {"dtype": "float16", "quantization": "sym_int4"}


def in_int4(oracle):
    """Transformers stacks a layer's experts, which are then no linear layers."""
    for name, stack in oracle.named_parameters():
        for matrix in stack.data if ".experts." in name else ():
            weight = matrix.to(current_device().torch_device, torch.float16)
            matrix.copy_(reference.dequantize(quantize.SCHEMES["sym_int4"](weight)))
    return quantized_like_the_engine(oracle, "sym_int4")


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("nemotron-moe", {}, INT4),
        ("granite4", {}, FP16),
        slow("granite4", {}, INT4),
        slow("nemotron-h", {}, {"dtype": "bfloat16", "mamba_ssm_cache_dtype": "float16"}),
        slow("nemotron-h", {}, INT4),
        slow("nemotron-moe", {"moe_latent_size": 64}, FP16),
        slow("falcon-h1", {}, FP16),
        slow("zamba2", {}, FP16),
        slow("mamba2", {}, FP16),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else value,
)
def test_replayed_and_eager(family, changes, options, tmp_path):
    oracle = tiny_model(family, tmp_path, **changes)
    oracle = in_int4(oracle) if options is INT4 else oracle
    with engine(tmp_path, max_num_batched_tokens=64, enable_prefix_caching=False, **options) as llm:
        runner = model_runner(llm)
        assert runner.fusion_report.problem is None and runner.cudagraph_manager.problem is None
        assert runner.cudagraph_manager.dispatch(3, 3, 1).cg_mode.name == "FULL"
        assert_parity(llm, oracle, PROMPTS)

        states = [part[0].nbytes for layer in mixers(runner) for part in layer.kv_cache]
        caches = footprint(runner.vllm_config).caches
        assert sum(size for size, window in caches if window == 1) == sum(states)
        if family.startswith("nemotron") and not changes:
            inside, _ = decode_step_launches(llm)
            assert not any(name.startswith("torch.") for name in inside[1:])
            assert sum("mamba" in name or "gated_norm" in name for name in inside) >= 2
        if family == "granite4":  # the multipliers of the embedding and of the two mixers
            assert runner.fusion_report.on_torch == {"mul": 3}
        runner.cudagraph_manager = StepGraphs()
        assert_parity(llm, oracle, PROMPTS)


def mixers(runner):
    return [layer for layer in runner.model.modules() if type(layer).__name__ == "MambaMixer2"]


def like_lightning(model, directory):
    """NVIDIA's mix of NVFP4 and FP8, with scales for the KV cache."""
    checkpoints.modelopt(model, directory, "MIXED_PRECISION", side_file=True)
    tensors = copy.deepcopy(load_file(path := directory / "model.safetensors"))
    scales = {f"backbone.layers.1.mixer.{x}_proj.{x}_scale": torch.tensor(0.5) for x in "kv"}
    save_file(tensors | scales, path)


WRITERS = {
    "int4": partial(checkpoints.vllm_packed, layout="awq", bits=4, group_size=64, symmetric=False),
    "int8": partial(checkpoints.vllm_packed, layout="gptq", bits=8, group_size=-1, symmetric=True),
    "fp8": partial(checkpoints.compressed, preset="FP8_DYNAMIC"),
    "mxfp4": partial(checkpoints.compressed, preset="MXFP4A16"),
    "nvfp4": like_lightning,
}


@pytest.mark.slow
@pytest.mark.parametrize("label", WRITERS)
def test_nemotrons_experts_in_each_kind_of_checkpoint(label, tmp_path):
    widths = {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712}
    model = tiny_model("nemotron-moe", tmp_path, n_routed_experts=3, **widths)  # it chooses all
    oracle = checkpoints.with_separate_experts(WRITERS[label], model, tmp_path)
    with loaded(tmp_path, kv_cache_dtype="fp8" if label == "nvfp4" else "auto") as runner:
        ours, theirs = (one.model.layers[3].mixer for one in (runner.model, oracle))
        assert ours.experts.routed_experts.quant_method.experts.label == label
        for tokens in (1, 4):  # the expert GEMV, and the grouped GEMM
            x = torch.randn(tokens, 192).half()
            expected = theirs(x.float()[None])[0].detach()
            assert (ours(place(x)).cpu() - expected).norm() < 0.003 * expected.norm()
        if label == "nvfp4":
            assert runner.model.model.layers[1].mixer.attn._k_scale_float == 0.5


def add_mtp_head(model, directory):
    """Its layers are copies of the model's, and it mostly looks at the last token."""
    body, size, path = model.model, model.config.hidden_size, directory / "model.safetensors"
    tensors = copy.deepcopy(load_file(path))
    for source, layer in ((1, 0), (3, 1)):
        for name in [name for name in tensors if f".layers.{source}." in name]:
            tensors[f"mtp.layers.{layer}.{name.split('.', 3)[3]}"] = tensors[name].clone()
    for name in ("0.enorm", "0.hnorm", "1.final_layernorm"):
        tensors[f"mtp.layers.{name}.weight"] = body.norm_f.weight.data.clone()
    tensors["mtp.layers.0.eh_proj.weight"] = torch.cat([8 * torch.eye(size), torch.eye(size)], 1)
    save_file(tensors, path)


@pytest.mark.parametrize(
    ("method", "options"),
    [("mtp", FP16), slow("mtp", INT4), slow("ngram", FP16), slow(None, FP16)],
    ids=str,
)
def test_prefix_caching_and_drafts(method, options, tmp_path):
    oracle = tiny_model("nemotron-moe", tmp_path, num_nextn_predict_layers=1)
    oracle.model.embeddings.weight.data *= 128  # the next token depends mostly on the last
    oracle.lm_head.weight.data[24:] /= 8  # and tokens recur
    oracle.save_pretrained(tmp_path)
    add_mtp_head(oracle, tmp_path)
    oracle = in_int4(oracle) if options is INT4 else oracle
    drafts = method and {"method": method, "num_speculative_tokens": 3}
    if method == "ngram":
        drafts |= {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    with engine(tmp_path, enable_prefix_caching=True, speculative_config=drafts, **options) as llm:
        runner = model_runner(llm)
        assert runner.fusion_report.problem is None and runner.cudagraph_manager.problem is None
        block = runner.cache_config.mamba_block_size
        shared, *endings = random_prompts(2 * block + 3, 1, block - 12)
        generate(llm, [shared], max_tokens=1)
        outputs = generate(llm, [shared + ending for ending in endings], max_tokens=24, logprobs=5)
        assert all(output.num_cached_tokens for output in outputs)
        # The second reply crossed into a new block, whose state its continuation starts from.
        longer = [*outputs[1].prompt_token_ids, *outputs[1].outputs[0].token_ids]
        outputs += generate(llm, [longer], max_tokens=24, logprobs=5)
        assert_close_in_fp16([Reply.of(output, 24) for output in outputs], oracle)
        assert_steady_decode_changes_nothing(llm)
        if method:
            metrics = {metric.name: metric for metric in llm.get_metrics()}
            accepted = metrics["vllm:spec_decode_num_accepted_tokens"].value
            assert 0 < accepted < 3 * metrics["vllm:spec_decode_num_drafts"].value


@pytest.mark.slow
def test_prefix_caching_without_attention(tmp_path):
    oracle = tiny_model("mamba2", tmp_path)
    shared, ending = random_prompts(70, 9)
    with engine(tmp_path, enable_prefix_caching=True, max_num_batched_tokens=40, **FP16) as llm:
        generate(llm, [shared], max_tokens=1)
        (output,) = generate(llm, [shared + ending], max_tokens=24, logprobs=5)
    assert output.num_cached_tokens
    assert_close_in_fp16([Reply.of(output, 24)], oracle)
