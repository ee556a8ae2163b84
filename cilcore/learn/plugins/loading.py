"""Load plug-ins. They come from the operator's arguments or from entry points, never from a spec."""

import importlib
import sys
from collections.abc import Callable, Iterable
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

from cilcore.errors import CilError
from cilcore.learn.plugins import registry
from cilcore.learn.plugins.snapshots import SNAPSHOTS, SnapshotLoader, capture_imports, refresh_snapshots


def load_plugins(files: Iterable[Path | str]) -> None:
    """Reload the registered plug-ins that were edited, then load the `cilcore.plugins` entry points and `files`.

    Args:
        files: Python files to execute. Their directories are appended to `sys.path`.

    Raises:
        CilError: A plug-in cannot be read, or raises an exception when it is executed.
    """
    registry.load_builtins()
    paths = {str(file): Path(file).resolve() for file in files}
    # A plug-in may import modules from its own directory.
    sys.path += [name for name in dict.fromkeys(str(path.parent) for path in paths.values()) if name not in sys.path]
    plugin_entry_points = entry_points(group="cilcore.plugins")
    fingerprints = {
        key: component.fingerprint for key, component in registry.REGISTERED.items() if component.fingerprint
    }
    roots = [root for fingerprint in fingerprints.values() for root in fingerprint.list_roots()]
    outdated = refresh_snapshots([*roots, *(point.module for point in plugin_entry_points), *map(str, paths.values())])
    loaders: dict[str, Callable[[], object]] = {}
    for key, fingerprint in fingerprints.items():
        if (origin := fingerprint.origin) and not outdated.isdisjoint(fingerprint.roots):
            del registry.REGISTERED[key]
            if origin in SNAPSHOTS and Path(origin) not in paths.values():
                loaders[origin] = partial(_reload_origin, origin)
    loaders |= {point.name: point.load for point in plugin_entry_points}
    loaders |= {name: partial(_run_file, path) for name, path in paths.items()}
    for name, load in loaders.items():
        try:
            with capture_imports():
                load()
        except (Exception, SystemExit) as error:
            raise CilError(f"plug-in {name}: {type(error).__name__}: {error}") from error
    registry.update_versions()


def unload_plugins() -> None:
    for key in [key for key, component in registry.REGISTERED.items() if not component.built_in]:
        del registry.REGISTERED[key]


def _reload_origin(origin: str) -> object:
    return _run_file(Path(origin)) if Path(origin).is_absolute() else importlib.import_module(origin)


def _run_file(file: Path) -> ModuleType:
    if str(file) not in SNAPSHOTS:
        file.read_bytes()  # Raises the error that prevented the snapshot.
    module = ModuleType(f"cilcore_plugin_{file.stem.replace('.', '_')}")
    module.__file__ = str(file)
    loader = SnapshotLoader(SNAPSHOTS[str(file)])
    module.__loader__ = loader
    sys.modules[module.__name__] = module
    exec(loader.get_code(module.__name__), vars(module))
    return module
