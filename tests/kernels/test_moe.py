import pytest
import torch

from tests.kernels.test_quantized_linear import random_quantized
from tests.support.memory import assert_matches, place, random
from vllm_arc.ops import reference
from vllm_arc.ops.activation import RELU_SQUARED
from vllm_arc.ops.moe import experts
from vllm_arc.ops.moe.expert_gemv import max_tokens
from vllm_arc.ops.moe.mlp import expert_mlp
from vllm_arc.ops.moe.routing import Routing, route
from vllm_arc.ops.weight_formats import FP8, INT4, INT8, MXFP4

pytestmark = pytest.mark.usefixtures("gpu_sized_groups")

F16, BF16 = torch.float16, torch.bfloat16
ROUTINGS = {
    "one": {"experts": 1, "top_k": 1},
    "softmax": {"experts": 60, "top_k": 4, "renormalize": False, "scale": 16.0},
    "largest": {"experts": 512, "top_k": 22, "expert_scales": True},
    "more than the cells": {"experts": 72, "top_k": 40},
    "sigmoid": {"experts": 24, "top_k": 3, "sigmoid": True, "bias": True},
    "groups": {"experts": 160, "top_k": 6, "groups": 8, "top_groups": 3},
    "biased groups": {
        "experts": 256,
        "top_k": 8,
        "sigmoid": True,
        "groups": 32,
        "top_groups": 4,
        "bias": True,
        "scale": 2.5,
    },
}


@pytest.mark.parametrize("name", ROUTINGS)
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_routing(name, dtype):
    settings = dict(ROUTINGS[name])
    for key in {"bias", "expert_scales"} & set(settings):
        settings[key] = random(settings["experts"], dtype=torch.float32, scale=0.2)
    by = Routing(**settings)
    logits = random(9, by.experts + 3, dtype=dtype, scale=2.0)[:, : by.experts]  # ties, in bf16
    logits[7], logits[8, ::32] = 0, logits[8, ::32] + 9  # all tied, and the best all in one cell
    (topk_ids, weights), expected = route(logits, by), reference.route(logits, by)
    assert torch.equal(topk_ids, expected[0])
    torch.testing.assert_close(weights, expected[1], rtol=1e-4, atol=1e-7)

    # Padding may hold anything, and must still name experts that exist.
    logits[0], logits[1], logits[2, ::2] = torch.nan, -torch.inf, torch.inf
    for row in route(logits, by)[0].tolist():
        assert len(set(row)) == by.top_k and set(row) <= set(range(by.experts))


class Layer:
    def __init__(
        self,
        dtype,
        form=None,
        group=128,
        count=6,
        hidden=160,
        width=88,
        activation="silu",
        biased=False,
    ):
        def matrix(n, k, zeros):
            return (
                random_quantized(dtype, form, n, k, group, zeros)
                if form
                else random(n, k, dtype=dtype, scale=k**-0.5)
            )

        shapes = *[(width, hidden)] * (1 if activation == RELU_SQUARED else 2), (hidden, width)
        # Only some experts have zero points.
        stored = [
            [matrix(*shape, form in (INT4, INT8) and e % 2) for shape in shapes]
            for e in range(count)
        ]
        self.exact = [[reference.dequantize(m) if form else m for m in three] for three in stored]
        self.packed = [[experts.pack(m, dtype) for m in three] for three in stored]
        self.biases = (
            [random(count, n, dtype=dtype, scale=4.0) for n, _ in shapes] if biased else None
        )
        self.dtype, self.hidden, self.activation = dtype, hidden, activation

    def assemble(self, resident=None):
        return experts.assemble(self.packed, self.activation, self.biases, resident)

    def inputs(self, tokens, top_k=2):
        """Expert 1 is never chosen, and expert 0 always."""
        logits = torch.randn(tokens, len(self.packed))
        logits[:, 0], logits[:, 1] = 3, -30
        topk_ids, weights = reference.route(logits, Routing(len(self.packed), top_k))
        return (
            random(tokens, self.hidden, dtype=self.dtype, scale=0.25),
            place(topk_ids),
            place(weights),
        )

    def check(self, tokens, top_k=2):
        x, *chosen = self.inputs(tokens, top_k)
        shared = random(*x.shape, dtype=self.dtype, scale=0.1)
        layer, values = self.assemble(), self.exact
        if tokens > max_tokens(layer, top_k):  # the grouped GEMM rounds each weight
            values = [[matrix.to(self.dtype) for matrix in three] for three in values]
        expected = reference.expert_mlp(x, values, self.activation, self.biases, *chosen)
        # The activation's result is rounded, and so is each expert's in a grouped GEMM.
        assert_matches(
            expert_mlp(x, layer, *chosen, shared, 0.5),
            expected + shared.float() / 2,
            roundings=10,
        )


@pytest.mark.parametrize("tokens", [1, 9])
def test_another_ranks_experts_add_nothing(tokens):
    layer = Layer(BF16, biased=True)
    x, topk_ids, weights = layer.inputs(tokens, top_k=3)
    remote = (topk_ids == 0) | (topk_ids == 4)
    expected = reference.expert_mlp(
        x, layer.exact, "silu", layer.biases, topk_ids, weights * ~remote
    )
    assert_matches(
        expert_mlp(x, layer.assemble(), topk_ids.where(~remote, -1), weights), expected, 10
    )


@pytest.mark.parametrize("tokens", [0, 1, 7, 70])
def test_sixteen_bit_experts(tokens):
    Layer(F16).check(tokens)


@pytest.mark.parametrize("tokens", [1, 7])
@pytest.mark.parametrize("activation", experts.ACTIVATIONS)
def test_activations_and_biases(tokens, activation):
    Layer(F16, activation=activation, biased=True).check(tokens)


def test_many_pairs_on_few_experts():
    """Each thread of the sort has several pairs, and one expert several blocks of rows."""
    layer = Layer(F16, count=3, hidden=32, width=32)
    x, topk_ids, weights = layer.inputs(300)
    remote = place(torch.rand(300, 2) < 0.3)
    expected = reference.expert_mlp(x, layer.exact, "silu", None, topk_ids, weights * ~remote)
    assert_matches(
        expert_mlp(x, layer.assemble(), topk_ids.where(~remote, -1), weights), expected, 10
    )


def test_several_tokens_on_the_decode_path():
    Layer(BF16, count=24, hidden=64, width=704).check(4, top_k=3)


@pytest.mark.parametrize(
    ("form", "group", "dtype", "tokens"),
    [
        (INT4, 64, BF16, 1),
        (INT4, 64, BF16, 7),
        (INT8, 32, F16, 1),
        (FP8, 128, BF16, 1),
        (MXFP4, 32, BF16, 1),
        (MXFP4, 32, BF16, 7),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_quantized_experts(form, group, dtype, tokens):
    Layer(dtype, form, group, width=96 if form == MXFP4 else 88).check(tokens)


@pytest.mark.slow_if_simulated
@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("form", [INT4, FP8], ids=lambda form: form.name)
def test_ungated_experts_of_nemotrons_width(form, tokens):
    """1,856 values end in the middle of a group of 128."""
    Layer(BF16, form, count=3, hidden=64, width=1856, activation=RELU_SQUARED).check(tokens)


@pytest.mark.parametrize("tokens", [1, 5])
def test_nan_stays_in_its_row(tokens):
    layer = Layer(F16, count=24)
    x, *chosen = layer.inputs(tokens + 1)
    x[0, 3] = torch.nan
    spoilt = expert_mlp(x, layer.assemble(), *chosen).isnan()
    assert spoilt[0].all() and not spoilt[1:].any()


@pytest.mark.parametrize("resident", [1, 3])
def test_offloaded_experts_give_the_same_bits(resident):
    layer = Layer(F16)
    whole, offloaded = layer.assemble(), layer.assemble(resident)
    for tokens in (1, 1, 7, 1, 7, 1, 1):
        x, *chosen = layer.inputs(tokens)
        assert torch.equal(expert_mlp(x, offloaded, *chosen), expert_mlp(x, whole, *chosen))


def test_the_least_recently_used_expert_makes_room():
    records, held = Layer(F16).assemble(resident=3).records, []
    for chosen in ([0, 2], [4], [0], [5], [1, 2, 3, 4]):
        records.fetch(place([chosen], torch.int32))
        held.append(set(records.holder.tolist()))
    assert held == [{0, 1, 2}, {0, 2, 4}, {0, 2, 4}, {0, 4, 5}, {1, 2, 4}]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="At most 512"):
        Routing(513, 2)
    with pytest.raises(ValueError, match="multiple of 32"):
        Layer(F16, hidden=72).assemble()
    layer = Layer(F16)
    layer.packed[3] = Layer(F16, INT4).packed[3]
    with pytest.raises(ValueError, match="differ in format"):
        layer.assemble()
