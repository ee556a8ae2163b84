"""Hash a plug-in's code, so that an edit invalidates its cached results."""

import ast
import hashlib
import inspect
import linecache
import sys
from contextlib import suppress
from importlib.util import decode_source
from pathlib import Path
from types import FrameType, FunctionType
from typing import Any

from cilcore.errors import CilError
from cilcore.learn.plugins.imports import Source, find_module_file, is_user_module, list_imported_names, read_sources
from cilcore.learn.plugins.paper_metadata import remove_paper_metadata
from cilcore.learn.plugins.references import ReferenceCollector
from cilcore.learn.plugins.snapshots import SNAPSHOTS, SnapshotLoader, add_snapshots


class Fingerprint:
    """Hashes the same texts as release 0.3.0, to keep its cache keys, followed by any other dependencies of the
    code.
    """

    def __init__(self, code: Any) -> None:
        """Must be called while `code` is being registered."""
        function = _get_defining_function(code)
        namespace = function.__globals__ if function else vars(sys.modules[code.__module__])
        self._code = code
        self._namespace = namespace
        self._file = function.__code__.co_filename if function else namespace.get("__file__") or _find_cell_file()
        self._texts = [read_text(self._file)]
        if not self._texts[0]:
            raise CilError(f"the source of {code.__name__} cannot be read, so define it in a file")
        self._modules = {namespace["__name__"]}
        if "__file__" in namespace:  # A notebook has no file, and its variables change between cells.
            self._texts += _collect_dependency_texts(namespace, namespace["__name__"], self._modules)
        self._is_interactive = namespace["__name__"] == "__main__" or "__file__" not in namespace
        loaded = _find_loading_source()
        self.origin = loaded.name if loaded else None if self._is_interactive else namespace["__name__"]
        """The file or module whose execution registers the component. None for a notebook or a script."""
        self.roots = [self.origin] if self.origin else [self._file] if "__file__" in namespace else []
        """The `Source.name` of each module that the code depends on directly."""
        if not self._is_interactive:
            self.roots += [name for name in self._modules if name in sys.modules and not _is_executed_file(name)]

    def list_roots(self) -> list[str]:
        """Return `roots` and the modules that a notebook's functions import, which change as its cells are run."""
        imports = ReferenceCollector(self._code, self._is_hashed, True).imports if self._is_interactive else []
        return [*self.roots, *(name for name in imports if name and find_module_file(name))]

    def compute_hash(self) -> str:
        sources = self._collect_sources()
        texts = [_decode_text(source) for _, source in sorted(sources.items()) if self._has_effect(source, sources)]
        texts = [text for text in texts if text not in self._texts]
        literals = _find_assignments([self._texts[0], *map(_decode_text, sources.values())])
        for name, value in ReferenceCollector(self._code, self._is_hashed, self._is_interactive).values:
            # Outside a notebook, a variable that no source assigns comes from a library.
            is_determined = value in literals[name] if name in literals else not self._is_interactive
            if not is_determined and f"{name}={value}" not in self._texts:
                texts.append(f"{name}={value}")
        hashed_texts = remove_paper_metadata([*self._texts, *texts])
        return hashlib.blake2b("\0".join(hashed_texts).encode(), digest_size=8).hexdigest()

    def _collect_sources(self) -> dict[str, Source]:
        add_snapshots(read_sources(roots := self.list_roots()))
        sources: dict[str, Source] = {}
        for name in roots:
            if name in SNAPSHOTS and name not in sources:
                sources[name] = SNAPSHOTS[name]
                roots += SNAPSHOTS[name].list_imports()
        return sources

    def _is_hashed(self, function: FunctionType) -> bool:
        if function.__code__.co_filename == self._file and function.__globals__ is self._namespace:
            return True
        name = function.__globals__.get("__name__", "")
        is_current = getattr(sys.modules.get(name), "__dict__", None) is function.__globals__
        return not self._is_interactive or (is_current and name in self._modules and name != "__main__")

    def _has_effect(self, source: Source, sources: dict[str, Source]) -> bool:
        """Return whether `source` has code other than scalars that are imported by name and hashed by value."""
        tree = source.tree
        if len(tree.body) <= bool(ast.get_docstring(tree)):
            return False
        if not all(isinstance(node, ast.Assign | ast.AnnAssign | ast.Expr) for node in tree.body):
            return True
        variables = getattr(sys.modules.get(source.name), "__dict__", {})
        prefix = source.name + "."
        nodes = [node for importer in sources.values() for node in ast.walk(importer.tree)]
        imported = [name + "." for node in nodes for name in list_imported_names(node)]
        names = [name.removeprefix(prefix)[:-1] for name in imported if name.startswith(prefix)]
        is_relative = any(name.startswith(".") for name in imported)
        return is_relative or not (names and all(f"{n}={variables.get(n)!r}" in self._texts for n in names))


def _get_defining_function(code: Any) -> FunctionType | None:
    """Return `code` without its decorators, or the first method that a class defines in its own module."""
    members = vars(code).values() if inspect.isclass(code) else [code]
    functions = (function for member in members if inspect.isfunction(function := inspect.unwrap(member)))
    if not inspect.isclass(code):
        return next(functions, None)
    module_functions = (f for f in functions if f.__globals__.get("__name__") == code.__module__)
    return next((function for function in module_functions if function.__code__.co_filename != "<string>"), None)


def _find_top_level_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame


def _find_cell_file() -> str:
    """Return the file name of the running notebook cell, for a class that defines no function."""
    frame = _find_top_level_frame()
    return frame.f_code.co_filename if frame else ""


def _find_loading_source() -> Source | None:
    """Return the snapshot whose top-level code is running. It may register through a function of another module."""
    frame = _find_top_level_frame()
    loader = frame and frame.f_globals.get("__loader__")
    return loader.source if isinstance(loader, SnapshotLoader) else None


def _is_executed_file(module: str) -> bool:
    loader = vars(sys.modules[module]).get("__loader__")
    return isinstance(loader, SnapshotLoader) and Path(loader.source.name).is_absolute()


def _find_assignments(texts: list[str]) -> dict[str, set[str]]:
    """Map the name of each assigned variable to the `repr` of its literal values."""
    literals: dict[str, set[str]] = {}
    for text in texts:
        for node in ast.walk(Source("", "", text.encode()).tree):
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                for name in (name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)):
                    values = literals.setdefault(name, set())
                    with suppress(ValueError, TypeError):
                        values.add(repr(ast.literal_eval(node.value)))
    return literals


def _decode_text(source: Source) -> str:
    """Return the text that `linecache` would return for a file with this content."""
    try:
        return decode_source(source.content).removesuffix("\n") + "\n"
    except SyntaxError, ValueError:
        return repr(source.content)


def read_text(file: str) -> str:
    """Return the text of `file`, from its snapshot if it has one. `file` may also name a notebook cell."""
    if snapshot := next((source for source in SNAPSHOTS.values() if source.file == file), None):
        return _decode_text(snapshot)
    linecache.checkcache(file)
    return "".join(linecache.getlines(file))


def _collect_dependency_texts(namespace: dict[str, Any], package: str, visited_modules: set[str]) -> list[str]:
    texts = []
    for name, value in list(namespace.items()):
        if isinstance(value, int | float | str) and not name.startswith("__"):
            texts.append(f"{name}={value!r}")
        module = value if inspect.ismodule(value) else sys.modules.get(str(getattr(value, "__module__", "")))
        file = getattr(module, "__file__", None)
        if (
            module
            and file
            and module.__name__ not in visited_modules
            and is_user_module(module.__name__, file, package)
        ):
            visited_modules.add(module.__name__)
            texts += [read_text(file), *_collect_dependency_texts(vars(module), package, visited_modules)]
    return texts
