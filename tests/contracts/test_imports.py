"""Imports within vllm_arc run in one direction, counting those inside functions too."""

import ast

import pytest

from tests.contracts import source

# From the bottom up. A module belongs to its longest listed prefix, and may import its own part
# and the parts of earlier rows.
LEVELS = [
    ["aliases", "envs", "utils"],
    ["device"],
    ["gguf", "ops"],
    ["config.additional_config", "config.recurrent", "patches.on_demand", "scheduler"],
    ["attention", "parallel", "quantization", "selftest"],
    ["config", "layers", "loading", "tuning"],
    ["compilation"],
    ["worker"],
    ["patches"],
    ["cli", "platform"],
    [""],  # vllm_arc/__init__.py, which has vLLM's entry points
]
LEVEL_OF = {part: level for level, parts in enumerate(LEVELS) for part in parts}
# These must work without vLLM: the kernel tests, the self-test and the tools use them.
WITHOUT_VLLM = ("aliases", "envs", "utils", "device", "ops")


def part_of(name):
    path = name.split(".")[1:]
    listed = [".".join(path[:length]) for length in (2, 1) if ".".join(path[:length]) in LEVEL_OF]
    assert listed, f"Give {name} its place in LEVELS."
    return listed[0]


def imports(module):
    for node in ast.walk(module.node):
        if isinstance(node, ast.Import):
            yield from (one.name for one in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from source.imported_by([node], module.package).values()


def is_allowed(importer, imported):
    ours, top = part_of(importer), imported.partition(".")[0]
    if top == "vllm_arc":
        theirs = part_of(imported)
        return theirs == ours or LEVEL_OF[theirs] < LEVEL_OF[ours]
    if top == "vllm":
        return ours not in WITHOUT_VLLM
    return top not in ("tests", "tools", "benchmarks")  # the wheel has none of them


def test_imports_run_downwards():
    wrong = [
        f"{module.name} imports {name}"
        for module in source.our_modules()
        for name in imports(module)
        if not is_allowed(module.name, name)
    ]
    assert not wrong, "Move what is shared to a lower level:\n" + "\n".join(wrong)


@pytest.mark.parametrize(
    ("importer", "imported"),
    [
        ("vllm_arc.ops.moe.routing", "vllm.logger"),
        ("vllm_arc.attention.backend", "vllm_arc.worker.worker"),
        ("vllm_arc.attention.backend", "vllm_arc.quantization"),
        ("vllm_arc.layers.norm", "vllm_arc.patches.worker"),
        ("vllm_arc.cli", "tools.catalog"),
    ],
)
def test_a_wrong_import_is_noticed(importer, imported):
    assert source.module(importer) in source.our_modules()
    assert not is_allowed(importer, imported)
