"""The `cil bench` command."""

import os
import tempfile
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.console import Console
from rich.filesize import decimal

from cilcore.cli.output import AsJson, print_output, print_table
from cilcore.cli.serve import DeviceName
from cilcore.client.terminal import print_message
from cilcore.settings import Settings

GPU_SCALE = 50


class Benchmark(StrEnum):
    warm = "warm"
    networks = "networks"
    methods = "methods"
    run = "run"
    device = "device"
    study = "study"
    generators = "generators"
    overhead = "overhead"
    flat = "flat"
    service = "service"


def run_benchmarks(
    sections: Annotated[
        list[Benchmark] | None,
        typer.Argument(help="Sections to run. Default: all, which can take over an hour on a small CPU."),
    ] = None,
    data: Annotated[
        Path | None, typer.Option(exists=True, help="CIFAR-100 as an .npz file. Default: random images.")
    ] = None,
    device: DeviceName = "auto",
    scale: Annotated[
        int | None, typer.Option(min=1, help=f"Multiplier of the epochs. Default: 1, or {GPU_SCALE} on a GPU.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Repetitions of each measurement in `warm` and `networks`.")] = 3,
    loader_workers: Annotated[
        int | None, typer.Option(min=0, help="The baseline's DataLoader workers. Default: the fastest count.")
    ] = None,
    shape: Annotated[
        Literal["runs", "arms", "classes", "experiments"],
        typer.Option(help="The dimension that is large in `service`."),
    ] = "runs",
    seeds: Annotated[int, typer.Option(min=1, help="Number of seeds for `--shape runs`, at 270 runs per seed.")] = 30,
    database_url: Annotated[str, typer.Option(help="An empty Postgres database for `service`. Default: SQLite.")] = "",
    as_json: AsJson = False,
) -> None:
    """Measure training speed against a plain DataLoader loop, and the service's response times."""
    requested_sections = sections or list(Benchmark)
    figures = dict[str, Any]()
    with tempfile.TemporaryDirectory() as temporary_directory:
        # Override every setting that could point at the user's service.
        os.environ.update(dict.fromkeys(("CIL_URL", "CIL_BROKER_URL", "CIL_ARTIFACTS_URL"), ""))
        os.environ.update(CIL_HOME=temporary_directory, CIL_DATABASE_URL=database_url)
        training_sections: list[Benchmark] = [section for section in requested_sections if section != Benchmark.service]
        if training_sections:
            figures |= _measure_training(
                training_sections, data, Path(temporary_directory), device, scale, rounds, loader_workers
            )
        if Benchmark.service in requested_sections:
            from cilcore.benchmarks.service import measure_service

            figures["service"] = measure_service(shape, seeds)
    print_output(figures, as_json, lambda console, _: print_table(console, ["figure"], ["value"], _iter_rows(figures)))


def _measure_training(
    sections: list[Benchmark],
    data_file: Path | None,
    temporary_directory: Path,
    device_name: str,
    scale: int | None,
    rounds: int,
    loader_workers: int | None,
) -> dict[str, Any]:
    from cilcore.benchmarks.processes import BenchmarkRunner
    from cilcore.benchmarks.training import TrainingBenchmarks, write_random_images
    from cilcore.learn.runtime.device import Device

    device = Device(Settings.from_environment(), device_name)
    if data_file is None:
        write_random_images(data_file := temporary_directory / "random.npz")
    runner = BenchmarkRunner(data_file.resolve(), str(device.torch_device), device.has_bf16, device.get_used_bytes)
    benchmarks = TrainingBenchmarks(
        runner, device.slot_count, scale or (1 if device.kind == "cpu" else GPU_SCALE), rounds, loader_workers
    )
    measure_by_section = {
        Benchmark.warm: benchmarks.measure_warm_training,
        Benchmark.networks: benchmarks.measure_networks,
        Benchmark.methods: benchmarks.measure_methods,
        Benchmark.run: benchmarks.measure_run,
        Benchmark.device: benchmarks.measure_full_device,
        Benchmark.study: benchmarks.measure_study,
        Benchmark.generators: benchmarks.measure_generators,
        Benchmark.overhead: benchmarks.measure_overhead,
        Benchmark.flat: benchmarks.measure_long_run,
    }
    figures: dict[str, Any] = {"machine": {"device": device.name, "bf16": device.has_bf16}}
    for section in sections:
        print_message(Console(stderr=True), f"Measuring {section}")
        figures[section.value] = measure_by_section[section]()
        for row in _iter_rows(figures[section.value]):  # Print now, in case a later section is interrupted.
            print_message(Console(stderr=True), "  {}: {}".format(*row))
    return figures


def _iter_rows(figures: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in figures.items():
        label = f"{prefix}{name.replace('_', ' ')}"
        if isinstance(value, dict):
            yield from _iter_rows(value, f"{label}: ")
        elif "bytes" in label:
            yield from [(label, decimal(value))] if value else []
        else:
            yield label, f"{value:,.{0 if value >= 100 else 3}f}" if isinstance(value, float) else str(value)
