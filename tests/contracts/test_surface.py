"""vllm_surface.txt is complete, and is still true of the installed vLLM."""

import ast
import inspect
import textwrap

import pytest

from tests.contracts import scan, source
from vllm_arc.worker import triton_overrides

OVERRIDES = triton_overrides.by_name()
IF_CHANGED = {
    "private": "Check that our use of it still holds.",
    "patches": "Check that our patch still takes these parameters, and does all that it must.",
    "overrides": "Give our override the same parameters, and port what the base class now does.",
    "replaces": "Port the change to our function and its kernel; tests/runner compares the two.",
    "mirrors": "Ours runs instead, so port the change or leave such layers or steps to vLLM.",
}


def differences(listed, found):
    """Yields a paragraph for each use that differs, which says what to look at."""
    for use in sorted(listed.keys() | found.keys()):
        before, now = listed.get(use), found.get(use)
        if before == now:
            continue
        theirs = source.find(use.name)
        where = f" ({theirs.path}:{getattr(theirs.node, 'lineno', 1)})" if theirs else ""
        if before is None:
            advice = "This is not listed. Prefer a public hook of vLLM if there is one."
        elif now is None:
            advice = "This is no longer found. If vLLM moved or dropped it, ours may never run."
        else:
            advice = f"It was {before} and is now {now}. {IF_CHANGED[use.kind]}"
        yield f"{use.file}: {use.kind} {use.name}{where}\n    {advice}"


def test_the_list_matches_our_source_and_vllms():
    found = scan.scan()
    problems = [
        *scan.unresolved(found),
        *differences(scan.from_text(scan.LISTED.read_text()), found),
    ]
    if problems:
        pytest.fail("\n".join([*problems, f"After that, run `{scan.REFRESH}`."]), pytrace=False)


@pytest.mark.parametrize("name", OVERRIDES)
def test_a_triton_override_has_the_originals_parameter_names(name):
    original, ours = source.find(name).node, OVERRIDES[name]
    theirs = [one.rstrip("=") for one in source.parameters(original) if one != "*"]
    takes_grid = isinstance(ours, triton_overrides.WithGrid)
    parameters = list(inspect.signature(ours.function if takes_grid else ours).parameters.values())
    signature = inspect.Signature(parameters[takes_grid:])
    # A kernel gets its constants by name and the rest in order. A function may get any by name.
    by_name = [one for one in theirs if one.isupper() or not original.decorator_list]
    in_order = [one for one in theirs if one not in by_name]
    bound = signature.bind(*in_order, **{one: one for one in by_name})
    named = [one.name for one in signature.parameters.values() if one.kind != one.VAR_KEYWORD]
    assert [bound.arguments.get(one) for one in named] == named
    if not original.decorator_list:
        assert named == theirs[: len(named)]


def methods_rebound_in(tree):
    """Yields each assignment that gives another object than `self` a new method."""
    methods = {one.attribute for one in scan.rebindings()}
    functions = {node.name for node in ast.walk(tree) if isinstance(node, source.FUNCTIONS)}
    for owner, name, is_assigned in scan.attributes(tree):
        if is_assigned and name in methods and not scan.is_self(owner):
            yield f"{ast.unparse(owner)}.{name}"
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Attribute(owner) as target], value) if not scan.is_self(owner):
                is_inline = ast.unparse(value).startswith(
                    ("lambda", "partial(", "functools.partial(")
                )
                if is_inline or getattr(value, "id", None) in functions:
                    yield ast.unparse(target)


def test_methods_are_rebound_only_where_listed():
    elsewhere = {
        (module.name, target)
        for module in source.our_modules()
        if module.path != scan.REBINDING and module.package != "vllm_arc.patches"
        for target in methods_rebound_in(module.node)
    }
    assert elsewhere == scan.OTHER_REBINDINGS.keys(), (
        "Say what each re-implements: in layers/rebinding.py, or in scan.OTHER_REBINDINGS."
    )


def made_up(code, name="vllm_arc.new"):
    return source.Definition(
        name, source.ROOT / "vllm_arc/new.py", ast.parse(textwrap.dedent(code))
    )


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("from vllm import _custom_ops", "private vllm._custom_ops"),
        ("def f(engine): return engine._lora_adapters", "LLMEngine._lora_adapters"),
        ("def f(layer): return getattr(layer, '_new')", "private _new"),
        ("import vllm\nvllm.LLM.generate = None", "patches vllm.entrypoints.llm.LLM.generate"),
        (
            "from vllm import LLM\nclass Ours(LLM):\n  def generate(self): pass",
            "overrides vllm.entrypoints.llm.LLM.generate",
        ),
        (
            "from vllm_arc.layers.rebinding import Rebinding\nRebinding.ATTENTION.install(a, b)",
            "mirrors vllm.model_executor.layers.attention.attention.Attention.forward",
        ),
    ],
)
def test_the_scan_reports_a_new_use(code, expected):
    (report,) = differences({}, scan.scan_module(made_up(code)))
    assert report.startswith("vllm_arc/new.py: ") and expected in report and "not listed" in report


@pytest.mark.parametrize("code", ["layer.forward = op", "layer.new = lambda: None"])
def test_the_scan_reports_a_new_rebinding(code):
    assert set(methods_rebound_in(ast.parse(code))) == {code.partition(" ")[0]}


def test_a_digest_follows_the_code_and_its_helpers_but_not_the_prose():
    def digest(code):
        return source.digest(made_up(code).members["launch"])

    code = "def kernel(x): return x + 1\ndef launch(x): return kernel(x)"
    explained = code.replace("launch(x): ", "launch(x: int):\n  'Adds.'\n  # One.\n  ")
    assert digest(explained) == digest(code) != digest(code.replace("+ 1", "+ 2"))
