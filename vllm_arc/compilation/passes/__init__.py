"""The fusion passes.

A pass looks at one node. If everything that it assumes holds, it rewrites the graph and returns
True. Otherwise it changes nothing.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial

from torch import fx

from vllm_arc.compilation.passes import (
    attention,
    collectives,
    deferred_norm,
    linear,
    moe,
    norm,
    rope_tables,
    views,
)

Pass = Callable[[fx.Node], bool]


def in_order(longest: int) -> dict[str, Pass]:
    """Returns the passes by their names in the log. `longest` is the model's max_model_len."""
    return {
        "dropout": views.drop_dropout,
        "idle copies": views.drop_copy,
        "bias": linear.fold_bias,
        "gate/up + activation": linear.fold_activation,
        "residual add + RMSNorm": norm.fold_add,
        "RMSNorm + int8 quantization": norm.fold_quantization,
        "QK-norm + rotary + cache write": attention.fold_qk_norm_rope,
        "attention + output gate": attention.fold_gate,
        "rotary angles from a table": partial(rope_tables.tabulate, longest=longest, tables={}),
        "idle views": views.drop_view,
        "idle clones": views.drop_clone,
        "experts + sum": moe.fold_sum,
        "experts + multiplier": moe.fold_multiplier,
        "shared experts": moe.fold_shared_experts,
        "side projection": linear.fold_side_projection,
        "deferred RMSNorm": deferred_norm.defer_norm,
        "all-reduce + RMSNorm": collectives.fold_norm,
    }


def run(graph: fx.Graph, longest: int) -> Counter[str]:
    """Applies every pass to `graph`, and returns how often each one fired."""
    fired: Counter[str] = Counter()
    for name, rewrite in in_order(longest).items():
        for node in list(graph.nodes):
            if not node._erased and rewrite(node):
                fired[name] += 1
    return fired
