"""Which card is chosen and how much of its memory is planned on, on made-up machines."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
import transformers
from vllm import EngineArgs

from tests.plugin.stand_in import B580, GIB, Xpu
from tests.support.images import describe_qwen3_5_4b
from tests.support.published_shapes import describe
from vllm_arc.config import sizing
from vllm_arc.device import DeviceError, current_device, host_memory
from vllm_arc.device.gpu import GpuDevice
from vllm_arc.device.xpu import XpuDevice
from vllm_arc.worker import kv_memory

ALCHEMIST = {"sub_group_sizes": [8, 16, 32], "has_subgroup_2d_block_io": False}
A770 = {**B580, **ALCHEMIST, "device_id": 0x56A0, "total_memory": 16 * GIB}
B70 = {**B580, "device_id": 0xE223, "total_memory": 32 * GIB}
IGPU = {
    **A770,
    "name": "Intel(R) Iris(R) Xe Graphics",
    "device_id": 0x46A6,
    "total_memory": 30 * GIB,
    "is_integrated_gpu": True,
    "has_subgroup_matrix_multiply_accumulate": False,
}


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.delenv("ZE_AFFINITY_MASK", raising=False)
    return lambda *cards: Xpu(*cards)._install(monkeypatch.setattr)


@pytest.mark.parametrize(
    ("cards", "order"),
    [
        ((IGPU, A770), [1, 0]),
        ((A770, IGPU), [0, 1]),
        ((IGPU, B70, B70), [1, 2, 0]),
        ((B580, B70), [1, 0]),
        ((IGPU,), [0]),
    ],
)
def test_discrete_cards_come_first_unless_the_user_lists_others(machine, cards, order, monkeypatch):
    machine(*cards)
    assert XpuDevice().in_order_of_preference() == order
    assert XpuDevice().torch_device.index == order[0]
    monkeypatch.setenv("ZE_AFFINITY_MASK", "0,1,2")
    assert XpuDevice().in_order_of_preference() == sorted(order)


def test_a_full_card_is_not_taken_for_one_that_cannot_tell(machine, monkeypatch):
    warnings = []
    monkeypatch.setattr(
        "vllm_arc.device.gpu.logger.warning", lambda *a: warnings.append(a[0] % a[1:])
    )
    xpu = machine(B580)
    xpu._free = 40 << 20
    assert XpuDevice().free_memory() == 40 << 20 and not warnings
    xpu._free = None
    assert XpuDevice().free_memory() == 11 * GIB
    assert "support querying" in warnings[0] and "Assuming 11.0 GiB" in warnings[0]


def test_a_driver_that_reports_all_memory_as_free_is_not_believed(machine, monkeypatch):
    warnings = []
    monkeypatch.setattr("vllm_arc.device.gpu.logger.warning", lambda *a: warnings.append(a[1]))
    xpu, device = machine(A770), XpuDevice()
    xpu._free = 16 * GIB
    assert device.free_memory() == 15 * GIB and not warnings  # the card may be idle
    xpu._reserved = 9 * GIB
    assert device.free_memory() == 6 * GIB and "CAP_PERFMON" in warnings[0]
    assert device.max_free_memory() == 7 * GIB


def test_the_allocator_is_held_to_what_is_free(machine, monkeypatch):
    monkeypatch.setattr(GpuDevice, "_own_share", None)
    xpu, device, margin = machine(B580), XpuDevice(), 0.01

    def limit(reserved, free):
        xpu._reserved, xpu._free = reserved * GIB, free * GIB
        device.limit_memory()
        return xpu._share + margin

    assert limit(0, 9) == pytest.approx(9 / 12)
    assert limit(4, 4) == pytest.approx(8 / 12)  # the driver, or another program, took some
    assert limit(4, 6) == pytest.approx(10 / 12)
    xpu._share = 0.5  # the user's own
    assert limit(4, 6) == 0.5 + margin


CGROUPS = {
    "none": {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "max\n"},
    "v2, on a parent": {
        "proc/self/cgroup": "0::/a/b\n",
        "sys/fs/cgroup/a/b/memory.max": "max\n",
        "sys/fs/cgroup/a/memory.max": f"{16 * GIB}\n",
        "sys/fs/cgroup/a/memory.current": f"{9 * GIB}\n",
        "sys/fs/cgroup/a/memory.stat": f"anon 5\ninactive_file {6 * GIB}\n",
    },
    "v1, in a container": {
        "proc/self/cgroup": "5:cpu,cpuacct:/x\n4:memory:/docker/1f\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{16 * GIB}\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{3 * GIB}\n",
    },
}


@pytest.mark.parametrize(
    ("cgroup", "total", "free"),
    [("none", 30, 22), ("v2, on a parent", 16, 11), ("v1, in a container", 16, 11)],
)
def test_an_igpu_shares_the_ram_within_its_cgroup(
    machine, cgroup, total, free, tmp_path, monkeypatch
):
    for name, content in CGROUPS[cgroup].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(host_memory, "ROOT", tmp_path)
    ram = SimpleNamespace(total=32 * GIB, available=24 * GIB)
    monkeypatch.setattr(host_memory.psutil, "virtual_memory", lambda: ram)
    machine(IGPU)._free = 2 * GIB
    device = XpuDevice()
    assert (device.total_memory(), device.free_memory()) == (total * GIB, free * GIB)
    assert 0.9 * free * GIB < device.kv_cache_budget(0.9, 0, lambda: None) < free * GIB


def test_a_cache_of_10_gib_is_allocated_in_pieces_under_4(machine, monkeypatch):
    machine(A770)
    sizes = []

    def zeros(size, dtype, device):
        sizes.append(size)
        return torch.empty(size, dtype=dtype, device="meta")

    monkeypatch.setattr("vllm_arc.device._current", XpuDevice())
    monkeypatch.setattr(torch, "zeros", zeros)
    layers = torch.empty(4, 40960, 8, 16, 256, dtype=torch.bfloat16, device="meta")
    caches = kv_memory.materialize({str(i): layer for i, layer in enumerate(layers)})
    assert sizes == [10 * GIB // 4] * 4 and caches["3"].shape == layers[3].shape
    interleaved = layers.view(40960, 4, 8, 16, 256).unbind(1)
    with pytest.raises(DeviceError, match="under 4 GiB at once"):
        kv_memory.materialize({str(i): layer for i, layer in enumerate(interleaved)})


def test_only_battlemage_cards_have_no_allocation_cap(machine):
    for card, capped in ((A770, True), (IGPU, True), (B70, False)):
        machine(card)
        assert bool(XpuDevice().largest_allocation) == capped


def test_batches_grow_with_the_memory():
    sizes = [sizing.batch_defaults(gib * GIB) for gib in (8, 16, 24, 32)]
    assert sizes == sorted(set(sizes))


@pytest.fixture
def qwen3_8b(tmp_path, monkeypatch):
    monkeypatch.setattr(current_device(), "total_memory", lambda: 12 * GIB)

    def configure(stored=None, **options):
        describe("Qwen/Qwen3-8B", tmp_path, **{"quantization_config": stored} if stored else {})
        return EngineArgs(str(tmp_path), skip_tokenizer_init=True, **options).create_engine_config()

    return configure


def test_the_footprint_counts_every_parameter(qwen3_8b):
    needs = sizing.footprint(qwen3_8b())
    assert needs.weight_bytes == 2 * 8_190_735_360  # the size of the published model
    assert needs.kv_bytes(1000) == 1000 * 144 * 1024
    awq = sizing.footprint(
        qwen3_8b(
            {
                "quant_method": "awq",
                "bits": 4,
                "group_size": 128,
                "zero_point": True,
                "version": "gemm",
            }
        )
    )
    assert needs.weight_bytes - awq.weight_bytes == (16 - 4.125) / 8 * needs.linear


@pytest.mark.parametrize(
    ("options", "bits"),
    [
        ({}, 8.125),
        ({"quantization": "fp8"}, 8.125),
        ({"quantization": None}, 16),
        ({"quantization": "fp8", "stored": {"quant_method": "fp8"}}, 16),
        ({"additional_config": {"quantize_lm_head": False}}, 16),
        ({"additional_config": {"quantize_lm_head": True}}, 4.125),
        ({"hf_overrides": {"tie_word_embeddings": True}}, 16),
        ({"hf_overrides": {"head_dtype": "float16"}}, 16),
        ({"runner": "pooling"}, 16),
    ],
    ids=str,
)
def test_the_bits_of_the_lm_head(options, bits, qwen3_8b):
    assert sizing.footprint(qwen3_8b(**{"quantization": "sym_int4", **options})).head_bits == bits


def advice_for(config, total=12 * GIB, free=12 * GIB):
    """Returns the refusal's first line, and its ways to fit."""
    with pytest.raises(ValueError, match="does not fit") as refusal:
        sizing.check_fit(config, "Arc B580", total, free)
    first, *ways = map(str.strip, str(refusal.value).splitlines())
    return first, ways


def test_a_model_that_cannot_fit_is_refused_with_options_that_do(qwen3_8b):
    def check(**options):
        sizing.check_fit(qwen3_8b(**options), "Arc B580", 12 * GIB, 12 * GIB)

    first, (alone, two) = advice_for(qwen3_8b())
    assert re.search(r"15\.3 GiB for weights and 5\.6 GiB .* 40960 tokens", first)
    cache = "int8_per_token_head"
    assert alone == f"--quantization sym_int8 --kv-cache-dtype {cache} --max-model-len 32768"
    assert two.startswith("--tensor-parallel-size 2 ") and two.endswith("# with a second card")
    check(quantization="sym_int8", kv_cache_dtype=cache, max_model_len=32768)
    check(quantization="sym_int4", max_model_len=-1)
    short = qwen3_8b(quantization="sym_int4", max_model_len=8192)
    assert "closing the other programs" in advice_for(short, free=4 * GIB)[1][0]
    large_cache = qwen3_8b(quantization="sym_int4", kv_cache_memory_bytes=10 * GIB)
    assert advice_for(large_cache)[1][0] == "a smaller --kv-cache-memory-bytes"
    assert advice_for(qwen3_8b(), GIB, GIB)[0].endswith("Use a smaller model.")


def test_the_advice_keeps_the_context_before_it_shortens_it(qwen3_8b):
    given = {"quantization": "sym_int8", "max_model_len": 40960}
    _, (kept, two, shorter) = advice_for(qwen3_8b(**given))
    assert kept == "--quantization sym_int4"
    assert two == "--tensor-parallel-size 2  # with a second card"
    length = int(shorter.removeprefix("--max-model-len "))
    assert 2048 < length < 40960
    for change in ({"quantization": "sym_int4"}, {"max_model_len": length}):
        sizing.check_fit(qwen3_8b(**given | change), "Arc B580", 12 * GIB, 12 * GIB)


def test_a_dense_model_is_offloaded_last_and_only_into_ram_that_is_there(qwen3_8b, monkeypatch):
    config = qwen3_8b(max_model_len=16384, additional_config={"quantize_draft": False})
    monkeypatch.setattr(host_memory, "available", lambda: 24 * GIB)
    offloading, two = advice_for(config, 4 * GIB, 4 * GIB)[1]
    gib = int(re.search(r"--cpu-offload-gb (\d+)  # much slower", offloading)[1])
    options = {"quantization": "sym_int4", "kv_cache_dtype": "int8_per_token_head"}
    fitted = qwen3_8b(**options, max_model_len=16384, cpu_offload_gb=gib)
    sizing.check_fit(fitted, "Arc A310", 4 * GIB, 4 * GIB)
    monkeypatch.setattr(host_memory, "available", lambda: GIB)
    assert advice_for(config, 4 * GIB, 4 * GIB)[1] == [two]


def test_offload_is_suggested_for_a_moe_model_that_is_too_large(tmp_path, monkeypatch):
    """35B parameters, of which 3B are active, in int4 on 12 GiB."""
    shape = {
        "num_hidden_layers": 40,
        "num_experts": 256,
        "moe_intermediate_size": 512,
        "head_dim": 128,
    }
    transformers.Qwen3MoeConfig(
        **shape, architectures=["Qwen3MoeForCausalLM"], dtype="bfloat16"
    ).save_pretrained(tmp_path)
    monkeypatch.setattr(host_memory, "available", lambda: 24 * GIB)
    monkeypatch.setattr(current_device(), "total_memory", lambda: 12 * GIB)

    def check(quantization="sym_int4", **options):
        arguments = EngineArgs(
            str(tmp_path), skip_tokenizer_init=True, quantization=quantization, **options
        )
        sizing.check_fit(arguments.create_engine_config(), "Arc B580", 12 * GIB, 12 * GIB)

    with pytest.raises(ValueError, match="offload_expert_layers") as refusal:
        check(max_model_len=32768, additional_config={"quantize_draft": False})
    cache, setting = re.search(
        r"--kv-cache-dtype (\w+) --additional-config '(.*?)'  # slower", str(refusal.value)
    ).groups()
    assert json.loads(setting)["quantize_draft"] is False  # the user's own keys stay
    check(max_model_len=32768, kv_cache_dtype=cache, additional_config=json.loads(setting))
    with pytest.raises(ValueError, match=r"need 60\.0 GiB of RAM"):
        check(None, additional_config=json.loads(setting))
    for wrong in (
        {"offload_expert_layers": "some"},
        {"resident_experts": 4},
        {"offload_expert_layers": 2, "resident_experts": 0},
    ):
        with pytest.raises(ValueError, match="must be a"):
            check(additional_config=wrong)


def test_qwen3_5_4b_starts_on_a_b580_without_flags(tmp_path, monkeypatch):
    total, free, published = 12_526_497_792, 10.7e9, 9.32e9  # the last includes the MTP head
    describe_qwen3_5_4b(tmp_path)
    monkeypatch.setattr(current_device(), "total_memory", lambda: total)
    config = EngineArgs(str(tmp_path)).create_engine_config()
    model, needs = config.model_config, sizing.footprint(config)
    assert 0.97 * published < needs.weight_bytes < published
    assert needs.kv_bytes(1000) == 1000 * 32 * 1024 + 24 * ((2 << 20) + 3 * 8192 * 2)
    sizing.check_fit(config, "Arc B580", total, free)
    assert model.original_max_model_len == -1 and model.max_model_len < 65536
    assert model.multimodal_config.mm_processor_kwargs == {"max_pixels": 2048 * 32 * 32}
    assert (
        needs.longest_within(free - (published - needs.weight_bytes), model.max_model_len) >= 8192
    )

    chosen = EngineArgs(str(tmp_path), max_model_len=262144).create_engine_config()
    with pytest.raises(ValueError, match="--max-model-len"):
        sizing.check_fit(chosen, "Arc B580", total, free)


def test_an_untied_embedding_moves_to_the_host_only_if_that_decides(qwen3_8b, monkeypatch):
    """In int8 the model takes 8.3 GiB, of which the table is 1.16 GiB."""
    monkeypatch.setattr(host_memory, "available", lambda: 24 * GIB)

    def moves(free, **options):
        config = qwen3_8b(quantization="sym_int8", **options)
        for _ in range(2):
            sizing.check_fit(config, "Arc B580", 12 * GIB, free * GIB)
        settings = config.offload_config.uva
        assert settings.cpu_offload_gb in (0, 2 * 151936 * 4096 / GIB)
        return settings.cpu_offload_params == {"embed_tokens"}

    assert not moves(12) and not moves(12, max_model_len=8192)
    assert (
        moves(8.5) and moves(12, max_model_len=20480) and moves(12, kv_cache_memory_bytes=4 * GIB)
    )
    assert not moves(12, max_model_len=20480, hf_overrides={"tie_word_embeddings": True})
    with pytest.raises(ValueError, match="does not fit"):
        moves(7)
    monkeypatch.setattr(type(current_device()), "is_integrated", True)
    with pytest.raises(ValueError, match="does not fit"):
        moves(12, max_model_len=20480)


def test_offloaded_weights_count_against_the_ram_and_not_the_card(qwen3_8b, monkeypatch):
    config = qwen3_8b(cpu_offload_gb=6, max_model_len=4096)
    assert sizing.footprint(config).weight_bytes == 2 * 8_190_735_360 - 6 * GIB
    monkeypatch.setattr(host_memory, "available", lambda: 7 * GIB)
    sizing.check_fit(config, "Arc B580", 12 * GIB, 12 * GIB)
    monkeypatch.setattr(host_memory, "available", lambda: 5 * GIB)
    with pytest.raises(ValueError, match=r"need 6\.0 GiB of RAM.*--cpu-offload-gb"):
        sizing.check_fit(config, "Arc B580", 12 * GIB, 12 * GIB)
