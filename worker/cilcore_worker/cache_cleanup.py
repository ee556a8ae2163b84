"""Evict this machine's cached data of deleted experiments and datasets."""

import shutil
import sqlite3
import time
from contextlib import suppress

from cilcore.data.dataset_store import DatasetStore
from cilcore.data.derived import DerivedCache
from cilcore.service import broker
from cilcore.settings import Settings
from cilcore.storage.sql.database import UNAVAILABLE_ERRORS, Database
from cilcore.storage.sql.experiments import retention

CLEANUP_INTERVAL_SECONDS = 60


def run_cleanup_loop(settings: Settings, database: Database) -> None:
    while True:
        with suppress(OSError, sqlite3.OperationalError, *UNAVAILABLE_ERRORS):  # The next iteration cleans up.
            broker.delete_delivered_messages(settings)
            evict_unused_caches(settings, database)
        time.sleep(CLEANUP_INTERVAL_SECONDS)


def evict_unused_caches(settings: Settings, database: Database) -> None:
    datasets = DatasetStore(settings, retry_timeout=0)
    if (derived := DerivedCache(datasets.directory, datasets.artifacts)).list_file_sizes():
        with database.read() as connection:
            in_use = retention.list_configs_in_use(connection)
        derived.remove_unused(in_use)
    if datasets.directory.is_relative_to(settings.home / "cache"):
        for cached_directory in datasets.directory.glob("[0-9a-f]" * 32):
            if datasets.read_info(cached_directory.name) is None:
                shutil.rmtree(cached_directory)
