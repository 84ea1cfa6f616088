"""Keeps the module paths, names and arguments of earlier releases working.

table.py lists what was moved or renamed. This module applies the table as modules are imported,
so that the rest of the code never mentions an old name. It needs only the standard library, because
tools/ imports it while the wheel is built.
"""

import functools
import importlib.util
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

from vllm_arc.aliases import call_forms, table

_MODULES_WITH_ALIASES = {
    path.partition(":")[0] for path in (*table.NAMES, *table.MEMBERS, *table.ARGUMENTS)
}


def _accepting(function: Callable[..., Any], renamed: Mapping[str, str]) -> Callable[..., Any]:
    """Returns `function`, made to accept the old names of its keyword arguments too."""
    old_names = renamed.keys()

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs and not old_names.isdisjoint(kwargs):
            # The old name wins, since dataclasses.replace() passes every field by its new one.
            kwargs |= {renamed[old]: kwargs.pop(old) for old in old_names & kwargs.keys()}
        return function(*args, **kwargs)

    # functools.wraps() does not copy the methods of a cached function.
    for name in ("cache_clear", "cache_info"):
        if hasattr(function, name):
            setattr(call, name, getattr(function, name))
    return call


class _RenamedMember:
    """Stands for another attribute of the same class or instance."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Any:
        return getattr(owner if instance is None else instance, self._name)

    def __set__(self, instance: object, value: object) -> None:
        setattr(instance, self._name, value)


def _rows_for(module: ModuleType, rows: Mapping[str, Any]) -> list[tuple[list[str], Any]]:
    """Returns the rows that are about `module`, each with its path of attributes in it."""
    prefix = f"{module.__name__}:"
    return [
        (path.removeprefix(prefix).split("."), row)
        for path, row in rows.items()
        if path.startswith(prefix)
    ]


def _add_aliases(module: ModuleType) -> None:
    for (*owners, name), renamed in _rows_for(module, table.ARGUMENTS):
        owner = functools.reduce(getattr, owners, module)
        defined = vars(owner)[name]
        if isinstance(defined, classmethod | staticmethod):
            setattr(owner, name, type(defined)(_accepting(defined.__func__, renamed)))
        else:
            setattr(owner, name, _accepting(defined, renamed))
    for (name,), renamed in _rows_for(module, table.MEMBERS):
        for old, new in renamed.items():
            setattr(getattr(module, name), old, _RenamedMember(new))
    if names := table.NAMES.get(module.__name__):

        def resolve(name: str) -> Any:
            if name not in names:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            new = names[name]
            found = pkgutil.resolve_name(new if ":" in new else f"{module.__name__}:{new}")
            call_forms.restore(f"{module.__name__}:{name}", found)
            return found

        vars(module)["__getattr__"] = resolve


class _AliasingLoader:
    """Runs a module with its own loader, and then gives it its old names."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _add_aliases(module)


class _SplitModuleLoader(Loader):
    """Makes a module that has no file any more, and holds nothing but its old names."""

    def exec_module(self, module: ModuleType) -> None:
        _add_aliases(module)


class _MovedModuleLoader(Loader):
    """Makes the old path of a module give the very module that its new path does."""

    def get_code(self, name: str) -> CodeType:
        """Returns the code that `python -m` runs for the old path."""
        spec: Any = importlib.util.find_spec(table.MODULES[name])
        return spec.loader.get_code(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(table.MODULES[module.__name__])


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in table.MODULES:
            return ModuleSpec(name, _MovedModuleLoader())
        if name in _MODULES_WITH_ALIASES:
            for finder in sys.meta_path:
                if finder is not self and (spec := finder.find_spec(name, path, target)):
                    spec.loader = _AliasingLoader(spec.loader)  # type: ignore[assignment]
                    return spec
        return ModuleSpec(name, _SplitModuleLoader()) if name in table.NAMES else None


@functools.cache
def install() -> None:
    """Applies the table to every module that is imported from now on."""
    sys.meta_path.insert(0, _Finder())
