"""A task with one unmasked class has a cross-entropy of 0, so it is rejected."""

import numpy as np
import pytest

from cilcore.errors import InvalidInput
from cilcore.learn.model import Model
from cilcore.storage.files.run_directory import export_model
from tests.support.engine import load_task_records, run_spec, write_synthetic_dataset
from tests.support.specs import make_tiny_spec

VIT = {"kind": "timm", "name": "test_vit.r160_in1k", "size": 32, "pretrained": False}
SINGLE_CLASS_STEPS = {"base_classes": 2, "increment": 1, "tasks": 2}
UNMASKED = {"mask_unseen": False, "base": {"epochs": 1}, "incremental": {"epochs": 1}}


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        *(
            ({"method": kind, "network": VIT, "scenario": SINGLE_CLASS_STEPS}, "scenario.increment")
            for kind in ("slca", "ewc", "lwf", "l2p", "dualprompt", "coda_prompt", "ease")
        ),
        ({"method": "lwf", "scenario": {"increment": 3}}, "scenario.increment"),
        ({"method": "lwf", "scenario": {"increment": 2}, "class_orders": [[0, 1, 2]]}, "scenario.increment"),
        ({"method": "ewc", "scenario": {"increment": 3}, "training": UNMASKED}, "scenario.increment"),
        ({"method": "slca", "scenario": SINGLE_CLASS_STEPS, "training": UNMASKED}, "scenario.increment"),
        ({"method": "aper", "network": VIT, "scenario": {"base_classes": 1, "increment": 3}}, "scenario.base_classes"),
    ],
)
def test_single_competing_class_is_rejected(changes, field):
    spec = make_tiny_spec(**changes)
    del spec["selector"]
    with pytest.raises(InvalidInput) as raised:
        run_spec(spec)
    assert raised.value.field == field


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"selector": "none"},
        {"loss": "lwf"},
        {"method": "slca"},
        {"loss": "lwf", "selector": "none", "training": UNMASKED},
        {"scenario": {"increment": 1, "tasks": 2}, "training": UNMASKED},
        {"scenario": {"increment": 1, "tasks": 2}, "loss": "sigmoid_distillation"},
    ],
    ids=str,
)
def test_single_new_class_trains_against_other_classes(changes, tmp_path):
    (result,) = run_spec(make_tiny_spec(scenario=SINGLE_CLASS_STEPS) | changes, out=tmp_path)
    assert result["error"] is None
    assert min(record.details.loss[0] for record in load_task_records(tmp_path)) > 1e-3


def test_replay_trains_every_task_after_a_first_task_of_one_class(tmp_path):
    (result,) = run_spec(make_tiny_spec(method="icarl", scenario={"increment": 1, "tasks": 3}), out=tmp_path)
    assert result["tasks"][0]["accuracy"] == 1
    assert min(record.details.loss[0] for record in load_task_records(tmp_path)[1:]) > 1e-3


@pytest.mark.slow
def test_plugin_with_zero_loss_fails_its_run(write_plugin):
    plugins = write_plugin("""
        @loss("present_only")
        def present_only(step):
            return nn.functional.cross_entropy(step.logits.masked_fill(step.class_counts == 0, MASKED), step.labels)
    """)
    (result,) = run_spec(
        make_tiny_spec(loss="present_only", selector="none", scenario=SINGLE_CLASS_STEPS), plugins=plugins
    )
    assert "scenario.increment" in result["error"]


@pytest.mark.slow
def test_learn_rejects_single_competing_class(tmp_path):
    spec = make_tiny_spec(dataset="own", loss="lwf", selector="none", scenario={"increment": 2})
    run_spec(spec, data={"own": write_synthetic_dataset(tmp_path / "own.npz", range(4))}, out=tmp_path / "out")
    (tmp_path / "model").write_bytes(export_model(tmp_path / "out", "local-0"))
    source = write_synthetic_dataset(tmp_path / "new.npz", [4])
    with pytest.raises(InvalidInput) as raised:
        Model(tmp_path / "model").learn(source)
    assert raised.value.field == str(source)
    assert np.isfinite(
        Model(tmp_path / "model").learn(write_synthetic_dataset(source, [4, 5])).card.steps[-1].new.after
    )
