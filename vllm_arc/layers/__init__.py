"""Binds the layers of a loaded model to our kernels, and reports what serves each layer.

Each module has a `bind(layer, dtype)`. It rebinds a layer of its kind and returns a `LayerBinding`,
or returns None and leaves the layer to the next module.
"""

import torch

from vllm_arc.attention.mla import AbsorbedMLA
from vllm_arc.layers import (
    activation,
    attention,
    collectives,
    corrections,
    drafters,
    embedding,
    gated_delta,
    linear,
    lora,
    mamba,
    moe,
    norm,
    rotary,
    short_conv,
    transformers_towers,
    vision,
)
from vllm_arc.layers.kernel_report import KernelReport
from vllm_arc.patches import on_demand


def bind_kernels(
    model: torch.nn.Module, dtype: torch.dtype, draft: torch.nn.Module | None = None
) -> KernelReport:
    """Rebinds the layers of `model` and `draft` in place. A layer that they share is bound once."""
    in_towers = on_demand.tower_layers(model)
    if draft is not None:
        model = torch.nn.ModuleDict({"target": model, "draft": draft})
    corrections.apply(model, dtype)
    report = KernelReport()
    binders = (
        attention.bind,
        gated_delta.bind,
        mamba.bind,
        short_conv.bind,
        vision.bind,
        lora.bind,
        moe.bind,
        embedding.bind_table,
        linear.bind,
        embedding.bind,
        norm.bind,
        activation.bind,
        activation.bind_mlp,
        rotary.bind,
        drafters.bind,
    )
    for name, layer in model.named_modules():
        own = (
            (*binders, vision.bind_rope, transformers_towers.bind)
            if layer in in_towers
            else binders
        )
        if served := next(filter(None, (bind(layer, dtype) for bind in own)), None):
            report.add(name, served)
        else:
            report.add_unserved(layer)
    for layer in model.modules():
        if isinstance(layer, AbsorbedMLA):
            layer.absorb_weights()
    for served in rotary.bind_transformers(model, dtype):
        report.add("apply_rotary_pos_emb", served)
    for served in collectives.bind_group():
        report.add(served.what, served)
    return report
