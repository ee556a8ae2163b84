"""The job runner reuses valid checkpoints, and retrains missing or corrupt ones."""

import pytest

from cilcore.learn.training import trainer
from cilcore.storage.files.run_directory import export_model
from tests.support.engine import (
    NOISY_SPEC,
    SELECTOR_CORRECTOR_GRID,
    run_on_small_dataset,
)
from tests.support.specs import extract_results, make_tiny_spec


def test_a_corrector_added_later_trains_nothing(tmp_path, monkeypatch):
    expected = extract_results(
        run_on_small_dataset(NOISY_SPEC | {"grid": {"corrector": SELECTOR_CORRECTOR_GRID["corrector"]}})
    )
    run_on_small_dataset(NOISY_SPEC, out=tmp_path)
    monkeypatch.setattr(trainer, "train_phase", None)
    assert (
        extract_results(
            run_on_small_dataset(
                NOISY_SPEC | {"grid": {"corrector": SELECTOR_CORRECTOR_GRID["corrector"]}}, out=tmp_path
            )
        )
        == expected
    )


@pytest.mark.parametrize(
    "corrupt",
    [lambda b: b[:100], lambda b: b"", lambda b: b[:-9000] + b"x" * 9 + b[-8991:]],
    ids=["truncated", "empty", "flipped"],
)
def test_corrupt_checkpoint_is_retrained(tmp_path, corrupt):
    corrected_spec = NOISY_SPEC | {"corrector": "il2m"}
    run_on_small_dataset(NOISY_SPEC, out=tmp_path)
    for file in tmp_path.rglob("[01]-*.safetensors"):
        file.write_bytes(corrupt(file.read_bytes()))
    assert extract_results(run_on_small_dataset(corrected_spec, out=tmp_path, replace=True)) == extract_results(
        run_on_small_dataset(corrected_spec)
    )


def test_retrained_stage_does_not_mix_checkpoints_of_two_networks(tmp_path, monkeypatch):
    run_on_small_dataset(make_tiny_spec(keep="final"), out=tmp_path / "out")
    model = export_model(tmp_path / "out", "local-0")
    original = trainer.train_phase

    def train_with_different_result(model_state, *arguments):
        original(model_state, *arguments)
        model_state.method.body[0].weight.data.mul_(-1)

    monkeypatch.setattr(trainer, "train_phase", train_with_different_result)
    later = run_on_small_dataset(
        make_tiny_spec(keep="final", grid={"corrector": ["none", "prototypes"]}), out=tmp_path / "out"
    )[1]
    assert later["metrics"] == run_on_small_dataset(make_tiny_spec(corrector="prototypes"))[0]["metrics"]
    assert len(export_model(tmp_path / "out", "local-0")) == pytest.approx(len(model), abs=30)
    assert export_model(tmp_path / "out", "local-0")[-9999:] == model[-9999:]
