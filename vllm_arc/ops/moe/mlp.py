"""The experts' MLP and the weighted sum of their outputs.

Nothing is read back to the host. The launches depend on the number of tokens alone, so a graph can
capture them.
"""

from torch import Tensor

from vllm_arc.ops import choices
from vllm_arc.ops.moe.adapters import ExpertAdapters
from vllm_arc.ops.moe.expert_gemv import check_operands, expert_gemv, max_tokens
from vllm_arc.ops.moe.experts import Experts
from vllm_arc.ops.moe.grouped import grouped_mlp
from vllm_arc.ops.tensors import packed_rows


@choices.tunable
def expert_mlp(
    x: Tensor,
    experts: Experts,
    topk_ids: Tensor,
    weights: Tensor,
    addend: Tensor | None = None,
    addend_scale: float = 1.0,
    shared_gate: Tensor | None = None,
    adapters: ExpertAdapters | None = None,
) -> Tensor:
    """Returns the layer's output for x [tokens, hidden], given route()'s results [tokens, top_k].

    `addend` [tokens, hidden] is the shared experts' output, which is multiplied by the sigmoid of
    `shared_gate` [tokens, 1]. An id of -1 stands for an expert of another rank, and adds nothing.
    """
    if len(x) <= max_tokens(experts, topk_ids.shape[1]):
        operands = x, experts, topk_ids, weights, addend, addend_scale, shared_gate
        return expert_gemv(*operands, adapters=adapters)[0]
    check_operands(x, experts, topk_ids, weights, addend, shared_gate)
    topk_ids = topk_ids.contiguous()
    records, _spare = experts.locate(topk_ids)
    shared = {
        "addend": None if addend is None else packed_rows(addend),
        "addend_scale": addend_scale,
        "shared_gate": None if shared_gate is None else shared_gate.contiguous(),
    }
    x, weights = packed_rows(x), weights.contiguous()
    return grouped_mlp(x, experts, topk_ids, weights, records, shared, adapters)
