from types import SimpleNamespace

import pytest
import torch

from tests.support.memory import place, random
from vllm_arc.attention.backend import ArcAttentionBackend, ArcAttentionImpl, ArcAttentionMetadata
from vllm_arc.compilation.passes import attention as attention_pass
from vllm_arc.layers import attention
from vllm_arc.layers.norm import RMSNormOp
from vllm_arc.layers.rotary import HeadsFirstRopeOp, RopeOp
from vllm_arc.ops.attention import RaggedBatch
from vllm_arc.ops.qk_norm_rope import RopeTables

F16 = torch.float16
ENTRY, TABLE = "QK-norm + rotary + cache write", "rotary angles from a table"
FUSED_LAUNCHES = ["qk_norm_rope_kv_write_f16", "decode_f16_64"]


@pytest.fixture
def check(check_fusion, monkeypatch):
    layer = SimpleNamespace(
        layer_name="attention",
        num_heads=4,
        num_kv_heads=2,
        head_size=64,
        head_size_v=64,
        impl=ArcAttentionImpl(4, 64, 0.125, 2),
        attn_backend=ArcAttentionBackend,
        kv_sharing_target_layer_name=None,
    )
    contexts = []

    def inputs(tokens):
        """One sequence. Each of the two runs has a cache of its own, which starts as NaN."""
        lengths, starts, pages = (place(v, torch.int32) for v in ([tokens], [0, tokens], [[0]]))
        batch = ArcAttentionMetadata(RaggedBatch(lengths, starts, pages, int(tokens == 1)), True)
        caches = (place(torch.full((1, 2, 16, 128), torch.nan), F16) for _ in range(2))
        contexts[:] = [(batch, layer, cache, place(torch.arange(tokens))) for cache in caches]
        return random(1, tokens, 512, dtype=F16), place(torch.randint(64, (1, tokens)))

    for module in (attention, attention_pass):
        monkeypatch.setattr(module, "get_attention_context", lambda name: contexts.pop())
    angles = place(torch.rand(64, 32) * 6.3)
    members = {
        "attend": attention.AttentionOp(layer),
        "rotary": RopeOp(RopeTables(angles.cos().half(), angles.sin().half()), 64),
        "heads_first": HeadsFirstRopeOp(),
        "q_norm": RMSNormOp(random(64, dtype=F16), 1e-5, 0.0),
        "k_norm": RMSNormOp(random(64, dtype=F16), 1e-5, 0.0),
        "wide_q_norm": RMSNormOp(random(256, dtype=F16), 1e-5, 0.0),
        "wide_k_norm": RMSNormOp(random(128, dtype=F16), 1e-5, 0.0),
        "frequencies": place(torch.rand(32)),
    }
    return lambda function: check_fusion(function, inputs, token_dim=1, **members)


def per_head(m, q, k):
    q_heads, k_heads = q.unflatten(-1, (-1, 64)), k.view(-1, 2, 64)
    return m.q_norm(q_heads).flatten(1), m.k_norm(k_heads).view(k.shape)


def unchanged(m, q, k):
    return q, k


def like_vllm(before=unchanged, after=unchanged):
    def function(m, qkv, positions):
        q, k, v = qkv[0].split([256, 128, 128], dim=-1)
        return m.attend(*after(m, *m.rotary(*before(m, q, k), positions[0])), v)

    return function


def like_transformers(adjust=lambda positions: positions):
    def function(m, qkv, positions):
        angles = (adjust(positions)[..., None].float() * m.frequencies).repeat(1, 1, 2)
        q, k, v = (
            x.unflatten(-1, (-1, 64)).transpose(1, 2) for x in qkv.split([256, 128, 128], -1)
        )
        q, k = m.heads_first(m.q_norm(q), m.k_norm(k), angles.cos().half(), angles.sin().half())
        return m.attend(*(x.transpose(1, 2).reshape(qkv.shape[1], -1) for x in (q, k, v)))

    return function


@pytest.mark.parametrize("norms", [unchanged, per_head])
def test_vllms_models(check, norms):
    assert check(like_vllm(norms)) == ({ENTRY: 1}, FUSED_LAUNCHES)


def test_transformers_models(check):
    assert check(like_transformers()) == ({ENTRY: 1, TABLE: 1}, FUSED_LAUNCHES)


def test_a_gate_does_not_keep_the_angles_from_a_table(check):
    def function(m, qkv, positions):
        gates = qkv[0, :, 256:]
        return like_transformers()(m, qkv, positions) * gates.sigmoid()

    fired = {ENTRY: 1, "attention + output gate": 1, TABLE: 1}
    assert check(function) == (fired, FUSED_LAUNCHES)


def test_a_rotation_of_the_query_alone_is_left_alone(check):
    def function(m, qkv, positions):
        q, k, v = qkv[0].split([256, 128, 128], dim=-1)
        return m.attend(m.rotary(q, None, positions[0]), k, v)

    assert check(function)[0] == {}


def test_angles_that_depend_on_the_batch_are_not_tabulated(check):
    assert check(like_transformers(lambda positions: positions - positions.min()))[0] == {ENTRY: 1}


def test_a_norm_over_all_heads_stays_a_launch_of_its_own(check):
    fired, launches = check(like_vllm(lambda m, q, k: (m.wide_q_norm(q), m.wide_k_norm(k))))
    assert (fired, launches) == ({ENTRY: 1}, ["rms_norm_f16_8"] * 2 + FUSED_LAUNCHES)


@pytest.mark.parametrize(
    "after",
    [
        per_head,
        lambda m, q, k: (q * 0.5, k),
        lambda m, q, k: (q.view(-1, 2, 2, 64).transpose(1, 2).reshape(-1, 256), k),
        lambda m, q, k: (q, k.view(torch.bfloat16).view(F16)),
    ],
    ids=["normed", "scaled", "heads reordered", "reinterpreted"],
)
def test_other_work_after_the_rotation_is_left_alone(check, after):
    assert check(like_vllm(after=after))[0] == {}


@pytest.mark.parametrize("gate", [torch.sigmoid, torch.tanh])
def test_only_a_sigmoid_gate_joins_attention(check, gate):
    def function(m, qkv, positions):
        gates = qkv[0, :, 256:]
        return like_vllm()(m, qkv, positions) * gate(gates)

    fired, launches = check(function)
    assert (
        (launches == FUSED_LAUNCHES)
        == ("attention + output gate" in fired)
        == (gate is torch.sigmoid)
    )
