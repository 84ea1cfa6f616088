"""Quantized caches: the writer against the reference, and attention against what was written."""

import random
from dataclasses import replace

import pytest
import torch

from tests.support import memory
from tests.support.attention import problem
from tests.support.launches import launches
from tests.support.marks import slow
from tests.support.memory import assert_matches, place
from tests.support.packed import unpack
from vllm_arc.device import use_device
from vllm_arc.ops import attention_geometry, reference
from vllm_arc.ops.kv_cache_formats import FORMATS, KVCacheFormat, slot_bytes
from vllm_arc.ops.qk_norm_rope import QKNorm, RopeTables, qk_norm_rope_kv_write, write_packed

pytestmark = pytest.mark.usefixtures("gpu_sized_groups")

F16 = torch.float16
NAMES = [name for name in FORMATS if name != "fp8_e4m3"]
MIXED = [(1, 300), (3, 17), (1, 1), (21, 37), (40, 40)]


def kv_format(name, head_size=64):
    return KVCacheFormat(name, head_size, *((0.5, 2.0) if name.startswith("fp8") else ()))


def empty_cache(stored, pages=2, kv_heads=2):
    return place(
        torch.full((pages, kv_heads, 32, slot_bytes(stored.name, stored.head_size)), 255),
        torch.uint8,
    )


@pytest.mark.parametrize("name", NAMES)
def test_the_fused_writer(name, dtype):
    stored, tokens = kv_format(name, 128), 40
    q, k, v = (memory.random(tokens, heads, 128, dtype=dtype) for heads in (4, 2, 2))
    k[1], v[1], v[2] = 0, 0, 3  # vectors without a length or a range
    v[3] *= 2000  # beyond E4M3
    v[4] /= 2000
    angles = place(torch.rand(9, 48) * 6.3)
    rope, positions = (
        RopeTables(angles.cos().to(dtype), angles.sin().to(dtype)),
        place(torch.randint(9, (tokens,))),
    )
    norms = QKNorm(*memory.random(2, 128, dtype=dtype), 1e-5)
    slots, cache = place(torch.randperm(64)[:tokens]), empty_cache(stored)
    slots[7] = -1
    ours = qk_norm_rope_kv_write(
        cache, q, k.flatten(1), v.flatten(1), slots, rope, positions, norms, stored
    )

    queries, keys = reference.qk_norm_rope_kv_write(q, k, rope, positions, norms)
    assert_matches(ours, reference.hadamard(queries) if stored.transforms else queries)
    expected, actual = (
        reference.as_cached(keys, v, stored),
        unpack(cache, stored).transpose(1, 2).flatten(0, 1),
    )
    if stored.transforms:
        expected[..., :128] = reference.hadamard(expected[..., :128])
    live = slots >= 0
    same = (
        torch.isclose(actual[slots[live]], expected[live], rtol=2e-3, atol=1e-6)
        .unflatten(2, (2, 128))
        .all(-1)
    )
    assert (~same).sum() <= 2  # a value at the border between two codes may get the other one
    untouched = place(torch.ones(64, dtype=torch.bool)).index_fill(0, slots[live], False)
    assert actual[untouched].isnan().all()


@pytest.mark.parametrize("name", ["fp8", "fp8_e5m2"])
def test_every_16_bit_value_rounds_as_in_torch(name, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype).nan_to_num(0)
    keys, values = place(values).view(2, 64, 2, 256)
    stored = KVCacheFormat(name, 256)
    write_packed(cache := empty_cache(stored), keys, values, place(torch.arange(64)), stored)
    assert torch.equal(
        unpack(cache, stored).transpose(1, 2).flatten(0, 1),
        reference.as_cached(keys, values, stored),
    )


@pytest.mark.parametrize("name", NAMES)
def test_a_mixed_batch(name, dtype):
    problem(MIXED, dtype, decode_tokens=3, capacity=1024).pack(kv_format(name)).check()


@pytest.mark.parametrize(
    ("head_size", "name"),
    [
        (32, "turboquant_3bit_nc"),
        slow(96, "int8_per_token_head"),
        (128, "turboquant_4bit_nc"),
        slow(160, "fp8"),
        (256, "turboquant_k3v4_nc"),
        slow(512, "turboquant_k8v4"),
    ],
)
def test_head_sizes(head_size, name):
    problem([(1, 150), (19, 35)], F16, head_size, kv_heads=1).pack(
        kv_format(name, head_size)
    ).check()


@pytest.mark.parametrize("seed", range(10))
def test_random_batches(seed):
    draw = random.Random(seed)
    q_lens = sorted(draw.choice([1, 2, draw.randint(1, 40)]) for _ in range(3))
    problem(
        [(q, q + draw.randrange(200)) for q in q_lens],
        F16,
        kv_heads=draw.randint(1, 3),
        group=draw.randint(1, 7),
        page_size=draw.choice([16, 48, 128]),
        decode_tokens=2,
        **{option: draw.random() < 0.4 for option in ("sinks", "alibi", "gated")},
        window=draw.choice([None, 5, 70]),
        soft_cap=draw.choice([None, 4.0]),
    ).pack(kv_format(NAMES[seed % len(NAMES)])).check()


@pytest.mark.parametrize("name", NAMES)
def test_64_decodes_agree_with_one_prefill(name):
    whole = problem([(64, 64)], F16, kv_heads=1).pack(kv_format(name))
    expected = whole.run().float()
    for token in range(64):
        batch = replace(
            whole.batch,
            kv_lens=place([token + 1], torch.int32),
            cu_q_lens=place([0, 1], torch.int32),
            decodes=1,
        )
        step = replace(whole, queries=whole.queries[token : token + 1], batch=batch)
        assert_matches(step.run(), expected[token : token + 1], roundings=5)


@pytest.mark.parametrize("name", [None, "fp8"])
def test_long_work_is_split_into_launches(name, monkeypatch, each_device):
    whole = problem([*[(1, 300)] * 6, (200, 210)], F16, kv_heads=4, group=4, capacity=1024)
    expected = (whole.pack(kv_format(name)) if name else whole).run()
    monkeypatch.setitem(attention_geometry.CORE_OPERATIONS, each_device.manifest.target, 1)
    monkeypatch.setattr(each_device, "card", replace(each_device.card, cores=5))
    with launches() as names:
        actual = whole.run()
    assert all(sum(phase in name for name in names) > 2 for phase in ("prefill", "decode"))
    assert_matches(actual[:-2], expected[:-2].float(), roundings=5)


@pytest.mark.parametrize("merges_itself", [None, False])
def test_splits_that_even_out_the_waves_leave_short_sequences_whole(merges_itself, monkeypatch):
    monkeypatch.setattr(attention_geometry, "_wave", lambda *_: 2)
    whole = problem([(1, 512), (1, 513), (1, 1100)], kv_heads=1).pack(kv_format("fp8"))
    with launches() as names:
        whole.check(merges_itself=merges_itself)
    assert any("merge_splits" in name for name in names) == (merges_itself is False)


def test_two_tiles_of_queries(each_device):
    """Five tokens of seven heads fill both tiles, and then a part of the next work-group's."""
    names = each_device.manifest.alternatives("packed_decode_bf16_128")
    if not names:
        pytest.skip("the target has one tiling")
    drafts = problem([(5, 130), (2, 9)], head_size=128, kv_heads=1, group=7, decode_tokens=5)
    drafts.pack(kv_format("turboquant_4bit_nc", 128))
    use_device(each_device.with_alternative(*names))
    try:
        drafts.check(merges_itself=True)
    finally:
        use_device(each_device)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"turboquant_4bit_nc with heads of 96.*powers of two"):
        KVCacheFormat("turboquant_4bit_nc", 96)
    with pytest.raises(ValueError, match="multiples of 32"):
        KVCacheFormat("fp8", 80)
    with pytest.raises(ValueError, match="scales must be positive"):
        KVCacheFormat("fp8", 64, 0.0)
    with pytest.raises(ValueError, match="must be bytes of"):
        replace(
            problem([(1, 3)], F16).pack(kv_format("fp8")), kv_format=kv_format("turboquant_k8v4")
        ).run()
