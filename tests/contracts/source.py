"""Finds definitions in the source of vLLM and of vllm-arc without importing either.

An import would not do: by the time a test runs, the plugin has replaced many of these objects.
"""

import ast
import functools
import hashlib
import importlib.util
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = {
    "vllm": Path(importlib.util.find_spec("vllm").origin).parent,
    "vllm_arc": ROOT / "vllm_arc",
}
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def _statements(node):
    """Yields the statements of one scope, including those under `if`, `try` and `with`."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt | ast.ExceptHandler):
            yield child
            if not isinstance(child, (*FUNCTIONS, ast.ClassDef)):
                yield from _statements(child)


def _targets(statement):
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    return [one for target in targets for one in getattr(target, "elts", [target])]


def defined_in(scope):
    """Returns the functions, classes and variables that a module or a class defines, by name."""
    found = {}
    for statement in _statements(scope):
        if isinstance(statement, (*FUNCTIONS, ast.ClassDef)):
            found[statement.name] = statement  # the last, since overloads come first
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            for target in _targets(statement):
                if isinstance(target, ast.Name):
                    found.setdefault(target.id, statement)
    return found


def imported_by(statements, package):
    """Returns the dotted name behind each name that the import statements bind."""
    found = {}
    for statement in statements:
        if isinstance(statement, ast.ImportFrom):
            relative = "." * statement.level + (statement.module or "")
            origin = importlib.util.resolve_name(relative, package)
            found |= {one.asname or one.name: f"{origin}.{one.name}" for one in statement.names}
            if found.pop("*", None) and (everything := module(origin)):
                found |= {name: member.name for name, member in everything.members.items()}
        elif isinstance(statement, ast.Import):
            for one in statement.names:
                top = one.name.partition(".")[0]
                found[one.asname or top] = one.name if one.asname else top
    return found


def dotted(node, names):
    """Returns the dotted name of an expression such as `a.b.c`, if `names` has one for `a`."""
    if isinstance(node, ast.Attribute):
        owner = dotted(node.value, names)
        return owner and f"{owner}.{node.attr}"
    return names.get(node.id) if isinstance(node, ast.Name) else None


@dataclass(eq=False)
class Definition:
    """A module, a class, a function or a variable."""

    name: str
    path: Path
    node: ast.AST
    parent: "Definition | None" = None

    @property
    def module(self):
        return self.parent.module if self.parent else self

    @property
    def is_vllms(self):
        return self.name.partition(".")[0] == "vllm"

    @property
    def package(self):
        name = self.module.name
        return name if self.path.stem == "__init__" else name.rpartition(".")[0]

    @functools.cached_property
    def members(self):
        """What this module or class defines, or the attributes that this function assigns."""
        nodes = defined_in(self.node) if isinstance(self.node, ast.Module | ast.ClassDef) else {}
        if self.parent:
            for node in ast.walk(self.node):
                match node:
                    case ast.Attribute(ast.Name(owner), name, ast.Store()):
                        if owner == "self" or isinstance(self.node, FUNCTIONS):
                            nodes.setdefault(name, node)
        return {
            name: Definition(f"{self.name}.{name}", self.path, node, self)
            for name, node in nodes.items()
        }

    @functools.cached_property
    def names(self):
        """The dotted name behind each global name of this module."""
        own = {name: member.name for name, member in self.members.items()}
        return own | imported_by(_statements(self.node), self.package)

    @functools.cached_property
    def lineage(self):
        """This class and its ancestors in either package, each before its own bases."""
        line = [self]
        for base in getattr(self.node, "bases", ()):
            base = base.value if isinstance(base, ast.Subscript) else base
            if found := find(dotted(base, self.module.names) or ""):
                line = [one for one in line if one not in found.lineage] + found.lineage
        return line

    def get(self, name):
        """Returns the attribute `name`, following imports and inheritance, or None."""
        if self.parent:
            return next((one.members[name] for one in self.lineage if name in one.members), None)
        own, origin = f"{self.name}.{name}", self.names.get(name)
        if origin not in (None, own) and (found := find(origin)):
            return found
        return self.members.get(name) or module(own)


@functools.cache
def module(name):
    """Returns the module with this dotted name, or None if neither package has it."""
    top, *rest = name.split(".")
    if top in PACKAGES:
        stem = PACKAGES[top].joinpath(*rest)
        for path in (stem / "__init__.py", stem.with_suffix(".py")):
            if path.is_file():
                return Definition(name, path, ast.parse(path.read_text()))
    return None


def find(name):
    """Returns the definition behind a dotted name, or None if neither package has one."""
    if found := module(name):
        return found
    owner, _, attribute = name.rpartition(".")
    found = find(owner) if owner else None
    return found and found.get(attribute)


def our_modules():
    paths = sorted(path.relative_to(ROOT) for path in PACKAGES["vllm_arc"].rglob("*.py"))
    return [
        module(".".join(path.with_suffix("").parts).removesuffix(".__init__")) for path in paths
    ]


def parameters(function):
    """Returns a function's parameter names in order, with `=` after each that has a default."""
    arguments = function.args
    names = [one.arg for one in (*arguments.posonlyargs, *arguments.args)]
    required = len(names) - len(arguments.defaults)
    names[required:] = [f"{name}=" for name in names[required:]]
    if arguments.vararg or arguments.kwonlyargs:
        names.append(f"*{arguments.vararg.arg if arguments.vararg else ''}")
    for one, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        names.append(f"{one.arg}=" if default else one.arg)
    return names + ([f"**{arguments.kwarg.arg}"] if arguments.kwarg else [])


def _essence(node):
    """Returns a syntax tree as nested lists, without docstrings or annotations.

    Empty fields are left out, because each version of Python adds some.
    """
    if isinstance(node, list):
        return [
            _essence(one)
            for one in node
            if not (isinstance(one, ast.Expr) and isinstance(one.value, ast.Constant))
        ]
    if not isinstance(node, ast.AST):
        return node
    return [type(node).__name__] + [
        [name, _essence(value)]
        for name, value in ast.iter_fields(node)
        if value not in (None, []) and name not in ("annotation", "returns")
    ]


def digest(function):
    """Returns a digest of a function and of the helpers that it reaches in its own module.

    The helpers count because a launching function's meaning lies in its Triton kernel, and a
    forward's often in another method.
    """
    reached = [function]
    for one in reached:
        for node in ast.walk(one.node):
            match node:
                case ast.Name(name):
                    helper = function.module.members.get(name)
                case ast.Attribute(ast.Name("self" | "cls"), name):
                    helper = function.parent.get(name)
                case _:
                    continue
            is_helper = helper and helper.path == function.path and helper not in reached
            if is_helper and isinstance(helper.node, FUNCTIONS):
                reached.append(helper)
    return hashlib.sha256(repr(_essence([one.node for one in reached])).encode()).hexdigest()[:12]
