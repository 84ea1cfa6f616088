"""A pass that removes views which change nothing, so that the other passes see through them."""

import torch
from torch import fx

from vllm_arc.compilation.passes.fx_utils import alike, substitute


def drop_view(node: fx.Node) -> bool:
    """Replaces x.view(...) or x.reshape(...) with x where that has the same shape and dtype."""
    if node.target not in ("view", "reshape", torch.reshape) or not alike(node, node.args[0]):
        return False
    substitute(node, node.args[0])  # type: ignore[arg-type]
    return True
