"""Sleep mode in the test's own process: what it frees, and that the engine wakes as it was."""

import gc
import os

import pytest
import torch
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

from tests.engine.test_lora_and_pooling import adapter
from tests.support.drafts import add_head, predictable_model
from tests.support.engines import engine, model_runner, random_prompts, tiny_model
from tests.support.marks import cases
from vllm_arc.device import DeviceError, current_device, parking

pytestmark = pytest.mark.usefixtures("main_device")

PROMPTS = [{"prompt_token_ids": prompt} for prompt in random_prompts(5, 70, 12)]
SETTINGS = [
    SamplingParams(max_tokens=10, ignore_eos=True, logprobs=1, **sampling)
    for sampling in (
        {"temperature": 0},
        {"seed": 1, "presence_penalty": 1},
        {"seed": 2, "top_k": 9},
    )
]
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
MODELS = {
    "drafted int4 hybrid": (
        "qwen3.5",
        {"quantization": "sym_int4", "kv_cache_dtype": "fp8", **MTP},
    ),
    "offloaded experts": ("qwen3-moe", {"additional_config": {"offload_expert_layers": 1}}),
    "latent attention": ("deepseek-v2", {}),
    "windows and turboquant": (
        "gemma3",
        {
            "kv_cache_dtype": "turboquant_4bit_nc",
            "additional_config": {"turboquant_boundary_layers": 0},
        },
    ),
}


def replies(llm, **options):
    llm.reset_prefix_cache()
    outputs = llm.generate(PROMPTS, SETTINGS, use_tqdm=False, **options)
    return [(one.outputs[0].token_ids, one.outputs[0].cumulative_logprob) for one in outputs]


def across_a_sleep(llm, mode, **options):
    """Sleeps in the middle of a request, and steps while asleep. Returns the request's tokens.

    With no mode, the request is only paused and preempted, and so takes the same steps.
    """
    core = llm.llm_engine
    while not llm.reset_prefix_cache(reset_connector=True):
        core.step()
    name = core.add_request(f"in flight: {mode}", PROMPTS[1], SETTINGS[0])
    outputs = core.step() + core.step()
    if mode:
        llm.sleep(1, mode, **options)
        outputs += core.step() + core.step()
        llm.wake_up()
    else:
        llm.sleep(0, "keep")
        llm.reset_prefix_cache(reset_running_requests=True)
        llm.wake_up()
    if mode == "abort":
        core.abort_request([name], internal=True)
    while core.has_unfinished_requests():
        outputs += core.step()
    return outputs and outputs[-1].outputs[0].token_ids


def held():
    """Returns what torch holds on a GPU. On the CPU it adds up every tensor that Python knows, but
    for the host's side of the runner's buffers, which NumPy shares."""
    gc.collect()
    if (device := current_device()).is_gpu:
        device.release_cached_memory()
        return device.reserved_memory()
    tensors = (one for one in gc.get_objects() if type(one).__base__ and torch.is_tensor(one))
    storages = {torch.Tensor.untyped_storage(tensor) for tensor in tensors}
    return sum(one.nbytes() for one in storages if one.device.type == "cpu" and one.resizable())


def graphs_of(llm):
    graphs = model_runner(llm).cudagraph_manager
    return graphs.kind, graphs._sizes, graphs.drafts and list(graphs.drafts._graphs)


@pytest.mark.parametrize("name", cases(MODELS, slow_ones=list(MODELS)[1:]))
def test_both_levels_free_the_memory_and_wake_to_the_same_replies(name, tmp_path, monkeypatch):
    monkeypatch.setattr(parking, "_PIECE_BYTES", 100_000)
    family, options = MODELS[name]
    if "speculative_config" in options:
        add_head(predictable_model(family, tmp_path, mtp_num_hidden_layers=1), tmp_path)
    else:
        tiny_model(family, tmp_path)
    # A GPU's allocator works in segments of 2 MiB and more. On the CPU the weights must matter.
    cache = (2 << 30) if current_device().is_gpu else (4 << 20)
    before = held()
    with engine(tmp_path, enable_sleep_mode=True, kv_cache_memory_bytes=cache, **options) as llm:
        expected, graphs = replies(llm), graphs_of(llm)
        assert graphs[0] and bool(graphs[2]) == ("speculative_config" in options)
        awake, shared = held() - before, 1 << 20  # all engines share the kernels' arrival counters
        for level in (1, 2, 2):
            llm.sleep(level)
            asleep = held() - before
            print(f"Level {level} leaves {asleep} of {awake} bytes.")
            assert asleep - shared < 0.02 * awake
            clutter = torch.full((1 << 20,), torch.nan, device=current_device().torch_device)
            assert llm.wake_up() and graphs_of(llm) == graphs
            del clutter
            assert replies(llm) == expected
        assert across_a_sleep(llm, "keep") == across_a_sleep(llm, None)
        across_a_sleep(llm, "abort")
        assert replies(llm) == expected


class TestOneEngine:
    @pytest.fixture(scope="class")
    def directory(self, tmp_path_factory):
        directory = tmp_path_factory.mktemp("model")
        adapter(tiny_model("llama", directory), directory / "adapter", 8, "all-linear")
        return directory

    @pytest.fixture(scope="class")
    def llm(self, directory):
        options = {"quantization": "sym_int8", "enable_lora": True, "cpu_offload_gb": 2e-4}
        with engine(directory, kv_offloading_size=0.01, **options) as llm:
            yield llm

    @pytest.fixture(autouse=True)
    def the_replies_stay(self, llm):
        def anew():
            llm.reset_prefix_cache(reset_connector=True)
            return replies(llm)

        expected = anew()
        yield
        assert not llm.llm_engine.is_sleeping() and graphs_of(llm)[0]
        assert anew() == expected

    def test_adapters_stay_loaded_and_wait_for_the_weights(self, llm, directory):
        lora = LoRARequest("a", 1, str(directory / "adapter"))
        expected = replies(llm, lora_request=lora)
        llm.sleep()
        with pytest.raises(DeviceError, match=r"asleep\. Wake it up before add_lora"):
            llm.llm_engine.add_lora(LoRARequest("b", 2, lora.path))
        llm.wake_up()
        assert replies(llm, lora_request=lora) == expected != replies(llm)

    def test_vllms_recipe_for_level_2(self, llm, directory):
        def recipe():
            llm.sleep(2)
            assert not llm.wake_up(["weights"])
            try:
                llm.collective_rpc("reload_weights")
            finally:
                assert llm.wake_up(["kv_cache"])

        recipe()
        os.utime(directory / "model.safetensors")
        with pytest.raises(ValueError, match="does not serve reload_weights"):
            recipe()

    def test_level_2_writes_the_weights_only_once(self, llm, monkeypatch):
        llm.sleep(2)
        llm.wake_up()
        sleep = llm.collective_rpc(lambda worker: worker._sleep)[0]
        file, written = sleep._on_disk, []
        monkeypatch.setattr(file, "write", lambda data, w=file.write: written.append(w(data)))
        replies(llm)
        llm.sleep(2)
        assert 0 < sum(written) < sleep.parked["weights"].nbytes / 4
        llm.wake_up()

    @pytest.mark.parametrize("reset_connector", [True, False])
    def test_a_running_request_beside_the_host_tier(self, llm, reset_connector):
        (whole,) = llm.generate(PROMPTS[1], SETTINGS[0], use_tqdm=False)
        kept = across_a_sleep(llm, "keep", reset_connector=reset_connector)
        assert list(kept) == list(whole.outputs[0].token_ids)
        across_a_sleep(llm, "abort", reset_connector=reset_connector)

    def test_the_kv_cache_alone(self, llm):
        llm.sleep(0)
        llm.release_kv_cache_memory()
        assert not any(cache.untyped_storage().nbytes() for cache in model_runner(llm).kv_caches)
        assert llm.wake_up(["kv_cache"])

    def test_a_card_that_is_taken_leaves_it_asleep(self, llm, monkeypatch):
        device, allocate = current_device(), parking.Parked.allocate
        llm.sleep()
        asleep = held()

        def run_out(parked):
            allocate(parked)
            raise torch.OutOfMemoryError("out of memory")

        for owner, name, stand_in, message in (
            (device, "max_free_memory", lambda: 1 << 20, r"only 0\.00 GiB is free"),
            (parking.Parked, "allocate", run_out, r"did not grant .* \(out of memory\)"),
        ):
            with monkeypatch.context() as patch:
                patch.setattr(owner, name, stand_in)
                with pytest.raises(DeviceError, match=f"stays asleep: .*{message}. Close the"):
                    llm.wake_up()
            assert llm.llm_engine.is_sleeping() and held() <= asleep
        assert llm.wake_up()

    def test_a_full_disk_leaves_it_awake(self, llm, monkeypatch):
        def full(_):
            raise OSError(28, "No space left on device")

        monkeypatch.setattr(os, "fsync", full)
        with pytest.raises(DeviceError, match=r"keeps its memory: .*No space left"):
            llm.sleep(2)


@pytest.mark.slow
def test_engines_of_one_process_sleep_apart(tmp_path):
    """vLLM gives them the same RoPE table."""
    tiny_model("qwen3", tmp_path)
    # The rehearsal's sleep also frees cuBLAS's workspace, which the other's graphs would use.
    with engine(tmp_path, enforce_eager=current_device().is_gpu) as first:
        expected = replies(first)
        options = {"max_model_len": 512, "kv_cache_memory_bytes": 8 << 20, "max_num_seqs": 8}
        second = LLM(str(tmp_path), skip_tokenizer_init=True, **options)
        its_own = replies(second)
        second.sleep()
        assert replies(first) == expected
        second.wake_up()
        assert replies(second) == its_own
        second.llm_engine.engine_core.shutdown()
