"""The devices, precision and cores of the workers, which resolve a new study's `auto` settings."""

from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import Connection

from cilcore.hardware import count_cpu_cores, has_cpu_bf16_flag
from cilcore.storage.sql.queue import worker_registry
from cilcore.storage.sql.queue.worker_registry import Worker

SHUTDOWN_WINDOW = timedelta(minutes=1)


class Capacity(NamedTuple):
    has_bf16: dict[str, bool]
    """Native bf16 support by device kind. It always has "cpu", and has "cuda" if `device: auto` should choose it."""
    cores: int
    notes: tuple[str, ...]


def get_capacity(connection: Connection) -> Capacity:
    """Return the capacity of the live workers, or else of those that stopped last, or else of this machine."""
    registered_workers = worker_registry.list_workers(connection)
    relevant_workers = [worker for worker in registered_workers if worker.alive] or _filter_last_stopped(
        registered_workers
    )
    cpus, gpus = ([worker for worker in relevant_workers if worker.device == device] for device in ("cpu", "cuda"))
    has_bf16 = {"cpu": _has_bf16_majority(cpus) if cpus else has_cpu_bf16_flag()}
    notes = []
    if gpus:
        has_bf16["cuda"] = _has_bf16_majority(gpus)
        notes += _describe_mixed_gpus(gpus)
    elif any(worker.device == "cuda" for worker in registered_workers):
        notes.append("No GPU worker is running, so `device: auto` is the CPU. `device: cuda` would wait for one.")
    return Capacity(has_bf16, min((worker.cores for worker in cpus), default=count_cpu_cores()), tuple(notes))


def _filter_last_stopped(registered_workers: list[Worker]) -> list[Worker]:
    return [
        w
        for w in registered_workers
        if w.alive_until > max(other.alive_until for other in registered_workers) - SHUTDOWN_WINDOW
    ]


def _has_bf16_majority(workers: list[Worker]) -> bool:
    return 2 * sum(worker.lanes for worker in workers if worker.has_bf16) > sum(worker.lanes for worker in workers)


def _describe_mixed_gpus(gpus: list[Worker]) -> list[str]:
    fp32_workers = [worker for worker in gpus if not worker.has_bf16]
    if len(fp32_workers) in (0, len(gpus)):
        return []
    names = ", ".join(sorted({worker.device_name for worker in fp32_workers}))
    if _has_bf16_majority(gpus):
        return [f"`precision: auto` is bf16, which most GPU lanes have. It leaves out {names}; fp32 would use all."]
    return [f"`precision: auto` is fp32, since at least half of the GPU lanes lack bf16 ({names})."]
