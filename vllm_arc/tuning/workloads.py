"""Makes recorded calls ready to repeat, on random activations.

The weights are the model's own. Taking one layer's after another keeps them out of the card's
cache, as in a real step, and needs no memory.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_arc.device import current_device
from vllm_arc.ops.attention import RaggedBatch
from vllm_arc.ops.choices import Problem, bucket
from vllm_arc.ops.deferred_norm import values_of
from vllm_arc.ops.launch_geometry import ceil_div
from vllm_arc.ops.qk_norm_rope import write_packed
from vllm_arc.tuning.recording import Call, map_tensors

# A graph serves every length with one plan, so a plan is timed at long, middling and short ones.
_CONTEXTS = (16384, 2048, 256)
_PREFILLS = ((256, 8192), (1024, 1024), (128, 128))  # new tokens, and all tokens
_CACHE_BYTES, _ATTENTION_CALLS = 256 << 20, 32
_DISTINCT_TOKENS = 1024  # the made-up KV cache repeats this many


@dataclass(frozen=True)
class Workload:
    """Calls that do the same work, each on other memory."""

    calls: Sequence[Callable[[], Any]]
    call_bytes: int  # of weights or of KV cache


def _first_input(call: Call) -> Tensor:
    return values_of(next(iter(call.arguments.values())))


def _rows_of(call: Call) -> int:
    x = _first_input(call)
    return x.numel() // x.shape[-1]


def _weight_bytes(call: Call, rows: int) -> int:
    if experts := call.arguments.get("experts"):
        pairs = rows * call.arguments["topk_ids"].shape[1]
        return experts.record_bytes * round(experts.count * (1 - (1 - 1 / experts.count) ** pairs))
    if torch.is_tensor(weight := call.arguments["weight"]):
        return weight.nbytes
    parts = (getattr(weight, field.name) for field in fields(weight))
    return sum(part.nbytes for part in parts if isinstance(part, Tensor))


def _token_bytes(call: Call) -> int:
    _, kv_heads, _, content = (cache := call.arguments["cache"]).shape
    return kv_heads * content * cache.element_size()


def step_bytes(problem: Problem, calls: Sequence[Call]) -> int:
    """Returns about what a step reads for a problem, which ranks it among the step's others."""
    if calls[0].is_attention:
        return len(calls) * problem.rows * _CONTEXTS[1] * _token_bytes(calls[0])
    return len(calls) * _weight_bytes(calls[0], problem.rows)


class _Operands:
    """Makes random tensors of `rows` rows like a call's meta tensors, which all layers share."""

    def __init__(self, call: Call, rows: int) -> None:
        self._rows, self._where = rows, current_device().torch_device
        self._experts = call.arguments.get("experts")
        self._row_dimensions = 1 if call.is_attention else _first_input(call).dim() - 1
        self._made: dict[object, Tensor] = {}

    def _random(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if name == "topk_ids" and self._experts:
            order = torch.rand(self._rows, self._experts.count).argsort()
            return order[:, : shape[1]].to(self._where, dtype).contiguous()
        if dtype == torch.int8:
            return torch.randint(-127, 128, shape, dtype=dtype, device=self._where)
        if dtype == torch.float32:  # scales, routing weights and sums of squares are positive
            return torch.rand(shape, device=self._where) * (32 if name == "squares" else 1 / 32)
        return torch.randn(shape, dtype=dtype, device=self._where)

    def _like(self, name: str, meta: Tensor) -> Tensor:
        # A deferred norm's squares have their rows in one dimension.
        shape = (self._rows, *meta.shape[1 if name == "squares" else self._row_dimensions :])
        if (name, shape) not in self._made:
            self._made[name, shape] = self._random(name, shape, meta.dtype)
        return self._made[name, shape]

    def arguments(self, call: Call, **given: object) -> dict[str, Any]:
        missing = {key: value for key, value in call.arguments.items() if key not in given}
        return {key: map_tensors(self._like, key, missing[key]) for key in missing} | given


def _gemms(problem: Problem, calls: Sequence[Call]) -> Iterator[Workload]:
    """Yields the step's own number of rows, and then the fewest that share its plan."""
    fewest = next(rows for rows in range(problem.rows, 0, -1) if bucket(rows - 1) < problem.rows)
    for rows in dict.fromkeys((max(map(_rows_of, calls)), fewest)):
        operands = _Operands(calls[0], rows)
        ready = [partial(call.op, **operands.arguments(call)) for call in calls]
        yield Workload(ready, _weight_bytes(calls[0], rows))


def _random_cache(call: Call, pages: int) -> Tensor:
    """Returns a KV cache like the layer's. The real one holds zeros, which some cards compress."""
    like, kv_format = call.arguments["cache"], call.arguments.get("kv_format")
    (_, kv_heads, page_size, content), where = like.shape, current_device().torch_device
    shape = (min(ceil_div(_DISTINCT_TOKENS, page_size), pages), kv_heads, page_size, content)
    if kv_format:
        tokens, dtype = shape[0] * page_size, call.arguments["queries"].dtype
        both = torch.randn((2, tokens, kv_heads, kv_format.head_size), dtype=dtype, device=where)
        distinct = torch.empty(shape, dtype=like.dtype, device=where)
        write_packed(distinct, both[0], both[1], torch.arange(tokens, device=where), kv_format)
    else:
        distinct = torch.randn(shape, dtype=like.dtype, device=where)
    return distinct.repeat(ceil_div(pages, len(distinct)), 1, 1, 1)


def _attend(op: Callable[..., None], **arguments: Any) -> Tensor:
    op(**arguments)
    return arguments["out"]


def _attention(problem: Problem, calls: Sequence[Call]) -> Iterator[Workload]:
    call, device = calls[0], current_device()
    batch, page_size = call.arguments["batch"], call.arguments["cache"].shape[2]
    sequences, columns = max(batch.decodes, 1), batch.page_table.shape[1]
    if problem.op == "decode":
        shapes = [(batch.decode_tokens, context) for context in _CONTEXTS]
    else:
        shapes, sequences = list(_PREFILLS), 1
    # No more is made up than the layers really have, which also bounds their requests' lengths.
    room = min(_CACHE_BYTES, device.free_memory() // 4, len(calls) * call.arguments["cache"].nbytes)
    pages = max(room // (page_size * _token_bytes(call)), sequences)
    cache, longest = _random_cache(call, pages), min(pages // sequences, columns) * page_size
    for tokens, context in dict.fromkeys((min(q, longest), min(kv, longest)) for q, kv in shapes):
        lengths = torch.linspace(context, max(context // 2, tokens), sequences).int()
        used = ceil_div(context, page_size)
        count = min(pages // (sequences * used), _ATTENTION_CALLS if device.is_gpu else 1)
        tables = torch.zeros((count, sequences, columns))
        tables[..., :used] = torch.randperm(pages)[: tables[..., :used].numel()].view_as(
            tables[..., :used]
        )
        kv_lens, starts, tables = (
            tensor.to(device.torch_device, torch.int32)
            for tensor in (lengths, torch.arange(sequences + 1) * tokens, tables)
        )
        made = RaggedBatch(kv_lens, starts, tables[0], decodes=0, longest=context)
        if problem.op == "decode":
            made = replace(made, decodes=sequences, decode_tokens=tokens)
        operands = _Operands(call, sequences * tokens)
        batches = (replace(made, page_table=table) for table in tables)
        ready = [
            partial(_attend, call.op, **operands.arguments(call, cache=cache, batch=one))
            for one in batches
        ]
        seen = lengths.clamp(max=call.arguments["scoring"].window or context)
        yield Workload(ready, int(seen.sum()) * _token_bytes(call))


def workloads(problem: Problem, calls: Sequence[Call]) -> list[Workload]:
    """Returns the cases in which a plan must be no slower than the default, the longest first."""
    return list((_attention if calls[0].is_attention else _gemms)(problem, calls))
