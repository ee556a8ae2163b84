"""Specs that cannot be trained are rejected before training starts."""

import pytest

from cilcore.errors import InvalidInput
from cilcore.learn.plugins import manifest
from cilcore.spec.recipe import ComponentConfig
from tests.support.engine import run_spec
from tests.support.specs import make_tiny_spec


@pytest.mark.parametrize(
    ("changes", "field", "detail"),
    [
        ({"training": {"base": {"epochs": 0}, "incremental": {"epochs": 0}}}, "training.incremental.epochs", "0"),
        ({"training": {"incremental": {"epochs": 0}}}, "training.incremental.epochs", "0"),
        ({"training": {"base": {"epochs": 0}}}, "training.base.epochs", "0"),
        ({"method": "der", "training": {"incremental": {"epochs": 0}}}, "training.incremental.epochs", "0"),
        ({"method": "gdumb", "training": {"incremental": {"epochs": 0}}}, "training.incremental.epochs", "0"),
        ({"corrector": "weight_align", "head": "cosine"}, "corrector", "cosine"),
        ({"network": {"kind": "timm", "name": "vit_bass_patch16_224"}}, "network.name", "'vit_base_patch16_224'"),
        ({"corrector": {"kind": "bic_an", "batch_size": 1e30}}, "corrector.batch_size", ""),
        ({"loss": {"kind": "lucir", "rivals": 1e30}}, "loss.rivals", ""),
        ({"loss": {"kind": "lwf", "temperature": 1e-300}}, "loss.temperature", ""),
        (
            {"training": {"base": {"schedule": {"kind": "steps", "milestones": [1e300]}}}},
            "training.base.schedule.milestones",
            "",
        ),
        ({"scenario": {"increment": [5, 6]}}, "scenario.increment", "11"),
        ({"scenario": {"increment": []}}, "scenario.increment", ""),
    ],
)
def test_untrainable_spec_is_rejected_at_submission(changes, field, detail):
    with pytest.raises(InvalidInput) as raised:
        run_spec(make_tiny_spec(**changes))
    assert raised.value.field == field
    assert detail in raised.value.cause


@pytest.mark.parametrize("changes", [{"corrector": "nme"}, {"head": "cosine"}, {"scenario": {"tasks": 1}}])
def test_zero_epochs_are_accepted_if_no_task_needs_them(resolve_study, changes):
    study = resolve_study(selector="random", training={"incremental": {"epochs": 0}}, **changes).study
    assert study.arms[0].training.incremental.epochs == 0


@pytest.mark.parametrize(
    ("method", "field", "expected_name"),
    [
        ({"kind": "icarl", "weight": 2}, "method.weight", "icarl"),
        ({"kind": "ewc", "strenght": 2}, "method.strenght", "'strength'"),
        ("ewcc", "method", "'ewc'"),
    ],
)
def test_invalid_method_config_is_rejected(method, field, expected_name):
    with pytest.raises(InvalidInput) as raised:
        run_spec(make_tiny_spec(method=method))
    assert raised.value.field == field
    assert expected_name in raised.value.cause


@pytest.mark.slow
def test_every_default_search_range_can_be_submitted(api):
    catalog = manifest.build_catalog()
    for kind in catalog.list_kinds("method"):
        ranges = catalog.get_method_defaults(ComponentConfig(kind=kind)).search
        assert ranges, kind
        for field, values in ranges.items():
            bounds = values if isinstance(values, list) else [values["low"], values["high"]]
            spec = {"dataset": "digits", "network": {"kind": "timm", "name": "test_vit"}, "method": kind}
            if kind in ("rapf", "zero_shot_clip"):
                spec["network"] = {"kind": "clip", "name": "test_clip"}
            assert api.post("/plan", spec | {"grid": {field: bounds}})["runs"] == len(bounds)
