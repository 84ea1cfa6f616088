"""A pass that replaces Transformers' per-step cosines and sines with a table.

Transformers computes them from the positions at every step, in a handful of torch launches. The
pass runs that part of the graph once, on every position.
"""

from dataclasses import replace

import torch
from torch import fx

from vllm_arc.compilation.passes.attention import FusedAttentionOp
from vllm_arc.compilation.passes.fx_utils import (
    erase_unused,
    inputs_of,
    is_op,
    may_mutate,
    op_of,
    set_op,
)
from vllm_arc.compilation.program import Program
from vllm_arc.device import current_device
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.ops.qk_norm_rope import RopeTables

Table = tuple[RopeTables, fx.Node]  # the tables, and the positions that index them


def _ancestors(results: tuple[fx.Node, ...]) -> list[fx.Node]:
    found, pending = set(), list(results)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return [node for node in results[0].graph.nodes if node in found]


def _table(angles: tuple[fx.Node, ...], longest: int) -> Table | None:
    """Evaluates `angles` for every position, if they depend on nothing but the positions."""
    nodes, tokens = _ancestors(angles), next(iter(angles[0].graph.nodes))
    inputs = [node for node in nodes if "input" in node.meta]
    users = {user for node in nodes if node is not tokens for user in node.users}
    if (
        len(inputs) != 1
        or any(map(may_mutate, users))
        or any(isinstance(n.target, LayerOp) for n in nodes)
    ):
        return None
    (positions,) = inputs
    if (positions.meta["shape"], positions.meta["dtype"]) != (
        (1, tokens.meta["example"]),
        torch.int64,
    ):
        return None
    program = Program(nodes, [tokens, positions], angles)
    every = torch.arange(longest, device=current_device().torch_device)
    tables = program(longest, every[None])
    # A token's angles must not depend on its place in the batch, or on the other tokens.
    for some in (every[:5].flip(0), every[-3:]):
        for table, alone in zip(tables, program(len(some), some[None]), strict=True):
            if not torch.allclose(table[:, some], alone, rtol=0, atol=torch.finfo(alone.dtype).eps):
                return None
    cos, sin = (table[0, :, : table.shape[2] // 2].contiguous() for table in tables)
    return RopeTables(cos, sin), positions


def tabulate(node: fx.Node, longest: int, tables: dict[tuple[fx.Node, ...], Table | None]) -> bool:
    """Makes a fused attention node read a table. Layers share theirs through `tables`."""
    if not is_op(node, FusedAttentionOp) or op_of(node).rope:
        return False
    inputs = inputs_of(node)
    angles = inputs.cos, inputs.sin
    if angles not in tables:
        tables[angles] = _table(angles, longest)
    if not (table := tables[angles]):
        return False
    rope, positions = table
    inputs = inputs._replace(positions=positions, cos=None, sin=None)
    set_op(node, replace(op_of(node), rope=rope), **inputs._asdict())
    erase_unused(angles)
    return True
