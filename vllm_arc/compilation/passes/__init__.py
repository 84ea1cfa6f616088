"""Rewrites of a traced graph. Each looks at one node, and changes nothing unless all that it
assumes holds."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from torch import fx

from vllm_arc.compilation.passes import attention, linear, norm, rope_tables

Pass = Callable[[fx.Node], bool]


def in_order(longest: int) -> dict[str, Pass]:
    """By what they fuse. `longest` is the number of positions that the model is served for."""
    return {
        "bias": linear.fold_bias,
        "gate/up + activation": linear.fold_activation,
        "residual add + RMSNorm": norm.fold_add,
        "RMSNorm + int8 quantization": norm.fold_quantization,
        "QK-norm + rotary + cache write": attention.fold_qk_norm_rope,
        "attention + output gate": attention.fold_gate,
        "rotary angles from a table": partial(rope_tables.tabulate, longest=longest, tables={}),
    }


def run(graph: fx.Graph, longest: int) -> Counter[str]:
    fired: Counter[str] = Counter()
    for name, rewrite in in_order(longest).items():
        for node in list(graph.nodes):
            if not node._erased and rewrite(node):
                fired[name] += 1
    return fired
