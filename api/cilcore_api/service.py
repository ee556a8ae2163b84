"""Application state that all routes share: the database, the stores and the broker."""

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from sqlalchemy import select

from cilcore.artifacts import ArtifactStore, StorageError
from cilcore.data.dataset_store import BUILTIN_NAMES, DatasetStore
from cilcore.data.derived import DerivedCache
from cilcore.data.weights_store import WeightsStore
from cilcore.service import broker
from cilcore.service.tokens import ensure_token
from cilcore.settings import Settings
from cilcore.spec.builtin_datasets import BUILTIN_DATASETS
from cilcore.spec.dataset_info import DatasetInfo
from cilcore.spec.planning.stages import StageConfig
from cilcore.spec.resolution.resolve import Environment
from cilcore.storage.sql import identity
from cilcore.storage.sql.database import CurrentTime
from cilcore.storage.sql.queue import capacity, worker_registry
from cilcore.storage.sql.schema import open_database

PLUGIN_RELOAD_TIMEOUT_SECONDS = 60


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.token = ensure_token(settings)
        self.database = open_database(settings)
        # Do not retry an unavailable store: the request gets status 503, and the client retries.
        self.artifacts = ArtifactStore(settings.artifacts_url, retry_timeout=0)
        self.artifacts.check_access()
        identity.bind_artifact_store(self.database, self.artifacts)
        self.datasets = DatasetStore(settings, retry_timeout=0)
        self.weights = WeightsStore(self.artifacts)
        self.derived = DerivedCache(self.datasets.directory, self.artifacts)
        self.decoding_progress: dict[str, tuple[int, int]] = {}
        """(decoded, total) image counts of each upload that this process is decoding, by dataset name."""
        self._notifier = broker.JobNotifier(broker.make_app(settings))

    def get_environment(self) -> Environment:
        """Wait until all workers have reloaded modified plug-ins, then return their components and capacity.

        Raises:
            HTTPException: 503 after `PLUGIN_RELOAD_TIMEOUT_SECONDS`.
        """
        request_time = None
        deadline = time.monotonic() + PLUGIN_RELOAD_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            with self.database.read() as connection:
                request_time = request_time or connection.execute(select(CurrentTime())).scalar_one()
                if worker_registry.has_checked_plugins(connection, request_time):
                    return Environment(
                        worker_registry.build_catalog(connection),
                        self.datasets.find_dataset,
                        *capacity.get_capacity(connection),
                        resolve_weights=self.weights.pin_name,
                    )
            time.sleep(0.05)
        raise HTTPException(503, "a worker is still reloading modified plug-ins; try again shortly")

    def find_dataset_info(self, content_hash: str) -> DatasetInfo | None:
        """Return the dataset's metadata, or None if it was deleted or the store is unavailable."""
        with suppress(StorageError):
            return self.datasets.read_info(content_hash) or BUILTIN_DATASETS.get(BUILTIN_NAMES.get(content_hash, ""))
        return None

    def estimate_derived_bytes(self, stage_configs: Iterable[StageConfig]) -> int:
        return self.derived.estimate_missing_bytes(
            stage_configs, lambda content_hash: self.datasets.find_dataset("", content_hash)
        )

    def notify_workers(self) -> None:
        """Publish one message per idle execution slot. Call it after the commit, so that workers see the new stages."""
        with self.database.read() as connection:
            idle_slots = [
                (worker.device, worker.lanes - len(worker.stages))
                for worker in worker_registry.list_workers(connection, only_alive=True)
            ]
        for device in dict(idle_slots):
            self._notifier.notify_workers(device, sum(slot_count for kind, slot_count in idle_slots if kind == device))


async def _get_service(request: Request) -> Service:
    return request.app.state.service


ServiceDep = Annotated[Service, Depends(_get_service)]
