"""Small problems for each kind of kernel. Each gives pairs of a result and its reference.

Operands are made on the host and references computed there, so nothing that is being tested has a
part in its own oracle. Sizes end in the middle of tiles, pages and slabs.
"""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.ops import (
    activation,
    attention,
    int8_linear,
    linear,
    norm,
    quantize,
    quantized_linear,
    reference,
    rotary,
    sampling,
)
from vllm_arc.ops.gated_delta import GatedDeltaParams, StateBatch, gated_delta
from vllm_arc.ops.kv_cache_formats import KVCacheFormat, slot_bytes
from vllm_arc.ops.lora import add_lora
from vllm_arc.ops.moe import experts
from vllm_arc.ops.moe.mlp import expert_mlp
from vllm_arc.ops.moe.routing import Routing, route
from vllm_arc.ops.qk_norm_rope import (
    QKNorm,
    RopeTables,
    qk_norm_rope_kv_write,
    transform_queries,
    write_packed,
)
from vllm_arc.ops.weight_formats import FP8, QuantizedWeight, WeightFormat

Pairs = Iterator[tuple[Tensor, Tensor]]


def copied(value: Any, to: torch.device) -> Any:
    """A tensor, or a dataclass with its tensors."""
    if isinstance(value, Tensor):
        return value.to(to, copy=True)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{f.name: copied(getattr(value, f.name), to) for f in fields(value)})
    return value


def _there(value: Any) -> Any:
    return copied(value, current_device().torch_device)


def _compare(ours: Any, oracle: Any, *operands: object) -> Pairs:
    actual, expected = ours(*map(_there, operands)), oracle(*operands)
    yield from (
        zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]
    )


def _random(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape).to(dtype)


def _ints(*values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def norms(dtype: torch.dtype, width: int) -> Pairs:
    x, residual, weight = _random(dtype, 3, width), _random(dtype, 3, width), _random(dtype, width)
    yield from _compare(norm.rms_norm, reference.rms_norm, x, weight, 1e-5)
    yield from _compare(norm.add_rms_norm, reference.add_rms_norm, x, residual, weight, 1e-5, 1.0)


def norm_to_int8(dtype: torch.dtype) -> Pairs:
    x = _random(dtype, 3, 1024)
    codes, scales = norm.rms_norm_to_int8(_there(x), None, None, 1e-5, 0.0, None)
    yield codes.cpu() * scales.cpu()[:, None], reference.rms_norm(x, None, 1e-5)


def activations(dtype: torch.dtype, width: int) -> Pairs:
    for name in activation.ACTIVATIONS:
        yield from _compare(
            activation.gated_activation,
            reference.gated_activation,
            _random(dtype, 3, 2 * width),
            name,
        )


def rope(dtype: torch.dtype) -> Pairs:
    q, k, v = _random(dtype, 5, 6, 128), _random(dtype, 5, 2, 128), _random(dtype, 5, 2, 128)
    by, positions = RopeTables(*_random(dtype, 2, 9, 64)), torch.randint(9, (5,))
    yield from _compare(rotary.rotary, reference.rotary, q, k, by.cos, by.sin, positions)

    head_norms = QKNorm(_random(dtype, 128), _random(dtype, 128), 1e-5)
    slots, expected = torch.tensor([31, 0, -1, 16, 7]), torch.ones(2, 2, 16, 256)
    queries, keys = reference.qk_norm_rope_kv_write(q, k, by, positions, head_norms)
    cache, flat = _there(expected.to(dtype)), (x.flatten(1) for x in (q, k, v))
    yield (
        qk_norm_rope_kv_write(cache, *map(_there, (*flat, slots, by, positions, head_norms))),
        queries,
    )
    reference.write_cache(expected, keys, v.float(), slots)
    yield cache, expected
    attention.write_cache(cache, _there(k), _there(v), _there(slots))
    reference.write_cache(expected, k.float(), v.float(), slots)
    yield cache, expected


def paged_attention(
    dtype: torch.dtype, head_size: int, decode: bool, stored_as: str | None = None
) -> Pairs:
    """Decode is long enough to be split. Slots past a sequence's end hold NaN."""
    q_lens, kv_lens = ((2, 1), (290, 17)) if decode else ((21, 2), (37, 17))
    content = head_size if head_size == attention.MLA_HEAD_SIZE else 2 * head_size
    cache, table = _random(dtype, 40, 1, 16, content), torch.randperm(40).int().view(2, 20)
    for pages, length in zip(table, kv_lens, strict=True):
        cache[pages[length // 16], :, length % 16 :] = torch.nan
    batch = attention.RaggedBatch(
        _ints(*kv_lens), _ints(0, q_lens[0], sum(q_lens)), table, 2 * decode, 2
    )
    scoring = attention.Scoring(head_size**-0.5, sinks=torch.randn(3))

    queries = _random(dtype, sum(q_lens), 3, head_size)
    there, inputs, kv_format = _there(cache), _there(queries), None
    if stored_as:
        kv_format, halves = (
            KVCacheFormat(stored_as, head_size),
            there.flatten(0, 2)[:, None].chunk(2, -1),
        )
        there = there.new_empty((40, 1, 16, slot_bytes(stored_as, head_size)), dtype=torch.uint8)
        write_packed(there, halves[0], halves[1], _there(torch.arange(640)), kv_format)
        inputs = transform_queries(there, inputs, kv_format)
        cache = reference.as_cached(cache[..., :head_size], cache[..., head_size:], kv_format)
    out = torch.zeros_like(inputs)
    attention.ragged_paged_attention(
        out, inputs, there, _there(batch), _there(scoring), None, kv_format
    )
    yield out, reference.ragged_paged_attention(queries, cache, batch, scoring)


def lora(dtype: torch.dtype) -> Pairs:
    y, x, a, b = (
        _random(dtype, *shape) for shape in ((3, 1100), (3, 200), (2, 8, 200), (2, 1100, 8))
    )
    chosen = torch.tensor([1, -1, 0])
    add_lora(ours := _there(y), *map(_there, (x, a, b, chosen)))
    yield ours, reference.add_lora(y, x, a, b, chosen)


def delta_rule(dtype: torch.dtype, chunked: bool) -> Pairs:
    """One sequence goes on from a state, and one starts on a page of NaN."""
    q_lens = (37, 18) if chunked else (3, 1)
    rule = GatedDeltaParams(
        1,
        128,
        _random(dtype, 4, 512) / 2,
        torch.tensor([0.02, 1]),
        torch.randn(2),
        _random(dtype, 128),
        1e-6,
    )
    table = torch.arange(1, 7).int().view(2, 3)
    batch = StateBatch(
        _ints(q_lens[0] + 5, q_lens[1]),
        _ints(0, q_lens[0], sum(q_lens)),
        table,
        0,
        3,
        has_short=not chunked,
        has_long=chunked,
    )
    conv_states, states = _random(dtype, 7, 3, 512), torch.randn(7, 2, 128, 128) / 16
    conv_states[4] = states[4] = torch.nan
    operands = _random(dtype, sum(q_lens), 768), _random(dtype, sum(q_lens), 4), conv_states, states
    out, *moved = map(_there, (torch.zeros(sum(q_lens), 256, dtype=dtype), *operands, batch, rule))
    gated_delta(out, *moved)
    yield out, reference.gated_delta(*operands, batch, rule)
    yield moved[2], conv_states
    yield moved[3].flatten(2), states.flatten(2)


def _product(ours: Any, packed: object, weight: Tensor, x: Tensor, seen: Tensor) -> Pairs:
    """`seen` is what the product makes of x."""
    bias = _random(x.dtype, len(weight))
    expected = reference.linear(seen, weight, bias)
    yield ours(_there(x), packed, _there(bias)), expected
    yield (
        ours(_there(x), packed, _there(bias), "silu"),
        reference.gated_activation(expected, "silu"),
    )


def dense(dtype: torch.dtype, rows: int) -> Pairs:
    x, weight = _random(dtype, rows, 1096), _random(dtype, 68, 1096) / 32
    yield from _product(linear.linear, _there(weight), weight, x, x)


def _quantized_weight(
    dtype: torch.dtype, form: WeightFormat, group_size: int, n: int, k: int
) -> QuantizedWeight:
    codes, shape = torch.randint(1 << form.bits, (n, k), dtype=torch.uint8), (n, k // group_size)
    scales, zeros = (torch.rand(shape) + 0.5) / (8 << form.bits), None
    if form == FP8:
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    if form.scale_dtype == torch.uint8:  # E8M0
        scales = torch.randint(119, 123, shape)
    if form.is_integer:
        zeros = torch.randint(1 << form.bits, shape, dtype=torch.uint8)
    return QuantizedWeight(form, codes, scales.to(form.scale_dtype or dtype), group_size, zeros)


def moe(
    dtype: torch.dtype,
    form: WeightFormat | None,
    group_size: int,
    tokens: int,
    resident: int | None = None,
) -> Pairs:
    """Two of four experts. Several tokens take the grouped kernel that holds as many rows."""

    def matrix(n: int, k: int) -> Tensor | QuantizedWeight:
        return (
            _quantized_weight(dtype, form, group_size, n, k) if form else _random(dtype, n, k) / 16
        )

    stored = [(matrix(128, 256), matrix(128, 256), matrix(256, 128)) for _ in range(4)]
    packed: Any = [[experts.pack(_there(m), dtype) for m in three] for three in stored]
    exact = [
        [m if isinstance(m, Tensor) else reference.dequantize(m) for m in three] for three in stored
    ]
    x, logits, by = _random(dtype, tokens, 256), _random(dtype, tokens, 4), Routing(4, 2)
    actual = expert_mlp(
        _there(x), experts.assemble(packed, "silu", None, resident), *route(_there(logits), by)
    )
    yield actual, reference.expert_mlp(x, exact, "silu", None, *reference.route(logits, by))


def grouped_routing() -> Pairs:
    for dtype, count in product((torch.float32, torch.float16, torch.bfloat16), (64, 256)):
        logits = torch.randn(5, count).to(dtype)
        by = Routing(count, 8, True, True, 8, 4, 2.5, torch.randn(count) / 8)
        yield from zip(route(_there(logits), _there(by)), reference.route(logits, by), strict=True)


def quantized(dtype: torch.dtype, form: WeightFormat, group_size: int, rows: int) -> Pairs:
    k = 384
    weight = _quantized_weight(dtype, form, group_size, 128, k)
    packed, x = quantized_linear.pack(_there(weight), dtype), _random(dtype, rows, k)
    yield from _product(
        quantized_linear.quantized_linear, packed, reference.dequantize(weight), x, x
    )


def w8a8(dtype: torch.dtype, rows: int) -> Pairs:
    values, scales = torch.randint(-128, 128, (128, 392), dtype=torch.int8), torch.rand(128) / 1e3
    packed, x = (
        int8_linear.pack(_there(values), _there(scales), None, dtype),
        _random(dtype, rows, 392),
    )
    x[:, 0] = 127 / 16  # an exact scale, so that both sides round alike
    yield from _product(
        int8_linear.int8_linear,
        packed,
        values * scales[:, None],
        x,
        reference.quantize_rows(x, None),
    )


def int4_search(dtype: torch.dtype) -> Pairs:
    """Weights that int4 holds exactly come back."""
    levels = torch.randint(-8, 8, (16, 256))
    levels[:, ::128] = -8
    weight = (levels / 64).to(dtype)
    found = quantize.sym_int4(_there(weight))
    yield (
        reference.dequantize(replace(found, codes=found.codes.cpu(), scales=found.scales.cpu())),
        weight.float(),
    )


def sampler(dtype: torch.dtype) -> Pairs:
    logits, rows = _random(dtype, 3, 9001), torch.arange(3)
    operands = logits, rows, torch.zeros(3), rows, rows
    tokens = sampling.sample(*map(_there, operands)).cpu()
    yield (
        torch.nn.functional.one_hot(tokens, 9001),
        torch.nn.functional.one_hot(logits.argmax(-1), 9001),
    )
    logits[1, [3, 9000]] = torch.nan
    yield sampling.count_nans(_there(logits)), torch.tensor([0, 2, 0])


def draws(dtype: torch.dtype) -> Pairs:
    """Of one seed at many positions, at a temperature of 2. The margin is four standard errors."""
    count, shares = 400, torch.tensor([0.6, 0.0, 0.3, 0.1])
    logits, request = (2 * shares.log()).to(dtype).repeat(count, 1), torch.zeros(count).long()
    operands = logits, request, torch.tensor([2.0]), torch.tensor([7]), torch.arange(count)
    tokens = sampling.sample(*map(_there, operands)).cpu()
    found = (tokens[:, None] == torch.arange(4)).float().mean(0)
    yield (found - shares).abs() <= 4 * (shares * (1 - shares) / count).sqrt(), torch.ones(4)


def truncation() -> Pairs:
    logits, top_k, top_p = 3 * torch.randn(2, 5000), _ints(40, 5000), torch.tensor([1.0, 0.6])
    sampling.top_k_top_p(actual := _there(logits), _there(top_k), _there(top_p))
    yield actual.cpu().isfinite(), reference.top_k_top_p(logits, top_k.long(), top_p).isfinite()


def bookkeeping() -> Pairs:
    """Positions, and the cache slots that they give through a page table found by its address."""
    device = current_device()
    requests, starts = _there(torch.tensor([1, 0])), _there(_ints(0, 1, 4))
    positions, lengths, slots = (
        _there(torch.zeros(4).long()),
        _there(_ints(9, 9, 9)),
        _there(torch.zeros(5).long()),
    )
    shared = {"idx_mapping": requests, "cu_q_lens": starts, "positions": positions, "requests": 2}
    lanes, table = device.manifest.subgroup_size, _there(_ints([3, 1], [2, 5]))
    device.kernels["positions"].launch(
        2, lanes, seq_lens=lengths, computed=_there(_ints(15, 7)), capacity=3, **shared
    )
    device.kernels["slot_mappings"].launch(
        3,
        lanes,
        slots=slots,
        tables=_there(torch.tensor([table.data_ptr()], dtype=torch.uint64)),
        strides=_there(torch.tensor([2])),
        page_sizes=_there(_ints(16)),
        enabled=_there(torch.tensor([True])),
        slots_stride=5,
        capacity=5,
        padding=-1,
        **shared,
    )
    actual = [*positions.tolist(), *lengths.tolist(), *slots.tolist()]
    same = torch.tensor(actual) == torch.tensor([7, 15, 16, 17, 8, 18, 0, 39, 63, 16, 17, -1])
    yield same, torch.ones(len(same))


def library_gemm(dtype: torch.dtype) -> Pairs:
    """Long enough that sums kept in 16 bits would show."""
    x, weight, bias = _random(dtype, 70, 4096), _random(dtype, 96, 4096), _random(dtype, 96)
    yield from _compare(current_device().matmul, reference.linear, x, weight, bias)


def graph_replay(dtype: torch.dtype, kind: str | None = None) -> Pairs:
    """Of a kernel of ours, one of torch's, and one of its library's."""
    x, later, weight = (_random(dtype, rows, 512) for rows in (9, 9, 72))
    x, there, matmul = _there(x), _there(weight), current_device().matmul

    def step() -> Tensor:
        return norm.rms_norm(matmul(x + 1, there, None), None, 1e-5)

    with current_device().capturing(kind) as new_graph:
        step()
        result = (graph := new_graph(False)).capture(step)
    x.copy_(later)
    graph.replay()
    yield result, reference.rms_norm(reference.linear(later + 1, weight, None), None, 1e-5)
