import json

import pytest
import torch

from tests.support.launches import launches
from vllm_arc.compilation import passes, trace_format
from vllm_arc.compilation.fusion import as_forward
from vllm_arc.layers.layer_op import tracing


@pytest.fixture(autouse=True)
def seeded(main_device):
    torch.manual_seed(0)
    with torch.inference_mode():
        yield


class Model(torch.nn.Module):
    def __init__(self, function, members):
        super().__init__()
        self.function = function
        vars(self).update(members)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def traced_graph(model, inputs, token_dim):
    ops = {name: op for name, op in vars(model).items() if hasattr(op, "empty_outputs")}
    for name, op in ops.items():
        op.name = name
    for tensor in inputs:
        torch._dynamo.mark_dynamic(tensor, token_dim)
    traces = []

    def backend(module, examples):
        named = {str(position): tensor for position, tensor in enumerate(inputs)}
        traces.append(
            trace_format.record(module.graph, examples, model, named, inputs[0].shape[token_dim])
        )
        return lambda *_: [torch.zeros(()) for _ in module.graph.output_node().args[0]]

    torch._dynamo.reset()
    with tracing(ops):
        torch.compile(model, backend=backend, fullgraph=True, dynamic=False)(*inputs)
    return trace_format.to_graph(json.loads(json.dumps(traces[0])), model, ops)


@pytest.fixture
def check_fusion():
    """Traces function(model, *inputs(tokens)), fuses it, and compares it with the function at other
    token counts. Gives the passes that fired and the launches for one token."""

    def check(function, inputs, token_dim=0, **members):
        model = Model(function, members)
        graph = traced_graph(model, inputs(11), token_dim)
        fired = passes.run(graph, longest=64)
        forward = as_forward(graph)
        for tokens in (13, 1):
            given = inputs(tokens)
            with launches() as names:
                actual = forward(*given)
            expected = model(*given)
            expected = expected if isinstance(expected, tuple) else (expected,)
            # Fusion leaves out roundings between the steps.
            for one, wanted in zip(actual, expected, strict=True):
                assert one.shape == wanted.shape
                assert (one - wanted).float().norm() <= 0.002 * wanted.float().norm()
        return dict(fired), names

    return check
