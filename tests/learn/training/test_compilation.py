"""Training steps compiled with `torch.compile`."""

import pytest
import torch

from tests.support.engine import load_stage_losses, load_task_records, run_on_small_dataset
from tests.support.specs import extract_results, make_tiny_spec

# Compilation time grows with the number of layers.
SMALL_NETWORK = """
    @network("one_convolution")
    def build_network(shape, *, width: int = 4):
        convolution = nn.Conv2d(shape[2], width, 3, 2, 1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True), nn.Flatten())
"""
COMPUTE = {"device": "cpu", "compile": True}


@pytest.mark.slow
def test_compiled_stages_agree_across_slots_and_compile_once(write_plugin, tmp_path, monkeypatch):
    from torch._inductor import cpu_vec_isa

    # Inductor would probe each vector instruction set with a compilation and a child process.
    monkeypatch.setattr(cpu_vec_isa, "valid_vec_isa_list", list)
    plugins = write_plugin(SMALL_NETWORK)
    spec = make_tiny_spec(network="one_convolution", seeds=2, compute=COMPUTE)
    counters = torch._dynamo.utils.counters["stats"]
    initial_graph_count = counters["unique_graphs"]
    expected = run_on_small_dataset(spec, plugins=plugins, out=tmp_path / "1")
    actual = run_on_small_dataset(spec, plugins=plugins, lanes=2, out=tmp_path / "2")
    assert extract_results(actual) == extract_results(expected)
    assert counters["unique_graphs"] == initial_graph_count + 1
    assert load_stage_losses(tmp_path / "1") == load_stage_losses(tmp_path / "2")

    run_on_small_dataset(make_tiny_spec(network="one_convolution"), plugins=plugins, out=tmp_path / "eager")
    compiled = load_task_records(tmp_path / "1")[0].details
    eager = load_task_records(tmp_path / "eager")[0].details
    assert (compiled.machine["compiled"], eager.machine["compiled"]) == (True, False)
    assert compiled.loss == pytest.approx(eager.loss, rel=0.01)


@pytest.mark.slow
def test_training_falls_back_to_eager_without_a_compiler(write_plugin, tmp_path, monkeypatch, caplog):
    from torch._inductor import cpp_builder

    find_compiler = cpp_builder.cpp_compiler_search
    monkeypatch.setattr(cpp_builder, "cpp_compiler_search", lambda _: find_compiler(("/nonexistent/c++",)))
    # No other test compiles this width, so no compiled code is cached for it.
    spec = make_tiny_spec(network={"kind": "one_convolution", "width": 3}, compute=COMPUTE)
    run_on_small_dataset(spec, plugins=write_plugin(SMALL_NETWORK), out=tmp_path / "out")
    assert "Training without compilation" in caplog.text
    assert load_task_records(tmp_path / "out")[0].details.machine["compiled"] is False
