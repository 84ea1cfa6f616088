"""The function that is generated from a trace."""

import weakref

import pytest
import torch
from torch import fx

from vllm_arc.compilation.program import Program
from vllm_arc.compilation.trace_format import UntraceableError, to_graph
from vllm_arc.layers.layer_op import LayerOp


def test_a_value_is_dropped_after_its_last_use():
    results, alive = [], []

    class Increment(LayerOp):
        def run(self, x):
            alive.append(sum(result() is not None for result in results))
            results.append(weakref.ref(out := x + 1))
            return out

    graph = fx.Graph()
    last = first = graph.placeholder("x")
    for _ in range(4):
        last = graph.create_node("call_function", Increment(), (last,), name="step")
    assert Program(graph.nodes, [first], [last])(torch.zeros(())) == (4,)
    assert alive == [0, 1, 1, 1]


@pytest.mark.parametrize(("method", "keywords"), [("not a name", {}), ("sum", {"not a name": 0})])
def test_only_identifiers_reach_the_generated_code(method, keywords):
    call = {"kind": "call_method", "target": method, "args": [{"node": 0}], "kwargs": keywords}
    with pytest.raises(UntraceableError, match="no identifier"):
        to_graph([{"kind": "tokens", "count": 11}, call], torch.nn.Module(), {})
