"""Lists the public API of a source tree: python -m tests.support.public_api CHECKOUT

Each line is `module`, `module:name` or `module:Class.member`, followed by the parameters of what
can be called. A parameter with a default ends in `=`."""

import ast
import sys
from pathlib import Path

PACKAGES = ("vllm_arc", "tools", "benchmarks")


def _parameters(arguments, is_method):
    positional = [*arguments.posonlyargs, *arguments.args]
    required = len(positional) - len(arguments.defaults)
    names = [one.arg + "=" * (i >= required) for i, one in enumerate(positional)]
    if arguments.posonlyargs:
        names.insert(len(arguments.posonlyargs), "/")
    names = names[is_method:]
    if arguments.kwonlyargs:
        pairs = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
        names += ["*", *(one.arg + "=" * (default is not None) for one, default in pairs)]
    return f"({', '.join(names)})"


def assigned_attributes(node):
    """Returns the names that the methods of a class assign to `self`."""
    return {
        one.attr
        for one in ast.walk(node)
        if isinstance(one, ast.Attribute)
        and isinstance(one.ctx, ast.Store)
        and ast.unparse(one.value) == "self"
    }


def _fields(node, known):
    """Returns the parameters of a dataclass or a named tuple, and None for another class."""
    marks = " ".join(map(ast.unparse, (*node.decorator_list, *node.bases)))
    if "dataclass" not in marks and "NamedTuple" not in marks:
        return None
    fields = [one for one in node.body if isinstance(one, ast.AnnAssign)]
    names = [
        one.target.id + "=" * (one.value is not None)
        for one in fields
        if "init=False" not in ast.unparse(one) and "ClassVar" not in ast.unparse(one)
    ]
    inherited = [known.get(ast.unparse(base), "").strip("()") for base in node.bases]
    return f"({', '.join(filter(None, inherited + names))})"


def _definitions(body, known, in_class=False):
    """Yields each name with its parameters. `known` has those of the classes seen so far."""
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            decorators = " ".join(map(ast.unparse, node.decorator_list))
            if "property" in decorators or ".setter" in decorators:
                yield node.name, ""
            else:
                is_method = in_class and "staticmethod" not in decorators
                yield node.name, _parameters(node.args, is_method)
        elif isinstance(node, ast.ClassDef):
            members = dict(_definitions(node.body, known, in_class=True))
            known[node.name] = _fields(node, known) or ""
            yield node.name, members.get("__init__") or known[node.name]
            members = dict.fromkeys(sorted(assigned_attributes(node)), "") | members
            for name, parameters in members.items():
                if not name.startswith("_"):
                    yield f"{node.name}.{name}", parameters
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for one in ast.walk(target):
                    if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store):
                        yield one.id, ""


def lines(checkout):
    paths = sorted(file for name in PACKAGES for file in (checkout / name).rglob("*.py"))
    trees, known = {path: ast.parse(path.read_text()) for path in paths}, {}
    for tree in trees.values():  # a dataclass may inherit fields from a later module
        list(_definitions(tree.body, known))
    for path, tree in trees.items():
        module = ".".join(path.relative_to(checkout).with_suffix("").parts)
        if not module.endswith("__main__"):
            yield (module := module.removesuffix(".__init__"))
            for name, parameters in dict(_definitions(tree.body, known)).items():
                if not name.startswith("_") and name != "logger":
                    yield f"{module}:{name}{parameters}"


if __name__ == "__main__":
    print(*lines(Path(sys.argv[1])), sep="\n")
