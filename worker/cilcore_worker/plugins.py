"""A worker's plug-ins, and whether their files have been edited since it loaded them."""

import os
from pathlib import Path

import structlog

from cilcore.errors import CilError
from cilcore.learn.plugins import manifest
from cilcore.learn.plugins.imports import read_sources
from cilcore.learn.plugins.loading import load_plugins, unload_plugins
from cilcore.learn.plugins.snapshots import SNAPSHOTS

log = structlog.get_logger(__name__)
RELOADED_VARIABLE = "CIL_RELOADED"


class LoadedPlugins:
    def __init__(self, files: list[Path]) -> None:
        """Load `files`. An error is raised at the first start, and only logged after a reload."""
        self.error: str | None = None
        try:
            load_plugins(files)
            self.entries = manifest.list_entries(built_in=False)
        except CilError as error:
            if RELOADED_VARIABLE not in os.environ:
                raise
            unload_plugins()
            self.error = str(error)
            self.entries = []
            log.error("Continuing without plug-ins until they are edited again", cause=self.error)
        self._sources = dict(SNAPSHOTS)
        self._roots = [*SNAPSHOTS, *(str(file.resolve()) for file in files)]
        os.environ[RELOADED_VARIABLE] = "1"

    @property
    def is_watching(self) -> bool:
        return bool(self._roots)

    def has_changed_sources(self) -> bool:
        return read_sources(self._roots) != self._sources
