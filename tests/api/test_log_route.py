"""The content and the filters of an experiment's log."""

import pytest

from tests.support.specs import make_tiny_spec

GENERATIVE_REPLAY = {
    "replay": "gens",
    "selector": "none",
    "generator": {"kind": "wgan_gp", "iterations": 2, "width": 4},
}


def test_shared_stage_log_omits_correctors_of_other_experiments(service):
    shared = service.submit(make_tiny_spec())
    private = service.run_experiment(
        make_tiny_spec(arms=[{"corrector": "nme"}, {"corrector": {"kind": "bic_an", "lr": 1e6, "hidden": 64}}])
    )
    logs = [str(service.get(f"/experiments/{experiment}/logs")) for experiment in (shared, private)]
    assert ["Task 2" in log for log in logs] == [True, True]
    assert ["bic_an" in log for log in logs] == [False, True]
    assert "nme" not in logs[0]


@pytest.mark.slow
def test_log_lines_name_their_arms_or_class_and_can_be_filtered(service):
    arms = [
        {"name": "healthy"},
        {"name": "diverging", "training": {"incremental": {"lr": 1e30}}},
        {"name": "generative", **GENERATIVE_REPLAY},
    ]
    experiment = service.run_experiment(make_tiny_spec(arms=arms))
    events = service.get(f"/experiments/{experiment}/logs", limit=1000)["items"]
    assert not [event for event in events if event["stage"] and event["stage"][:8] in event["message"]]
    assert any("base of healthy, diverging, generative (" in event["message"] for event in events)
    generators = [event for event in events if event["classes"]]
    assert generators and all(f"generator of class {e['classes'][0]}" in e["message"] for e in generators)
    assert {tuple(event["arms"]) for event in generators} == {("generative",)}
    errors = service.get(f"/experiments/{experiment}/logs", level="warning")
    assert (errors["total"], [(e["level"], e["arms"]) for e in errors["items"]]) == (1, [("error", ["diverging"])])
