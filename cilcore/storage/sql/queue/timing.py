"""Estimate remaining time from the throughput that workers have measured."""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np
from sqlalchemy import Connection, select

from cilcore.scheduling.readiness import ACTIVE_STAGE_STATUSES
from cilcore.storage.sql.queue import fairness, worker_registry
from cilcore.storage.sql.tables import stages, throughput


class RemainingWork(NamedTuple):
    """The images still to train in a study's stages of one kind and workload."""

    kind: str
    workload: str
    images: int
    max_stage_images: int
    """The remaining images of the largest single stage."""


class DurationEstimator:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._throughput = {row.workload: row for row in connection.execute(select(throughput))}
        self.workers = worker_registry.list_workers(connection, only_alive=True)
        self._devices = Counter(worker.device for worker in self.workers)
        self._get_queues = cache(self._read_queues)

    def estimate_seconds(
        self, device: str, loads: Iterable[RemainingWork], max_priority: float | None = None, owner: str | None = None
    ) -> float | None:
        """Estimate the time until `loads` are trained.

        Args:
            device: The device kind.
            loads: The remaining work.
            max_priority: Priority of their last stage, to include the queued work before it. None assumes an empty
                queue.
            owner: The user whose queue they are in.

        Returns:
            Seconds, or None if a workload has not been measured.
        """
        device_seconds = 0.0
        critical_path = dict[str, float]()
        for load in loads:
            if load.images:
                if (rate := self._throughput.get(load.workload)) is None:
                    return None
                device_seconds += load.images / rate.per_device
                critical_path[load.kind] = max(critical_path.get(load.kind, 0), load.max_stage_images / rate.per_stage)
        if max_priority is not None:
            queues = dict(self._get_queues(device))
            priorities, seconds = queues.pop(owner or "", np.empty((2, 0)))
            owner_seconds = float(seconds[priorities <= max_priority].sum())
            # In that time every other user gets equal device time, up to their queued work.
            device_seconds = owner_seconds + sum(
                min(owner_seconds, float(other_seconds.sum())) for _, other_seconds in queues.values()
            )
        return max(device_seconds / max(1, self._devices[device]), sum(critical_path.values()))

    def _read_queues(self, device: str) -> dict[str, np.ndarray]:
        """Return for each user a 2 x n array of their active stages' priorities and remaining device seconds."""
        seconds = (stages.c.images - stages.c.images_done) / throughput.c.per_device
        query = select(stages.c.priority, seconds).join(throughput, throughput.c.workload == stages.c.workload)
        query = query.where(stages.c.status.in_(ACTIVE_STAGE_STATUSES), stages.c.device == device)
        return {
            share.owner: np.array([*map(tuple, self._connection.execute(query.where(share.stage_filter)))])
            .reshape(-1, 2)
            .T
            for share in fairness.list_user_shares(self._connection, device)
        }
