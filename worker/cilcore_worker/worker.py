"""The worker process: Celery messages start its execution slots, and its main thread renews their leases."""

import os
import secrets
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil
import structlog
from sqlalchemy import Connection
from tenacity import Retrying, retry_if_result, wait_fixed

from cilcore.artifacts import ArtifactStore
from cilcore.file_lease import release_all_leases
from cilcore.hardware import count_cpu_cores
from cilcore.learn.runtime.device import BrokenDeviceError, Device
from cilcore.service import broker, logs, supervisor
from cilcore.settings import Settings
from cilcore.storage.sql import events, identity
from cilcore.storage.sql.database import UNAVAILABLE_ERRORS, CurrentTime, Database
from cilcore.storage.sql.queue import leases, priority_queue, worker_registry
from cilcore.storage.sql.schema import open_database
from cilcore_worker.cache_cleanup import run_cleanup_loop
from cilcore_worker.job_store import SqlJobStore
from cilcore_worker.plugins import LoadedPlugins

log = structlog.get_logger(__name__)
THROUGHPUT_WARMUP_SECONDS = 3
TUNING_INTERVAL_SECONDS = 2
PLUGIN_POLL_INTERVAL_SECONDS = 0.25  # A submission waits for the next check of the plug-in files.


def _wait_for_deployment_id(database: Database) -> None:
    if identity.read_deployment_id(database) is None:
        log.info("Waiting for the API's first start")
        retrying = Retrying(retry=retry_if_result(lambda deployment_id: deployment_id is None), wait=wait_fixed(0.2))
        retrying(identity.read_deployment_id, database)


class WorkerProcess:
    def __init__(self, settings: Settings, device: str, slot_count: int | None, plugins: list[Path]) -> None:
        self._settings = settings
        self._id = secrets.token_hex(4)
        self._database = open_database(settings)
        self._plugins = LoadedPlugins(plugins)
        self._successor: supervisor.SupervisedProcess | None = None
        self._device = Device(settings, device, slot_count)
        self._capabilities = self._device.get_capabilities()
        artifacts = ArtifactStore(settings.artifacts_url)
        artifacts.check_access()
        _wait_for_deployment_id(self._database)
        identity.validate_artifact_store(self._database, artifacts)
        self._job_store = SqlJobStore(self._database, artifacts, self._id, self._capabilities, settings.lease_seconds)
        self._app = broker.make_app(settings)

        @self._app.task(name=broker.DRAIN_TASK_NAME)
        def drain_queue() -> None:
            self._drain_queue()

        self._notifier = broker.JobNotifier(self._app)
        self._job_store.on_job_completed = self._notify_idle_slots
        self._draining_threads: set[int] = set()
        self._exit_code: int | None = None

    def run_until_stopped(self) -> NoReturn:
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, lambda *_: setattr(self, "_exit_code", 0))
        consumer = self._app.WorkController(
            hostname=f"{self._id}@{socket.gethostname()}",
            pool_cls="threads",
            concurrency=self._device.slot_count,
            queues=[broker.QUEUES[self._device.kind].name],
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
        )
        consumer_thread = threading.Thread(target=consumer.start, name="celery", daemon=True)
        consumer_thread.start()
        threading.Thread(
            target=run_cleanup_loop, args=(self._settings, self._database), name="cache-cleanup", daemon=True
        ).start()
        threading.Thread(target=self._run_tuning_loop, name="tuning", daemon=True).start()
        log.info("Ready", worker=self._id, device=self._device.name, lanes=self._device.slot_count)
        try:
            self._run_heartbeat_loop(consumer_thread)
        except Exception:
            log.exception("The heartbeat failed")
        self._exit_process()

    def _drain_queue(self) -> None:
        self._draining_threads.add(threading.get_ident())
        try:
            self._device.drain_queue(self._job_store)
        except BrokenDeviceError as error:
            log.error("Exiting, to be restarted", cause=str(error))
            self._exit_code = 1
        finally:
            self._draining_threads.discard(threading.get_ident())

    def _run_tuning_loop(self) -> None:
        """Apply tuning decisions periodically, to start new studies and to apply what a crashed slot did not."""
        while True:
            self._job_store.apply_tuning_decisions()
            time.sleep(TUNING_INTERVAL_SECONDS)

    def _run_heartbeat_loop(self, consumer_thread: threading.Thread) -> None:
        lease_seconds = self._settings.lease_seconds
        interval = min(1.0, lease_seconds / 4)
        last_heartbeat = time.monotonic()
        connected_since = last_heartbeat
        while self._exit_code is None and consumer_thread.is_alive():
            try:
                with self._database.write() as connection:
                    # After a database outage every lease appears expired, so allow time for renewal before requeuing.
                    if time.monotonic() - last_heartbeat > lease_seconds / 2 + interval:
                        connected_since = time.monotonic()
                    self._send_heartbeat(connection, reclaim=time.monotonic() - connected_since > 3 * interval)
                    must_restart = self._handle_plugin_edits(connection)
                last_heartbeat = time.monotonic()
                if must_restart:
                    log.info("Restarting, to load the edited plug-ins", worker=self._id)
                    if self._successor:
                        self._successor.process.terminate()
                        self._successor.wait_or_kill()
                    supervisor.restart_current_process()
                self._notify_idle_slots()
            except UNAVAILABLE_ERRORS as error:
                log.warning(self._database.describe_error(error).capitalize(), cause=str(error).partition("\n")[0])
            next_heartbeat = time.monotonic() + (
                PLUGIN_POLL_INTERVAL_SECONDS if self._plugins.is_watching else interval
            )
            while self._exit_code is None and time.monotonic() < next_heartbeat:
                time.sleep(0.05)

    def _send_heartbeat(self, connection: Connection, reclaim: bool) -> None:
        lease_seconds = self._settings.lease_seconds
        if not worker_registry.record_heartbeat(connection, self._id, lease_seconds, lanes=self._device.slot_count):
            self._register_worker(connection)
        for job in list(self._job_store.jobs):
            if not leases.renew_lease(connection, job, lease_seconds):
                job.stop_event.set()
            elif time.monotonic() - job.started_at > THROUGHPUT_WARMUP_SECONDS:
                worker_registry.record_throughput(connection, job)
        if reclaim:
            leases.requeue_expired_leases(connection)

    def _handle_plugin_edits(self, connection: Connection) -> bool:
        """Return whether to restart. If so, this worker's stages have been released.

        Only a new process can load edited plug-ins, and only this one can finish runs that require the old versions.
        While such runs exist, a successor worker runs beside this one, until the machine is idle.
        """
        lease_seconds = self._settings.lease_seconds
        tags = [entry.tag for entry in self._plugins.entries]
        if not self._successor and not self._plugins.has_changed_sources():
            if self._plugins.is_watching:
                worker_registry.record_heartbeat(connection, self._id, lease_seconds, checked_at=CurrentTime())
            return False
        local_workers = [
            worker
            for worker in worker_registry.list_workers(connection, only_alive=True)
            if worker.host == socket.gethostname()
        ]
        has_dependent_stages = priority_queue.has_runs_requiring(connection, self._capabilities, tags)
        outdated_fields: dict[str, Any] = {"plugins": [], "plugin_error": None, "checked_at": None}
        if not has_dependent_stages and not (self._successor and any(worker.stages for worker in local_workers)):
            self._job_store.closed = True
            leases.release_worker_stages(connection, self._id)
            worker_registry.record_heartbeat(
                connection, self._id, worker_registry.RELOAD_SECONDS, reloading=True, **outdated_fields
            )
            return True
        self._successor = self._successor or supervisor.SupervisedProcess(sys.argv[1:], None)
        self._successor.restart_if_exited()
        successor = self._successor.process
        is_starting = successor.returncode is None and successor.pid not in {worker.pid for worker in local_workers}
        worker_registry.record_heartbeat(connection, self._id, lease_seconds, reloading=is_starting, **outdated_fields)
        return False

    def _register_worker(self, connection: Connection) -> None:
        worker_registry.delete_reloading_workers(connection, socket.gethostname(), except_pids=psutil.pids())
        worker_registry.register_worker(
            connection,
            self._settings.lease_seconds,
            id=self._id,
            host=socket.gethostname(),
            pid=os.getpid(),
            device=self._device.kind,
            device_name=self._device.name,
            lanes=self._device.slot_count,
            has_bf16=self._device.has_bf16,
            capabilities=self._capabilities,
            cores=count_cpu_cores(),
            plugins=[] if self._successor else [entry.model_dump() for entry in self._plugins.entries],
            plugin_error=self._plugins.error and events.sanitize_message(self._plugins.error),
        )

    def _notify_idle_slots(self) -> None:
        """Publish a message for each claimable stage, up to the idle slot count. This also replaces lost messages."""
        if (idle_count := self._device.slot_count - len(self._draining_threads)) > 0:
            with suppress(*UNAVAILABLE_ERRORS), self._database.read() as connection:
                if ready_count := priority_queue.count_claimable_stages(connection, self._capabilities, idle_count):
                    self._notifier.notify_workers(self._device.kind, ready_count)

    def _exit_process(self) -> NoReturn:
        """Release all stages and exit. Running jobs are not awaited, since the store rejects writes without a lease."""
        self._job_store.closed = True
        release_all_leases()
        with suppress(*UNAVAILABLE_ERRORS), self._database.write() as connection:
            leases.release_worker_stages(connection, self._id)
            worker_registry.record_heartbeat(connection, self._id, -1)
        log.info("Stopped", worker=self._id)
        os._exit(1 if self._exit_code is None else self._exit_code)


def run_worker(settings: Settings, device: str, slot_count: int | None, plugins: list[Path]) -> NoReturn:
    logs.configure_logging()
    WorkerProcess(settings, device, slot_count, plugins).run_until_stopped()
