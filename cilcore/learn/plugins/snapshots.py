"""Execute the user's modules from the bytes that were hashed, never from a .pyc file or a later edit."""

import importlib
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

import psutil

from cilcore.learn.plugins.imports import Source, find_module_file, read_sources

log = logging.getLogger(__name__)
SNAPSHOTS: dict[str, Source] = {}
_not_imported: set[str] = set()
_is_loading = ContextVar("is_loading", default=False)


class SnapshotLoader(SourceFileLoader):
    def __init__(self, source: Source) -> None:
        super().__init__(source.name, source.file)
        self.source = source

    def get_code(self, fullname: str) -> CodeType:
        _not_imported.discard(self.source.name)
        return compile(self.source.content, self.source.file, "exec", dont_inherit=True)


class _SnapshotFinder(MetaPathFinder):
    """Serves only the first import of a module, so that the user's `importlib.reload` reads the file."""

    def find_spec(self, fullname: str, path: object = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if _is_loading.get() and fullname not in SNAPSHOTS and find_module_file(fullname):
            add_snapshots(read_sources([fullname]))
        if fullname not in _not_imported or target is not None:
            return None
        source = SNAPSHOTS[fullname]
        return spec_from_file_location(fullname, source.file, loader=SnapshotLoader(source))


_FINDER = _SnapshotFinder()


@contextmanager
def capture_imports() -> Iterator[None]:
    """Also snapshot the modules that are found only during execution, such as after a change to `sys.path`."""
    token = _is_loading.set(True)
    try:
        yield
    finally:
        _is_loading.reset(token)


def refresh_snapshots(roots: Iterable[str]) -> set[str]:
    """Read `roots` and reread all snapshots. Remove the outdated modules from `sys.modules`, and return their names."""
    importlib.invalidate_caches()
    sources = read_sources([*SNAPSHOTS, *roots])
    outdated = {name for name, source in SNAPSHOTS.items() if sources.get(name) != source}
    outdated |= {name for name in sources.keys() & sys.modules.keys() if not _is_imported_from(sources[name])}
    imports = {name: set(source.list_imports()) for name, source in sources.items()}
    while importers := {name for name in imports.keys() - outdated if imports[name] & outdated}:
        outdated |= importers
    for name in outdated:
        module = sys.modules.pop(name, None)
        if module and name in sources and not isinstance(module.__loader__, SnapshotLoader):
            log.warning("%s may have been edited since its import, so plug-ins get a new import of it", name)
        parent, _, child = name.rpartition(".")
        # `from parent import child` would still find the attribute.
        if module and parent not in outdated and getattr(sys.modules.get(parent), child, None) is module:
            delattr(sys.modules[parent], child)
    _not_imported.clear()
    SNAPSHOTS.clear()
    add_snapshots(sources)
    return outdated


def add_snapshots(sources: dict[str, Source]) -> None:
    """Add `sources` to `SNAPSHOTS` without replacing existing entries."""
    for name in sources.keys() - SNAPSHOTS.keys():
        SNAPSHOTS[name] = sources[name]
        if name not in sys.modules:
            _not_imported.add(name)
    if _not_imported and _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def _is_imported_from(source: Source) -> bool:
    """Return whether the imported module ran `source`. With another loader, the file must predate this process."""
    namespace = vars(sys.modules[source.name])
    if isinstance(loader := namespace.get("__loader__"), SnapshotLoader):
        return loader.source == source
    return (
        namespace.get("__file__") == source.file and Path(source.file).stat().st_ctime < psutil.Process().create_time()
    )
