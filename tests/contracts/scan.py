"""Derives from our source what vllm-arc relies on in vLLM beyond its public calls."""

import ast
import inspect
import runpy
from pathlib import Path
from typing import NamedTuple

from tests.contracts import source
from tests.contracts.source import FUNCTIONS, ROOT

LISTED = Path(__file__).with_name("vllm_surface.txt")
REBINDING = ROOT / "vllm_arc/layers/rebinding.py"
REFRESH = "python -m tests.contracts"
HEADER = f"""\
# What vllm-arc relies on in vLLM beyond its public calls, under the file of ours that does so.
# `{REFRESH}` writes this list; run it only after reviewing what the tests report.
#
#   private    a name with a leading underscore that we read, write or call
#   patches    an attribute of a module or a class that we assign
#   overrides  a member of a base class that our subclass defines again
#   replaces   a Triton kernel, or its launching function, that ours runs in place of
#   mirrors    a method that we rebind on the layers of a loaded model, or that a short path skips
#
# The parameters are vLLM's. A digest of its code follows for what we patch or run in place of.
"""

_LAYERS = "vllm.model_executor.layers"
# For each private name that we use on an object whose type the scan cannot see, the class that
# defines it or the function that assigns it.
OWNERS = {
    "_allow_aot_compile": "vllm.compilation.wrapper.TorchCompileWithNoGuardsWrapper",
    "_aux_hidden_states": "vllm.model_executor.models.transformers.base.Base",
    "_clear_deepstack_input_embeds": (
        "vllm.model_executor.models.qwen3_vl.Qwen3VLForConditionalGeneration"
    ),
    "_convolve": "vllm.model_executor.models.qwen3_dflash2.DFlashGroupedConv",
    "_coord_store_port": "vllm.config.ParallelConfig",
    "_dummy_run": "vllm.v1.worker.gpu.model_runner.GPUModelRunner",
    "_forward_method": "vllm.model_executor.custom_op.CustomOp",
    "_fused_kv_bias": "vllm.model_executor.models.qwen3_dflash.DFlashQwen3Model",
    "_fused_kv_weight": "vllm.model_executor.models.qwen3_dflash.DFlashQwen3Model",
    "_get_lora_layer_weights": "vllm.lora.model_manager.LoRAModelManager",
    "_idle_state_callbacks": "vllm.v1.engine.core.EngineCore",
    "_k_scale_float": f"{_LAYERS}.attention.attention.set_default_quant_scales",
    "_layer": f"{_LAYERS}.fused_moe.runner.shared_experts.SharedExperts",
    "_lora_adapters": "vllm.v1.engine.llm_engine.LLMEngine",
    "_map_global_expert_id_to_local_expert_id": f"{_LAYERS}.fused_moe.routed_experts.RoutedExperts",
    "_pending_isends": "vllm.distributed.parallel_state.GroupCoordinator",
    "_pop_lora_weights": "vllm.lora.model_manager.LoRAModelManager",
    "_reset_caches": "vllm.v1.engine.core.EngineCore",
    "_send_finish_outputs_to_client": "vllm.v1.engine.core.EngineCoreProc",
    "_v_scale_float": f"{_LAYERS}.attention.attention.set_default_quant_scales",
}
# Attributes that the scan would take for vLLM's, by whose they are.
NOT_VLLMS = {
    *("_asdict", "_replace", "_option_string_actions"),  # the standard library
    *("_buffers", "_erased", "_modules", "_parameters", "_schema"),  # torch
    "_attn_implementation",  # Transformers
    "next_power_of_2",  # Triton
    "serve",  # uvicorn
    "_failed_step",  # ours, kept on vLLM's engine
    "_all_experts",  # ours, which an alias calls
}
# The functions that are assigned to objects without a member of `Rebinding`, and what each of them
# re-implements.
OTHER_REBINDINGS = {
    ("vllm_arc.compilation.fusion", "module.forward"): (),  # made from a trace of the original
    ("vllm_arc.layers.transformers_towers", "layer.forward"): (),  # after a trial of the original
    ("vllm_arc.quantization.configs.base", "method.parts"): (),  # on an object of ours
    ("vllm_arc.quantization.draft_head", "small.quant_method"): (),  # on a copy that is ours
    ("vllm_arc.quantization.linear_method", "layer.load_weights"): (
        f"{_LAYERS}.linear.MergedColumnParallelLinear.load_weights",
        f"{_LAYERS}.linear.QKVParallelLinear.load_weights",
    ),
    ("vllm_arc.quantization.linear_method", "placeholder.weight_loader"): (
        f"{_LAYERS}.linear.ColumnParallelLinear.weight_loader",
        f"{_LAYERS}.linear.MergedColumnParallelLinear.weight_loader",
        f"{_LAYERS}.linear.QKVParallelLinear.weight_loader",
        f"{_LAYERS}.linear.RowParallelLinear.weight_loader",
    ),
    ("vllm_arc.quantization.moe_method", "placeholder.copy_"): (),  # a method of torch's
    ("vllm_arc.quantization.moe_method", "placeholder.weight_loader"): (
        f"{_LAYERS}.fused_moe.routed_experts.RoutedExperts.weight_loader",
    ),
}
_GPU = "vllm.v1.worker.gpu"
# For each module that has a short path, the methods that do not run in a step that takes it.
SHORT_PATHS = {
    "vllm_arc.worker.steady_decode": (
        *(
            f"{_GPU}.model_runner.GPUModelRunner.{name}"
            for name in (
                "execute_model",
                "finish_requests",
                "free_states",
                "add_requests",
                "gather_batch_req_state",
                "prepare_inputs",
                "prepare_attn",
                "sample",
            )
        ),
        f"{_GPU}.block_table.BlockTables.apply_staged_writes",
        f"{_GPU}.block_table.BlockTables.compute_slot_mappings",
        f"{_GPU}.mm.rope.RopeState.prepare_positions",
        f"{_GPU}.model_states.default.DefaultModelState.prepare_attn",
        f"{_GPU}.model_states.default.DefaultModelState.prepare_inputs",
        f"{_GPU}.model_states.interface.ModelState.preprocess_state",
    ),
    "vllm_arc.worker.graphs.draft_graphs": (f"{_GPU}.model_runner.GPUModelRunner.sample_tokens",),
}


class Use(NamedTuple):
    file: str  # ours
    kind: str  # one of those in HEADER
    name: str  # vLLM's, where it is defined


def _is_private(name):
    return name.startswith("_") and not name.endswith("__")


def _row(kind, name, with_digest=False):
    """Returns the kind, the defining name and the description of one of vLLM's names."""
    found = source.find(name)
    if found is None:
        return kind, name, " MISSING"
    if not isinstance(found.node, FUNCTIONS):
        return kind, name if kind == "patches" else found.name, ""
    signature = f"({', '.join(source.parameters(found.node))})"
    return kind, found.name, f"{signature} {source.digest(found)}" if with_digest else signature


def _names(module):
    """Returns the dotted name behind each name that `module` imports, in any of its scopes."""
    names = module.names | source.imported_by(ast.walk(module.node), module.package)
    for node in ast.walk(module.node):
        match node:
            case ast.Assign([ast.Name(name)], ast.Call(function, [ast.Constant(str(path))])):
                if source.dotted(function, names) in ("sys.modules.get", "importlib.import_module"):
                    names[name] = path
    return names


def attributes(tree):
    """Yields (object, attribute, is_assigned) for each `a.b`, `getattr(a, "b")` and the like."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(owner, name, context):
                yield owner, name, isinstance(context, ast.Store)
            case ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr" | "delattr" as function),
                [owner, ast.Constant(str(name)), *_],
            ):
                yield owner, name, function == "setattr"
            case ast.Subscript(
                ast.Call(ast.Name("vars"), [owner]), ast.Constant(str(name)), context
            ):
                yield owner, name, isinstance(context, ast.Store)


def is_self(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def _classes(module):
    return [
        source.Definition(f"{module.name}.{node.name}", module.path, node, module)
        for node in ast.walk(module.node)
        if isinstance(node, ast.ClassDef)
    ]


def _inherited(ours, name):
    """Returns the member `name` of the nearest of vLLM's ancestors of our class, or None."""
    bases = (base for base in ours.lineage if base.is_vllms and name in base.members)
    return next((base.members[name] for base in bases), None)


def _private_names(module):
    names, classes = _names(module), _classes(module)
    for name in names.values():
        if name.startswith("vllm.") and any(map(_is_private, name.split("."))):
            yield _row("private", name)
    for ours in classes:
        for owner, name, _ in attributes(ours.node):
            if _is_private(name) and is_self(owner) and (theirs := _inherited(ours, name)):
                yield _row("private", theirs.name)
    known = {name for ours in classes for one in ours.lineage for name in one.members}
    own = {name for ours in classes for name in ours.members}
    for owner, name, _ in attributes(module.node):
        if not _is_private(name) or name in NOT_VLLMS or (is_self(owner) and name in known):
            continue
        if path := source.dotted(owner, names):
            if path.startswith("vllm."):
                yield _row("private", f"{path}.{name}")
        elif name in OWNERS:
            yield _row("private", f"{OWNERS[name]}.{name}")
        elif name not in own:
            yield "private", name, " UNKNOWN"


def _patches(module):
    names = _names(module)
    for owner, name, is_assigned in attributes(module.node):
        path = source.dotted(owner, names) or ""
        if is_assigned and path.startswith("vllm.") and name not in NOT_VLLMS:
            yield _row("patches", f"{path}.{name}", with_digest=True)


def _overrides(module):
    for ours in _classes(module):
        for one in ours.lineage:
            if one.path != module.path:
                continue
            for name, node in source.defined_in(one.node).items():
                if theirs := _inherited(ours, name):
                    calls_it = f"super().{name}" in ast.unparse(node)
                    yield _row("overrides", theirs.name, with_digest=not calls_it)


def rebindings():
    # By path, because importing its package would start the platform.
    return runpy.run_path(str(REBINDING))["Rebinding"]


def _mirrors(module):
    yield from (_row("mirrors", one, with_digest=True) for one in SHORT_PATHS.get(module.name, ()))
    for (where, _), originals in OTHER_REBINDINGS.items():
        if where == module.name:
            yield from (_row("mirrors", one, with_digest=True) for one in originals)
    names = _names(module)
    for owner, name, _ in attributes(module.node):
        if source.dotted(owner, names) == "vllm_arc.layers.rebinding.Rebinding":
            rebinding = rebindings()[name]
            yield from (_row("mirrors", one, with_digest=True) for one in rebinding.reimplements)
            if _is_private(rebinding.attribute):
                yield _row("private", f"{OWNERS[rebinding.attribute]}.{rebinding.attribute}")


def scan_module(module):
    """Returns the description of each use that one of our modules makes of vLLM."""
    file = module.path.relative_to(ROOT).as_posix()
    rows = [*_patches(module), *_overrides(module), *_mirrors(module)]
    listed = {name for _, name, _ in rows}
    rows += [row for row in _private_names(module) if row[1] not in listed]
    return {Use(file, kind, name): description for kind, name, description in rows}


def scan():
    """Returns the description of each use that the package makes of the installed vLLM."""
    from vllm_arc.worker import triton_overrides

    uses = {}
    for module in source.our_modules():
        uses |= scan_module(module)
    for original, ours in triton_overrides.by_name().items():
        path = Path(inspect.getfile(inspect.unwrap(getattr(ours, "function", ours)))).resolve()
        kind, name, description = _row("replaces", original, with_digest=True)
        uses[Use(path.relative_to(ROOT).as_posix(), kind, name)] = description
    return uses


def unresolved(uses):
    """Returns a sentence for each use that has no definition in vLLM, and so cannot be listed."""
    advice = {
        " MISSING": "which vLLM does not define. Find what became of it",
        " UNKNOWN": "whose owner is unknown. Add it to OWNERS or NOT_VLLMS in contracts/scan.py",
    }
    return [
        f"{use.file} uses {use.name}, {advice[description]}."
        for use, description in uses.items()
        if description in advice
    ]


def as_text(uses):
    lines, file = [HEADER.rstrip()], None
    for use, description in sorted(uses.items()):
        if use.file != file:
            lines += ["", file := use.file]
        lines.append(f"  {use.kind} {use.name}{description}")
    return "\n".join(lines) + "\n"


def from_text(text):
    uses, file = {}, None
    for line in text.splitlines():
        if line.startswith("  "):
            kind, rest = line.split(maxsplit=1)
            name = rest.partition("(")[0]
            uses[Use(file, kind, name)] = rest.removeprefix(name)
        elif line and not line.startswith("#"):
            file = line
    return uses
