"""Transformers computes its cosines and sines from the positions at every step, in a handful of
torch launches. This runs that part of the graph once, on every position."""

from dataclasses import replace

import torch
from torch import fx

from vllm_arc.compilation.passes.attention import FusedAttentionOp
from vllm_arc.compilation.passes.fx_utils import erase_unused, inputs_of, is_op, may_mutate, op_of
from vllm_arc.compilation.program import Program
from vllm_arc.device import current_device
from vllm_arc.layers.layer_op import LayerOp
from vllm_arc.ops.qk_norm_rope import RopeTables

Table = tuple[RopeTables, fx.Node]  # and the node of the positions that index it


def _ancestors(results: tuple[fx.Node, ...]) -> list[fx.Node]:
    found, pending = set(), list(results)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return [node for node in results[0].graph.nodes if node in found]


def _table(angles: tuple[fx.Node, ...], longest: int) -> Table | None:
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
    """`tables` lets layers share one."""
    if not is_op(node, FusedAttentionOp) or op_of(node).rope:
        return False
    angles = inputs_of(node)[3:]
    if angles not in tables:
        tables[angles] = _table(angles, longest)
    if not (table := tables[angles]):
        return False
    node.target = replace(op_of(node), rope=table[0])
    node.args = (*node.args[:3], table[1])
    erase_unused(angles)
    return True
