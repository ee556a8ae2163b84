"""Run cilcore or a baseline in child processes with empty caches, and measure their time and memory."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from cilcore.errors import CilError
from cilcore.scheduling.jobs import get_stage_directory
from cilcore.storage.files.run_directory import read_tasks

SAMPLE_INTERVAL_SECONDS = 0.5


@dataclass
class Measurement:
    seconds: float
    """Wall time from the start of the first process to the exit of the last."""
    runs: list[dict[str, Any]]
    host_bytes: int
    """Peak resident memory, including child processes."""
    heap_bytes: list[int]
    """Samples of the first process's resident memory, excluding mapped files such as the dataset."""
    device_bytes: int
    generator_summaries: list[dict[str, Any]]
    """Task summary of the last training segment of each generator."""

    @property
    def throughput(self) -> float:
        """Images per second in the incremental tasks, summed over the concurrent runs."""
        return sum(compute_throughput(run["tasks"]) for run in self.runs)

    def to_report(self) -> dict[str, float]:
        return {
            "seconds": self.seconds,
            "peak_host_bytes": self.host_bytes,
            "peak_device_bytes": self.device_bytes,
        }


def compute_throughput(tasks: Sequence[dict[str, Any]]) -> float:
    """Return the training throughput of `tasks` in images per second."""
    return sum(task["train_images"] for task in tasks) / sum(task["train_seconds"] for task in tasks)


@dataclass(frozen=True)
class BenchmarkRunner:
    """Launches cilcore ("product") and the baselines on the dataset in `data_file`."""

    data_file: Path
    device: str
    has_bf16: bool
    get_used_device_bytes: Callable[[], int]

    def measure_product(self, spec: dict[str, Any], *extra_arguments: str) -> Measurement:
        return self._measure_processes(spec, [["cilcore", *self._list_run_arguments(), *extra_arguments]])

    def measure_served_study(self, spec: dict[str, Any]) -> Measurement:
        """Run the spec through a new service, whose start-up and shutdown are included."""
        command = ["cilcore.benchmarks.served_study", str(self.data_file), "spec.json", self.device]
        return self._measure_processes(spec, [command])

    def measure_plain_loop(self, spec: dict[str, Any], loader_workers: int, precision: str) -> Measurement:
        """Run the spec's method with a DataLoader loop in place of the engine's."""
        compute = {"precision": precision, "compile": False, "threads": spec["compute"]["threads"]}
        command = ["cilcore.learn.baselines.plain_loop", str(loader_workers), *self._list_run_arguments()]
        return self._measure_processes(spec | {"compute": compute}, [command])

    def _list_run_arguments(self) -> list[str]:
        return [
            "run",
            "spec.json",
            f"--data=cifar100={self.data_file}",
            f"--device={self.device}",
            "--out=out",
            "--json",
        ]

    def measure_generators(self, spec: dict[str, Any]) -> tuple[float, float]:
        """Return the real images per second of cilcore and of the baseline GAN loop, at the same thread count."""
        command = ["cilcore.learn.baselines.gan", str(self.data_file), "spec.json", self.device]
        threads = spec["compute"]["threads"]
        product = self.measure_product(spec, "--lanes=1")
        baseline = self._measure_processes(spec, [command], threads)
        return compute_throughput(product.generator_summaries), baseline.throughput

    def measure_baseline(
        self, spec: dict[str, Any], loader_workers: int, process_count: int = 1, threads: int | None = None
    ) -> Measurement:
        command = ["cilcore.learn.baselines.replay", str(self.data_file), "spec.json", self.device, str(loader_workers)]
        return self._measure_processes(spec, [command] * process_count, threads)

    def _measure_processes(
        self, spec: dict[str, Any], commands: list[list[str]], threads: int | None = None
    ) -> Measurement:
        with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
            (Path(directory) / "spec.json").write_text(json.dumps(spec), encoding="utf-8")
            cache_variables = dict.fromkeys(("CIL_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), directory)
            thread_variables = {"OMP_NUM_THREADS": str(threads)} if threads else {}
            service_variables = dict.fromkeys(
                ("CIL_URL", "CIL_DATABASE_URL", "CIL_BROKER_URL", "CIL_ARTIFACTS_URL"), ""
            )
            environment = os.environ | thread_variables | cache_variables | service_variables
            outputs = [stack.enter_context(tempfile.TemporaryFile()) for _ in commands]
            log = stack.enter_context((Path(directory) / "log").open("w+", encoding="utf-8"))
            idle_bytes = self.get_used_device_bytes()
            start_time = time.perf_counter()
            processes = [
                psutil.Popen(
                    [sys.executable, "-m", *command], cwd=directory, env=environment, stdout=output, stderr=log
                )
                for command, output in zip(commands, outputs, strict=True)
            ]
            host_bytes = 0
            heap_bytes = []
            device_bytes = 0
            while unfinished := [process for process in processes if process.poll() is None]:
                host_bytes = max(host_bytes, sum(map(_get_resident_bytes, unfinished)))
                heap_bytes.append(_get_heap_bytes(processes[0]))
                device_bytes = max(device_bytes, self.get_used_device_bytes() - idle_bytes)
                with suppress(psutil.TimeoutExpired):
                    unfinished[0].wait(SAMPLE_INTERVAL_SECONDS)
            seconds = time.perf_counter() - start_time
            for file in (*outputs, log):
                file.seek(0)
            if any(process.returncode for process in processes):
                last_log_line = log.read().strip().rpartition("\n")[2]
                raise CilError(f"{commands[0][0]} failed: {last_log_line}")
            runs = [run for output in outputs for run in json.load(output)["items"]]
            return Measurement(
                seconds, runs, host_bytes, heap_bytes, device_bytes, _read_generator_summaries(Path(directory) / "out")
            )


def _read_generator_summaries(output_directory: Path) -> list[dict[str, Any]]:
    records = [
        task.record
        for stage in output_directory.glob(get_stage_directory("*"))
        for task in read_tasks(output_directory, stage.name).values()
    ]
    return [record.facts.model_dump() for record in records if record.details.samples]


def _get_heap_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        memory = process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)
    return 0


def _get_resident_bytes(process: psutil.Process) -> int:
    """Return the process's RSS plus its children's private memory: a forked loader shares most of its pages."""
    with suppress(psutil.Error):
        return process.memory_info().rss + sum(map(_get_private_bytes, process.children(True)))
    return 0


def _get_private_bytes(loader: psutil.Process) -> int:
    """Return the USS, or the RSS on macOS, where USS requires root and spawned loaders share few pages."""
    return loader.memory_info().rss if psutil.MACOS else loader.memory_full_info().uss
