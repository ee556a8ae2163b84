"""Find the user's modules that a plug-in imports, directly or transitively, without executing them."""

import ast
import functools
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from pathlib import Path

_STANDARD_LIBRARY = tuple({sysconfig.get_path(kind) + os.sep for kind in ("stdlib", "platstdlib")})


@dataclass(frozen=True)
class Source:
    name: str
    """The module name, or the absolute path of a file that is executed instead of imported."""
    file: str
    content: bytes

    @property
    def tree(self) -> ast.Module:
        return _parse_module(self.content)

    @property
    def package(self) -> str:
        return self.name if Path(self.file).name == "__init__.py" else self.name.rpartition(".")[0]

    def list_imports(self) -> list[str]:
        """Return every name that may be an imported module, with their parent packages and those of this module."""
        names = [self.name]
        for node in _find_imports(self.content):
            with suppress(ImportError):  # A relative import outside a package fails when it is executed.
                names += (resolve_name(name, self.package) for name in list_imported_names(node))
        return [name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1)]


def read_sources(roots: Iterable[str]) -> dict[str, Source]:
    """Read `roots`, which are values of `Source.name`, and the user's modules that they import."""
    sources = {name: source for name in roots if (source := _read_source(name, importer=name))}
    pending = list(sources.values())
    for importer in pending:
        for name in importer.list_imports():
            if name not in sources and not Path(name).is_absolute() and (source := _read_source(name, importer.name)):
                sources[name] = source
                pending.append(source)
    return sources


def is_user_module(name: str, file: str, importer: str = "") -> bool:
    """Return whether module `name` is user code. An installed package is only if `importer` belongs to it."""
    top = name.partition(".")[0]
    is_installed = file.startswith(_STANDARD_LIBRARY) or {"site-packages", "dist-packages"} & set(Path(file).parts)
    return top == importer.partition(".")[0] or not (top in ("cilcore", "__main__") or is_installed)


def list_imported_names(node: ast.AST) -> list[str]:
    """Return the possibly relative names in an import statement, or in `import_module` with a literal argument."""
    match node:
        case ast.Import(names=aliases):
            return [alias.name for alias in aliases]
        case ast.ImportFrom(module=module, names=aliases, level=level):
            prefix = "." * level + (f"{module}." if module else "")
            return [prefix + alias.name for alias in aliases]
        case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
            return [name] if ast.unparse(function).endswith(("import_module", "__import__")) else []
    return []


def find_type_imports(tree: ast.Module) -> dict[str, ast.Import | ast.ImportFrom]:
    """Return the import statements under `if TYPE_CHECKING`, keyed by the names that they bind."""
    blocks = (node for node in tree.body if isinstance(node, ast.If) and _is_type_checking(node))
    nodes = (node for block in blocks for statement in block.body for node in ast.walk(statement))
    return {
        (alias.asname or alias.name).partition(".")[0]: node
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }


def _is_type_checking(node: ast.If) -> bool:
    return ast.unparse(node.test) in ("TYPE_CHECKING", "typing.TYPE_CHECKING")


@functools.lru_cache(1024)
def _parse_module(content: bytes) -> ast.Module:
    try:
        return ast.parse(content)
    except SyntaxError, ValueError:  # Importing the module reports the error.
        return ast.Module([ast.Pass()], [])


@functools.lru_cache(1024)
def _find_imports(content: bytes) -> list[ast.AST]:
    """Return the executed imports. One under `TYPE_CHECKING` is included only if an option's annotation uses it."""
    tree = _parse_module(content)
    nodes = list(_walk_executed(tree))
    options = [option for node in nodes if isinstance(node, ast.arguments) for option in node.kwonlyargs]
    annotations = " ".join(ast.unparse(option) for option in options)
    type_imports = [node for name, node in find_type_imports(tree).items() if name in annotations]
    return [*filter(list_imported_names, nodes), *type_imports]


def _walk_executed(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    children: Iterable[ast.AST] = ast.iter_child_nodes(node)
    if isinstance(node, ast.If) and (_is_type_checking(node) or ast.unparse(node.test) == "__name__ == '__main__'"):
        children = node.orelse
    for child in children:
        yield from _walk_executed(child)


def _read_source(name: str, importer: str) -> Source | None:
    file = name if Path(name).is_absolute() else find_module_file(name, importer)
    with suppress(OSError):
        return Source(name, file, Path(file).read_bytes()) if file else None
    return None


def find_module_file(name: str, importer: str = "") -> str | None:
    """Return the source file of module `name`, or None if it is not user code."""
    top, *parts = name.split(".")
    if top in sys.modules and not is_user_module(top, _get_imported_file(top), importer):
        return None
    spec = _find_top_level_spec(top)
    for part in parts:  # `importlib.util.find_spec` would execute the parent package.
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    file = spec.origin if spec else _get_imported_file(name)
    return file if file and file.endswith(".py") and is_user_module(name, file, importer) else None


def _find_top_level_spec(name: str) -> ModuleSpec | None:
    """Find a module on disk, ignoring `sys.modules` and the snapshots, which may be outdated."""
    finders = (finder for finder in sys.meta_path if not finder.__module__.startswith(__package__))
    return next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)


def _get_imported_file(name: str) -> str:
    return getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or ""
