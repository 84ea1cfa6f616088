"""Weights and prefixes in host RAM change no result."""

import pytest
import torch

from tests.support import gguf_files
from tests.support.drafts import add_head, predictable_model
from tests.support.engines import (
    assert_same_tokens,
    engine,
    generate,
    loaded,
    model_runner,
    random_prompts,
    tiny_model,
)
from tests.support.marks import cases
from vllm_arc.config import weight_offload
from vllm_arc.config.memory_footprint import footprint
from vllm_arc.device import pinned_memory
from vllm_arc.device.parking import storages_of
from vllm_arc.tuning.recording import record

pytestmark = pytest.mark.usefixtures("main_device")

MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}


def checkpoint(family, directory, options, **changes):
    if options.get("quantization") == "gguf":
        model = gguf_files.tiny_family(family, directory)
        path = gguf_files.write(directory / "model.gguf", *gguf_files.contents(model))
        return gguf_files.quantized(path, "Q4_K_M")
    if "speculative_config" in options:
        model = predictable_model(family, directory, mtp_num_hidden_layers=1, **changes)
        add_head(model, directory)
    else:
        tiny_model(family, directory, **changes)
    return directory


def replies(llm, prompts):
    outputs = generate(llm, prompts, max_tokens=8, logprobs=1)
    return [(one.outputs[0].token_ids, one.outputs[0].cumulative_logprob) for one in outputs]


def on_the_card(runner):
    return sum(
        storage.nbytes() for storage in storages_of(runner.model) - storages_of(runner.kv_caches)
    )


WEIGHTS = {
    "int4 hybrid experts": ("qwen3.5-moe", {"quantization": "sym_int4", **MTP}),
    "16-bit, by Transformers": ("llama", {}),
    "tied": ("qwen2", {"quantization": "fp8"}),
    "gguf": ("qwen3", {"quantization": "gguf"}),
}


@pytest.mark.parametrize("name", cases(WEIGHTS, slow_ones=list(WEIGHTS)[1:]))
def test_offloaded_weights_leave_the_card_and_give_the_same_replies(name, tmp_path):
    family, options = WEIGHTS[name]
    model, found = checkpoint(family, tmp_path, options), []
    for gib in (0, 1):
        with engine(model, cpu_offload_gb=gib, max_model_len=128, **options) as llm:
            runner = model_runner(llm)
            assert runner.cudagraph_manager.kind and runner.fusion_report.problem is None
            moved = runner.host_weights.nbytes
            found.append((replies(llm, random_prompts(3, 14, 110)), on_the_card(runner), moved))
            if gib and "speculative_config" not in options:
                with torch.inference_mode():
                    tunable = record(lambda runner=runner: runner._dummy_run(1))
                assert all(calls[0].is_attention for calls in tunable.values())
    (expected, whole, _), (actual, left, moved) = found
    assert actual == expected
    assert whole - left >= moved > whole / 5


@pytest.mark.parametrize(
    ("family", "options", "names"),
    [
        ("qwen3.5", {"cpu_offload_params": {"embed_tokens"}}, ["embed_tokens"]),
        ("qwen2", {"cpu_offload_params": {"embed_tokens"}}, ["embed_tokens"]),
        (
            "qwen3",
            {"cpu_offload_params": {"mlp.down_proj", "lm_head"}},
            ["down_proj"] * 2 + ["lm_head"],
        ),
        ("qwen3", {"cpu_offload_gb": 2e-4, "load_format": "dummy"}, ["embed_tokens", "qkv_proj"]),
    ],
    ids=["a table without a prefix", "a tied table", "by name", "by size"],
)
def test_which_weights_move(family, options, names, tmp_path):
    tiny_model(family, tmp_path)
    with loaded(tmp_path, **{"cpu_offload_gb": 1, **options}) as runner:
        moved = {n: p for n, p in runner.model.named_parameters() if pinned_memory.holds(p)}
        assert [name.split(".")[-2] for name in moved] == names
        assert runner.host_weights.nbytes == sum(weight.nbytes for weight in moved.values())
        if family == "qwen3.5":
            assert footprint(runner.vllm_config).host_weight_bytes == runner.host_weights.nbytes


def test_a_table_that_decides_the_fit_moves_by_itself(tmp_path, main_device, monkeypatch):
    tiny_model("llama", tmp_path)
    lines = []
    monkeypatch.setattr(weight_offload.logger, "info", lambda text, *_: lines.append(text))
    monkeypatch.setattr(main_device, "total_memory", lambda: 1 << 29)
    with loaded(tmp_path) as runner:
        moved = [name for name, p in runner.model.named_parameters() if pinned_memory.holds(p)]
    assert moved == ["model.embed_tokens.weight"]
    assert len(lines) == 1 and "goes to host RAM" in lines[0]


def test_a_name_that_matches_nothing_is_refused(tmp_path):
    tiny_model("qwen3", tmp_path)
    options = {"cpu_offload_gb": 1, "cpu_offload_params": {"embed", "o_proj"}}
    with pytest.raises(ValueError, match="names embed, but no"), loaded(tmp_path, **options):
        pass


NO_BOUNDARY = {"turboquant_boundary_layers": 0}
PREFIXES = {
    "drafted hybrid in fp8": ("qwen3.5", {"kv_cache_dtype": "fp8", **MTP}),
    "dense": ("qwen3", {}),
    "hybrid": ("qwen3.5", {}),
    "hybrid with padded pages": ("qwen3.5", {"kv_cache_dtype": "int8_per_token_head"}),
    "hybrid by short units": ("qwen3.5", {"prefix_match_unit": 16}),
    "windows in 4 bits": (
        "gemma3",
        {"kv_cache_dtype": "turboquant_4bit_nc", "additional_config": NO_BOUNDARY},
    ),
    "two formats": ("qwen3", {"kv_cache_dtype": "fp8", "kv_cache_dtype_skip_layers": ["0"]}),
    "latent attention": ("deepseek-v2", {}),
}


@pytest.mark.parametrize("name", cases(PREFIXES, slow_ones=list(PREFIXES)[2:]))
def test_a_prefix_from_the_host_gives_what_one_on_the_card_does(name, tmp_path, monkeypatch):
    monkeypatch.setattr(pinned_memory, "_SLAB_BYTES", 1 << 20)
    family, options = PREFIXES[name]
    # The tiny DeepSeek's own YaRN ends at 512 positions.
    rope = (
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}} if "deep" in family else {}
    )
    model = checkpoint(family, tmp_path, options, max_position_embeddings=1024, **rope)
    options = {"enable_prefix_caching": True, "max_model_len": 1024, **options}
    with engine(model, kv_offloading_size=0.05, **options) as llm:
        runner, prompts = model_runner(llm), random_prompts(900, 601)

        def run():
            outputs = [generate(llm, [p], max_tokens=8, logprobs=1)[0] for p in prompts]
            found = [(o.outputs[0].token_ids, o.outputs[0].cumulative_logprob) for o in outputs]
            assert all(output.outputs[0].finish_reason == "length" for output in outputs)
            return [output.num_cached_tokens for output in outputs], found

        assert run()[0] == [0, 0] and runner.allows_steady_decode
        on_card = run()
        assert min(on_card[0]) >= 256
        while not llm.reset_prefix_cache():  # a step that was scheduled ahead holds its pages
            llm.llm_engine.step()
        for cache in runner.kv_caches:
            cache.view(torch.uint8)[1:].fill_(255)  # NaN in every format
        assert run() == on_card

        llm.sleep(reset_connector=False)
        llm.wake_up()
        assert run() == on_card

        # NaN logits make every stored prefix suspect.
        with monkeypatch.context() as patch:
            logits = runner.model.compute_logits
            patch.setattr(runner.model, "compute_logits", lambda *a: logits(*a).fill_(torch.nan))
            assert generate(llm, prompts[:1])[0].outputs[0].finish_reason == "error"
        assert run()[0] == [0, 0]


@pytest.mark.slow
def test_prefixes_under_pressure_on_both_tiers(tmp_path):
    """Requests are preempted on the card, and evict each other's blocks from the host."""
    tiny_model("qwen3", tmp_path)
    prompts = random_prompts(*[150] * 6)
    options = {"block_size": 16, "num_gpu_blocks_override": 33, "dtype": "float16"}
    with engine(tmp_path, kv_offloading_size=45 * 16384 / 2**30, **options) as llm:
        first, hits = generate(llm, prompts, max_tokens=40, logprobs=2), 0
        for order in (slice(None, None, -1), slice(None), slice(None, None, -2)):
            llm.sleep(reset_connector=False)
            llm.wake_up()
            again = generate(llm, prompts[order], max_tokens=40, logprobs=2)
            hits += sum(output.num_cached_tokens for output in again)
            assert_same_tokens(again, first[order])
        assert hits > 300
