"""Describe the in-memory objects that a component's code refers to and that no source file determines."""

import dis
import functools
import hashlib
import inspect
import json
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

import torch

from cilcore.learn.plugins.imports import is_user_module


class ReferenceCollector:
    """Follows global names from `code` through the user's functions, classes and modules."""

    def __init__(self, code: Any, is_hashed: Callable[[FunctionType], bool], is_interactive: bool) -> None:
        """`is_hashed` returns whether the version covers a function's source. `is_interactive` is true in
        `__main__`.
        """
        self._module = code.__module__
        self._is_hashed = is_hashed
        self._is_interactive = is_interactive
        self._visited: dict[int, Any] = {}
        self.values: list[tuple[str, str]] = []
        """Pairs of a variable name and a description of its value."""
        self.imports: list[str] = []
        """Names of the modules that the visited functions may import."""
        self._visit_value("", code)

    def _visit_value(self, name: str, value: Any) -> None:
        if _is_plain_data(value):
            if not name.startswith("__"):  # `__file__` differs between machines.
                self.values.append((name, repr(value)))
            return
        if id(value) in self._visited:
            return
        self._visited[id(value)] = value
        if isinstance(value, FunctionType) and self._is_user_module(value.__globals__):
            self._visit_function(value)
        elif inspect.isclass(value):
            if self._is_user_module(getattr(sys.modules.get(value.__module__), "__dict__", None)):
                members = [(key, item) for key, item in vars(value).items() if _is_user_defined_member(key, item)]
                for key, item in (*members, *(("", base) for base in value.__bases__)):
                    self._visit_value(key, item)
            elif self._is_interactive and name:
                self._describe_import(name, value)
        elif isinstance(value, functools.partial):
            self._visit_value(name, (value.func, value.args, value.keywords))
        elif wrapped := inspect.getattr_static(value, "__wrapped__", None) and value.__wrapped__:
            self._visit_value(name, wrapped)
        elif isinstance(value, property):
            self._visit_value(name, value.fget)
        elif isinstance(value, dict | list | tuple):
            for subscript, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                if self._is_interactive or not _is_plain_data(item):
                    self._visit_value(f"{name}[{subscript!r}]", item)
        elif self._is_interactive and not inspect.ismodule(value):
            self._visit_object(name, value)

    def _describe_import(self, name: str, value: Any) -> None:
        """Record an imported object only if it has an alias, which may be bound to another object later."""
        if value.__name__ != name:
            self.values.append((name, f"{value.__module__}.{value.__qualname__}"))

    def _visit_object(self, name: str, value: Any) -> None:
        if inspect.isroutine(value) and not inspect.ismethod(value) and hasattr(value, "__module__"):
            self._describe_import(name, value)
        elif isinstance(value, torch.Tensor):  # Its pickle contains a memory address.
            self._visit_object(
                name, value.detach().cpu().to(torch.cdouble if value.is_complex() else torch.double).numpy()
            )
        elif isinstance(value, set | frozenset):
            self.values.append((name, repr(sorted(map(repr, value)))))
        elif inspect.ismethod(value):
            self._visit_value(name, (value.__func__, value.__self__))
        elif isinstance(value, torch.nn.Module) or type(value).__module__ == "__main__":
            self._visit_value(name, (type(value), getattr(value, "__dict__", None) or repr(value)))
        else:
            self._visit_value("", type(value))
            with suppress(Exception):  # An unpicklable object, such as a lock or a file, has no parameters.
                self.values.append((name, hashlib.sha256(pickle.dumps(value, protocol=5)).hexdigest()))

    def _visit_function(self, function: FunctionType) -> None:
        codes = list(_walk_code(function.__code__))
        instructions = [instruction for code in codes for instruction in dis.get_instructions(code)]
        names = sorted({name for code in codes for name in code.co_names})
        for module in (i.argval for i in instructions if i.opname == "IMPORT_NAME"):
            self.imports += [module, *(f"{module}.{name}" for name in names)]
        if not self._is_hashed(function):
            constants = [[c for c in code.co_consts if not isinstance(c, CodeType | frozenset)] for code in codes]
            sets = [sorted(map(repr, c)) for code in codes for c in code.co_consts if isinstance(c, frozenset)]
            bytecode = [(code.co_code, code.co_names) for code in codes]
            self.values.append((function.__qualname__, repr((bytecode, constants, sets))))
            self._visit_value("defaults", function.__kwdefaults__)
        if self._is_interactive and function.__defaults__:
            self._visit_value("defaults", function.__defaults__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                if self._is_interactive or callable(cell.cell_contents):
                    self._visit_value(name, cell.cell_contents)
        global_names = sorted({i.argval for i in instructions if i.opname == "LOAD_GLOBAL"})
        variables = [(name, function.__globals__[name]) for name in global_names if name in function.__globals__]
        modules = []
        for name, value in variables:
            if not inspect.ismodule(value):
                self._visit_value(name, value)
            elif value not in modules and self._is_user_module(namespace := vars(value)):
                modules.append(value)
                variables += [(attribute, namespace[attribute]) for attribute in names if attribute in namespace]

    def _is_user_module(self, namespace: dict[str, Any] | None) -> bool:
        if namespace is None:
            return False
        name = namespace.get("__name__", "")
        file = namespace.get("__file__") or next(iter(namespace.get("__path__", ())), "")
        return name == self._module or bool(file and is_user_module(name, file, self._module))


def _is_user_defined_member(name: str, value: Any) -> bool:
    """Return False for the members that Python adds to a class."""
    return not name.startswith(("__", "_abc_")) or (callable(value) and not name.startswith("__annotate"))


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _is_plain_data(value: Any) -> bool:
    try:
        json.dumps(value)
    except TypeError, ValueError:
        return False
    return True
