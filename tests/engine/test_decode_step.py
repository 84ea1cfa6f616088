"""What a decode step launches, what its graphs touch, and what happens when either goes wrong."""

import contextlib

import pytest
import torch

from benchmarks import workloads
from tests.support.engines import (
    engine,
    generate,
    model_runner,
    random_prompts,
    tiny_model,
)
from tests.support.launches import launches
from tests.support.parity import assert_parity
from vllm_arc.compilation import trace_cache
from vllm_arc.device.cards import DISCRETE
from vllm_arc.device.graphs import KINDS, Graph
from vllm_arc.worker.graphs.step_graphs import StepGraphs

pytestmark = pytest.mark.usefixtures("main_device")

SHAPES = {
    "llama": {},
    "qwen3": {},
    "qwen2": {"hidden_size": 896, "num_attention_heads": 14, "num_hidden_layers": 24},
}
COPIES = ("torch.copy_", "torch.to", "torch._to_copy")
READS = ("torch.item", "torch._local_scalar_dense")


def decode_step_launches(llm):
    """Returns the launches of one greedy step without graphs: inside the model, and around it."""
    runner, steps = model_runner(llm), []
    runner.cudagraph_manager = StepGraphs()
    with launches() as names:
        runner.model.register_forward_pre_hook(lambda *_: steps.append(len(names)))
        runner.model.register_forward_hook(lambda *_: steps.append(len(names)))
        generate(llm, random_prompts(4), max_tokens=4)
    begin, end, next_begin = steps[2:5]
    return names[begin:end], names[end:next_begin]


@pytest.mark.parametrize(
    ("family", "quantization"), [("llama", "sym_int4"), ("qwen2", None), ("qwen3", None)]
)
def test_launches(family, quantization, tmp_path, main_device, monkeypatch):
    layers = tiny_model(family, tmp_path, **SHAPES[family]).config.num_hidden_layers
    graphless = {"cudagraph_mode": "NONE"}
    with engine(
        tmp_path, dtype="float16", quantization=quantization, compilation_config=graphless
    ) as llm:
        if not main_device.is_gpu:  # a card splits attention, and needs a launch to merge it
            monkeypatch.setattr(main_device, "card", DISCRETE[0xE20B])
        (look_up, first_norm, *inside, last_norm), around = decode_step_launches(llm)
    assert look_up == "torch.embedding" and first_norm == last_norm and "rms_norm" in last_norm
    assert not [name for name in inside if name.startswith("torch.")]
    assert len(inside) == 7 * layers
    # On the CPU device, the runner's own arithmetic on the host cannot be told from the device's.
    on_host = () if main_device.is_gpu else ("torch.max", *READS)
    rest = [
        look_up,
        first_norm,
        last_norm,
        *(name for name in around if name not in (*COPIES, *on_host)),
    ]
    print(f"{len(rest)} launches and {sum(name in COPIES for name in around)} copies besides")
    assert len(rest) <= 20 and not set(READS) & set(rest)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("llama")
    return directory, tiny_model("llama", directory)


class TestGraphs:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, checkpoint):
        with engine(
            checkpoint[0],
            dtype="float16",
            block_size=16,
            enable_prefix_caching=False,
            kv_cache_memory_bytes=1 << 20,
        ) as started:
            yield started

    def test_steps_are_padded_to_buckets_and_replayed(self, llm, monkeypatch):
        graphs, replayed = model_runner(llm).cudagraph_manager, []
        replay = graphs._replay
        monkeypatch.setattr(
            graphs, "_replay", lambda m, n: replayed.append((m.name, n)) or replay(m, n)
        )
        generate(llm, random_prompts(3, 4, 5), max_tokens=3)
        assert replayed == [("PIECEWISE", 16), ("FULL", 4), ("FULL", 4)]

    def test_the_benchmark_times_steps_of_every_stream_and_leaves_no_request(self, llm):
        for sampling in workloads.SAMPLING.values():
            with workloads.decoding(llm.llm_engine, 3, 5, sampling):
                assert [len(llm.llm_engine.step()) for _ in range(2)] == [3, 3]
            assert workloads.answer_one_prompt(llm.llm_engine, 9) > 0
            assert not llm.llm_engine.has_unfinished_requests()

    def test_padded_rows_write_nothing_and_read_nothing_stale(self, llm, checkpoint):
        generate(llm, random_prompts(20, 20, 20, 20), max_tokens=3)  # leaves a stale fourth row
        caches = model_runner(llm).kv_caches
        with torch.inference_mode():
            for one in caches:
                one.fill_(torch.nan)
        assert_parity(llm, checkpoint[1], random_prompts(3, 4, 5), new_tokens=6)
        with torch.inference_mode():
            for one in caches:
                assert (~one.isnan()).any(-1).any(1).sum() == 3 + 4 + 5 + 3 * 5
                one.zero_()

    @pytest.mark.parametrize("fault", ["raises", "does nothing", "skips a part"])
    def test_a_faulty_graph_means_eager_steps(self, fault, llm, checkpoint, monkeypatch):
        def replay(graph):
            if fault == "raises":
                raise RuntimeError("UR_RESULT_ERROR_UNSUPPORTED_FEATURE")
            for step in graph.steps[1:] if fault == "skips a part" else []:
                step()

        runner = model_runner(llm)
        monkeypatch.setattr(Graph, "replay", replay)
        monkeypatch.setattr(runner, "cudagraph_manager", StepGraphs())
        runner.capture_graphs()
        expected = "UNSUPPORTED_FEATURE" if fault == "raises" else "differs from an eager step"
        assert expected in runner.cudagraph_manager.problem
        assert_parity(llm, checkpoint[1], random_prompts(3, 20), new_tokens=4)

    def test_each_kind_of_graph_gives_the_same_replies(self, llm, main_device, monkeypatch):
        runner, replies = model_runner(llm), []
        for kind in main_device.supported_graphs():
            monkeypatch.setenv("VLLM_ARC_GRAPHS", kind)
            monkeypatch.setattr(runner, "cudagraph_manager", graphs := StepGraphs())
            runner.capture_graphs()
            assert graphs.kind == kind
            outputs = generate(llm, random_prompts(3, 4, 5), max_tokens=12, logprobs=3)
            replies.append([output.outputs[0].logprobs for output in outputs])
        assert all(reply == replies[0] for reply in replies)

    def test_a_faulty_kind_of_graph_gives_way_to_the_next(
        self, llm, checkpoint, main_device, monkeypatch
    ):
        capturing, runner = main_device.capturing, model_runner(llm)

        @contextlib.contextmanager
        def with_faults(kind):
            if kind == "native":
                raise RuntimeError("UR_RESULT_ERROR_UNSUPPORTED_FEATURE")
            with capturing("list") as new_graph:

                def one_that_does_nothing(piecewise):
                    graph = new_graph(piecewise)
                    graph.replay = lambda: None
                    return graph

                yield one_that_does_nothing if kind == "sycl" else new_graph

        monkeypatch.delenv("VLLM_ARC_GRAPHS", raising=False)
        monkeypatch.setattr(main_device, "supported_graphs", lambda: tuple(KINDS))
        monkeypatch.setattr(main_device, "capturing", with_faults)
        monkeypatch.setattr(runner, "cudagraph_manager", graphs := StepGraphs())
        runner.capture_graphs()
        assert (graphs.kind, graphs.problem) == ("list", None)
        assert_parity(llm, checkpoint[1], random_prompts(3, 20), new_tokens=4)


def test_traces_are_cached_until_anything_changes(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    keys, key = [], trace_cache.key
    monkeypatch.setattr(trace_cache, "key", lambda *given: keys.append(given) or key(*given))
    for cached in (False, True):
        with engine(checkpoint[0], dtype="float16") as llm:
            report = model_runner(llm).fusion_report
            assert report.cached == cached and report.fused
            assert_parity(llm, checkpoint[1], random_prompts(9), new_tokens=4)

    config, module, arguments = keys[-1]
    seen = {key(config, module, arguments), key(config, module, {**arguments, "use_cache": True})}
    for owner, name, value in (
        (config.compilation_config, "splitting_ops", ["vllm::unified_attention_with_output"]),
        (config.model_config.hf_config, "rms_norm_eps", 0.5),
        (module.layers[1].self_attn, "scaling", 0.5),
    ):
        monkeypatch.setattr(owner, name, value)
        seen.add(key(config, module, arguments))
    assert len(seen) == 5


def test_a_stale_or_damaged_trace_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    source, trace = tmp_path / "model.py", [{"kind": "tokens", "count": 11}]
    source.write_text("1")
    trace_cache.store("entry", trace, [source])
    assert trace_cache.load("entry") == trace
    stored = next(tmp_path.rglob("entry.json"))
    intact = stored.read_text()
    for damaged in (intact[:-5], intact.replace('"count": 11', '"count": 12'), "[]"):
        stored.write_text(damaged)
        assert trace_cache.load("entry") is None
    stored.write_text(intact)
    source.write_text("2")
    assert trace_cache.load("entry") is None


def test_a_model_that_cannot_be_traced_is_served_unfused(checkpoint, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    def with_a_graph_break(*args, forward=LlamaDecoderLayer.forward, **kwargs):
        torch._dynamo.graph_break()
        return forward(*args, **kwargs)

    monkeypatch.setattr(LlamaDecoderLayer, "forward", with_a_graph_break)
    monkeypatch.setattr(trace_cache, "load", lambda entry: None)
    with engine(checkpoint[0], dtype="float16") as llm:
        runner = model_runner(llm)
        assert "graph_break" in runner.fusion_report.problem
        assert runner.cudagraph_manager.problem is None
        assert_parity(llm, checkpoint[1], random_prompts(9, 30))
