"""The `cil bench` command."""

import os
import socket
from unittest.mock import patch

import pytest

from cilcore.benchmarks import service
from cilcore.benchmarks.training import TrainingBenchmarks
from cilcore.cli.bench import Benchmark
from tests.support.running_service import CilRunner


@pytest.fixture
def listener():
    """A socket in place of the user's service."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


@pytest.fixture
def run_bench(listener, monkeypatch, capsys):
    """Runs `cil bench` with CIL_URL set to `listener`, and then restores the environment, which it modifies."""
    cil = CilRunner(monkeypatch, capsys, f"http://127.0.0.1:{listener.getsockname()[1]}")
    with patch.dict(os.environ):
        yield lambda *arguments: cil.run_json("bench", *arguments)


@pytest.mark.slow
def test_service_benchmark_does_not_connect_to_cil_url(run_bench, listener, monkeypatch):
    monkeypatch.setattr(service, "TIME_BUDGET_SECONDS", 1e-9)  # One call of each operation.
    monkeypatch.setitem(service.THESIS_SPEC, "class_orders", 2)
    figures = run_bench("service", "--seeds=1")["service"]
    with pytest.raises(BlockingIOError):
        listener.accept()
    assert figures["runs"] == 18
    assert figures["milliseconds"]["client tasks()"] > 0


def test_each_training_section_calls_a_distinct_method(run_bench, monkeypatch, tmp_path):
    method_names = [name for name in vars(TrainingBenchmarks) if name.startswith("measure_")]
    for name in method_names:
        monkeypatch.setattr(TrainingBenchmarks, name, lambda _, name=name: {"method": name})
    sections = [section for section in Benchmark if section != Benchmark.service]
    figures = run_bench(*sections, "--device=cpu", f"--data={tmp_path}")
    assert [figures[section]["method"] for section in sections] == method_names
