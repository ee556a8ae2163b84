"""Compare cilcore's training speed with the baseline's, on a shortened version of the thesis protocol."""

import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cilcore.benchmarks.processes import BenchmarkRunner, Measurement, compute_throughput
from cilcore.hardware import count_cpu_cores

Figures = dict[str, Any]
GRID = {"selector": ["random", "herding", "core_high"], "corrector": ["none", "il2m", "bic_an"]}
INCREMENT = 5
THESIS_EPOCHS = 70
GENERATOR_IMAGES = 10_000 * 5 * 64


class Workload(NamedTuple):
    """A network with a dataset that is small enough to train on a CPU in seconds."""

    network: dict[str, Any]
    image_size: int
    images_per_class: int
    batch_size: int


def _build_timm_workload(name: str) -> Workload:
    return Workload({"kind": "timm", "name": name, "size": 224, "pretrained": False}, 32, 64, 64)


WORKLOADS = {
    "convnet": Workload({"kind": "convnet"}, 32, 5_120, 128),
    "lenet": Workload({"kind": "lenet"}, 32, 2_560, 128),
    "resnet32": Workload({"kind": "resnet32"}, 32, 640, 128),
    "resnet18_cifar": Workload({"kind": "resnet18_cifar"}, 32, 256, 128),
    "resnet18": Workload({"kind": "resnet18"}, 64, 512, 64),
    "timm_resnet18": _build_timm_workload("resnet18"),
    "timm_vit_tiny": _build_timm_workload("vit_tiny_patch16_224"),
    "timm_vit_base": _build_timm_workload("vit_base_patch16_224"),
}
CONVOLUTIONAL_METHODS = "icarl", "lucir", "der", "foster", "podnet"
TRANSFORMER_METHODS = "l2p", "ease", "inflora"
CPU_METHODS = {"resnet32": CONVOLUTIONAL_METHODS, "timm_vit_tiny": TRANSFORMER_METHODS}
GPU_METHODS = {
    "timm_vit_base": TRANSFORMER_METHODS,
    "resnet32": CONVOLUTIONAL_METHODS,
    "resnet18_cifar": CONVOLUTIONAL_METHODS,
}


def write_random_images(file: Path, class_count: int = 100, images_per_class: int = 500, image_size: int = 32) -> None:
    """Write a random dataset, by default of CIFAR-100's shape. Training speed does not depend on pixel values."""
    train_count = class_count * images_per_class
    count = class_count * (images_per_class + images_per_class // 5)
    images = np.random.default_rng(0).integers(256, size=(count, image_size, image_size, 3), dtype=np.uint8)
    labels = np.arange(count) % class_count
    np.savez(
        file,
        x_train=images[:train_count],
        y_train=labels[:train_count],
        x_test=images[train_count:],
        y_test=labels[train_count:],
    )


class TrainingBenchmarks:
    """The training sections of `cil bench`. Each `measure_*` method returns one section's figures.

    Args:
        runner: Launches and measures the processes.
        slot_count: Number of execution slots of the device.
        scale: Multiplier of all epoch and iteration counts.
        rounds: Number of repetitions of each throughput measurement.
        loader_workers: The baseline's DataLoader worker count, or None to use the fastest.
    """

    def __init__(
        self, runner: BenchmarkRunner, slot_count: int, scale: int, rounds: int, loader_workers: int | None
    ) -> None:
        self._runner = runner
        self._slot_count = slot_count
        self._scale = scale
        self._rounds = rounds
        if loader_workers is not None:
            self._loader_workers = loader_workers

    def _build_spec(
        self, base_classes: int, base_epochs: int, tasks: int, epochs: int, **fields: Any
    ) -> dict[str, Any]:
        return {
            "preset": "thesis-cifar100",
            "network": {"kind": "resnet32"},
            "selector": "random",
            "scenario": {"base_classes": base_classes, "increment": INCREMENT, "tasks": tasks},
            "training": {
                "batch_size": 128,
                "base": {"epochs": base_epochs * self._scale},
                "incremental": {"epochs": epochs * self._scale},
            },
            **fields,
        }

    @cached_property
    def _loader_workers(self) -> int:
        """The DataLoader worker count at which the baseline is fastest."""
        choices = sorted({0, 1, *(n for n in (2, 4, 8) if n <= count_cpu_cores())})
        return max(
            choices, key=lambda workers: self._runner.measure_baseline(self._build_spec(1, 1, 1, 1), workers).throughput
        )

    def measure_warm_training(self) -> Figures:
        """Measure training throughput after the base task's warm-up, as the median of interleaved rounds."""
        throughputs = self._compare_throughput(self._runner, self._build_spec(1, 1, 1, 2), ["auto"])["auto"]
        return {"images_per_second": throughputs, "loader_workers": self._loader_workers}

    def measure_networks(self) -> Figures:
        """Measure warm throughput for each network family, in the device's fastest precision and in fp32."""
        figures = {}
        for name, workload in WORKLOADS.items():
            if name == "timm_vit_base" and self._runner.device == "cpu":
                continue
            spec = self._build_spec(1, 1, 1, 1, network=workload.network)
            spec["training"]["batch_size"] = workload.batch_size
            with self._write_dataset(workload, 1 + INCREMENT) as runner:
                figures[name] = self._compare_throughput(
                    runner, spec, ["auto", "fp32"] if runner.has_bf16 else ["fp32"]
                )
        return figures

    def measure_methods(self) -> Figures:
        """Time whole commands against the same method in a plain loop: in fp32, and for transformers also in bf16."""
        figures: Figures = {}
        on_cpu = self._runner.device == "cpu"
        for name, methods in (CPU_METHODS if on_cpu else GPU_METHODS).items():
            workload = WORKLOADS[name]
            is_transformer = methods == TRANSFORMER_METHODS
            phase = {"epochs": self._scale}
            augment = {"kind": "resized_crop_flip", "fused": True} if is_transformer else "crop_flip"
            spec = {
                "dataset": "cifar100",
                "network": workload.network,
                "scenario": {"increment": INCREMENT},
                "memory": {"per_class": 20},
                "training": {"augment": augment, "last_batch": "drop", "base": phase, "incremental": phase},
                "compute": {"threads": count_cpu_cores() if on_cpu else 1},
            }
            with self._write_dataset(workload, 3 * INCREMENT) as runner:
                for method in methods:
                    product = runner.measure_product(spec | {"method": method})
                    for precision in ["fp32", "bf16"] if is_transformer and runner.has_bf16 else ["fp32"]:
                        baseline = runner.measure_plain_loop(spec | {"method": method}, self._loader_workers, precision)
                        figures[f"{method} on {name}, against {precision}"] = {
                            "seconds": {"product": product.seconds, "baseline": baseline.seconds},
                            "ratio": baseline.seconds / product.seconds,
                            "images_per_second": _compare_values(product.throughput, baseline.throughput),
                        }
        return figures

    def _compare_throughput(self, runner: BenchmarkRunner, spec: dict[str, Any], precisions: list[str]) -> Figures:
        measure_functions = [
            partial(runner.measure_product, spec | {"compute": {"precision": precision}}) for precision in precisions
        ]
        measure_functions.append(partial(runner.measure_baseline, spec, self._loader_workers))
        rounds = [[measure().throughput for measure in measure_functions] for _ in range(self._rounds)]
        *product_throughputs, baseline_throughput = map(statistics.median, zip(*rounds, strict=True))
        return {
            precision: _compare_values(throughput, baseline_throughput)
            for precision, throughput in zip(precisions, product_throughputs, strict=True)
        }

    @contextmanager
    def _write_dataset(self, workload: Workload, class_count: int) -> Iterator[BenchmarkRunner]:
        with tempfile.TemporaryDirectory() as directory:
            file = Path(directory) / "random.npz"
            write_random_images(file, class_count, workload.images_per_class, workload.image_size)
            yield replace(self._runner, data_file=file)

    def measure_run(self) -> Figures:
        """Time one complete run, including start-up, decoding, selection, evaluation and checkpoints."""
        spec = self._build_spec(5, 10, 4, 3)
        product = self._runner.measure_product(spec)
        baseline = self._runner.measure_baseline(spec, self._loader_workers)
        accuracy = {
            name: _compute_average_accuracy(measurement)
            for name, measurement in (("product", product), ("baseline", baseline))
        }
        return _compare_runs(product, [baseline]) | {"average_accuracy": accuracy}

    def measure_full_device(self) -> Figures:
        """Measure throughput with one run per execution slot, against the baseline's fastest process count."""
        on_cpu = self._runner.device == "cpu"
        epochs = 2 if on_cpu else 20  # Enough epochs for the runs to overlap.
        product = self._runner.measure_product(
            self._build_spec(1, 1, 1, epochs, seeds=self._slot_count, compute={"threads": 1})
        )
        process_counts = [count_cpu_cores()] if on_cpu else [4, 8]
        workers = {count: 0 if on_cpu else max(1, count_cpu_cores() // count) for count in process_counts}
        spec = self._build_spec(1, 1, 1, 2 if on_cpu else 1)
        candidates = [self._runner.measure_baseline(spec, workers[count], count, threads=1) for count in process_counts]
        baseline = max(candidates, key=lambda measurement: measurement.throughput)
        reports = {"product": product.to_report(), "baseline": baseline.to_report()}
        return {
            "images_per_second": _compare_values(product.throughput, baseline.throughput),
            "lanes": self._slot_count,
            "processes": len(baseline.runs),
            **reports,
        }

    def measure_study(self) -> Figures:
        """Time 3 selectors x 3 correctors through Celery against 9 baseline runs, at the thesis's base image share."""
        class_order_count = 1 if self._runner.device == "cpu" else self._slot_count
        spec = self._build_spec(9, 2, 2, 2)
        baselines = [self._runner.measure_baseline(spec, self._loader_workers) for _ in range(4)]
        product = self._runner.measure_served_study(spec | {"grid": GRID, "class_orders": class_order_count})
        baselines += [self._runner.measure_baseline(spec, self._loader_workers) for _ in range(5)]
        figures = _compare_runs(product, baselines)
        # The baseline ran one class order, and its time is linear in the number of class orders.
        return figures | {"class_orders": class_order_count, "ratio": figures["ratio"] * class_order_count}

    def measure_generators(self) -> Figures:
        """Measure WGAN-GP generators of 10,000 iterations per hour, trained serially at ESGR's width and at 16."""
        figures = {}
        for width, iterations, threads in ((128, 4, count_cpu_cores()), (16, 60, 1)):
            spec = {
                "preset": "esgr-cifar100",
                "method": "esgr_gens",
                "scenario": {"base_classes": 2, "increment": 1, "tasks": 2},
                "generator": {"width": width, "iterations": iterations * self._scale},
                "training": {"base": {"epochs": 1}, "incremental": {"epochs": 1}},
                "compute": {"threads": threads if self._runner.device == "cpu" else 1},
            }
            product, baseline = (
                3600 * throughput / GENERATOR_IMAGES for throughput in self._runner.measure_generators(spec)
            )
            figures[f"per_hour_at_width_{width}"] = _compare_values(product, baseline)
        return figures

    def measure_overhead(self) -> Figures:
        """Measure a thesis run's time outside training steps, which is independent of the epoch count."""
        spec = self._build_spec(20, 1, 16, 1, grid={"selector": ["herding"], "corrector": GRID["corrector"]})
        measurement = self._runner.measure_product(spec)
        tasks = measurement.runs[0]["tasks"]
        training_seconds = sum(task["train_seconds"] for task in tasks)
        base_seconds = self._scale * (10_000 // 128 * 128) / compute_throughput(tasks)
        overhead_seconds = measurement.seconds - training_seconds - base_seconds
        full_length_seconds = overhead_seconds + training_seconds * THESIS_EPOCHS / self._scale
        return {"outside_seconds": overhead_seconds, "share_at_full_length": overhead_seconds / full_length_seconds}

    def measure_long_run(self) -> Figures:
        """Compare step time and heap size between the second and last quarters of 100 single-class tasks."""
        spec = self._build_spec(1, 1, 100, 1, network="convnet", memory={"total": 2000})
        spec["scenario"] |= {"increment": 1, "base": "keep"}
        measurement = self._runner.measure_product(spec)
        tasks = measurement.runs[0]["tasks"]
        samples = np.array_split(measurement.heap_bytes, 4)
        return {
            "step_milliseconds": {
                "early": 128_000 / compute_throughput(tasks[25:50]),
                "late": 128_000 / compute_throughput(tasks[75:]),
            },
            "heap_bytes": {"early": int(samples[1].max()), "late": int(samples[3].max())},
        }


def _compare_values(product: float, baseline: float) -> Figures:
    return {"product": product, "baseline": baseline, "ratio": product / baseline}


def _compute_average_accuracy(measurement: Measurement) -> float:
    return statistics.mean(task["accuracy"] for task in measurement.runs[0]["tasks"])


def _compare_runs(product: Measurement, baselines: list[Measurement]) -> Figures:
    seconds = sum(measurement.seconds for measurement in baselines)
    return {
        "product": product.to_report(),
        "baseline": baselines[0].to_report() | {"seconds": seconds},
        "ratio": seconds / product.seconds,
    }
