"""A wrong `scenario.shot_list` is reported before anything trains."""

import pytest

from tests.support.dataset_sources import assert_invalid_input
from tests.support.deployments import make_npz_bytes, upload_dataset
from tests.support.engine import run_spec
from tests.support.specs import make_tiny_spec


def make_spec(shot_list, shots=1, **changes):
    scenario = {"base_classes": 8, "increment": 2, "shots": shots, "shot_list": shot_list}
    return make_tiny_spec(scenario=scenario, class_orders="unshuffled") | changes


def assert_rejected(response, field, value):
    assert response.status_code == 422, response.text
    assert field in response.text
    assert value in response.text


def test_submission_and_extension_reject_a_list_that_does_not_match_the_stored_dataset(api):
    upload_dataset(api, "custom", make_npz_bytes())  # Rows 96 to 107 are class 8, and the next 12 are class 9.
    for shot_list, value in [([96, 120], "'120'"), ([96, 107, 108], "[96, 107]"), ([95, 108], "class 8")]:
        for route in ("/v1/plan", "/v1/experiments"):
            assert_rejected(api.http.post(route, json=make_spec(shot_list, dataset="custom")), "shot_list", value)
    experiment = api.submit(make_spec([107, 108], dataset="custom"))
    response = api.http.post(f"/v1/experiments/{experiment}/extend", json={"class_orders": [[*range(9, -1, -1)]]})
    assert_rejected(response, "shot_list", "class 1")


def test_submission_checks_the_counts_for_a_dataset_that_is_not_decoded(api):
    assert_rejected(api.http.post("/v1/plan", json=make_spec([8, 8])), "shot_list", "1 distinct")
    assert_rejected(api.http.post("/v1/plan", json=make_spec([8], shots=500)), "shots", "class 8")


@pytest.mark.parametrize("has_valid_list", [False, True])
def test_a_base_trains_only_if_a_trajectory_has_a_valid_list(api, has_valid_list):
    experiment = api.submit(make_spec([8, 9999]))
    valid_experiment = has_valid_list and api.submit(make_spec([8, 19]))
    api.drain_queue()
    (run,) = api.runs(experiment)
    assert (run["status"], "'9999'" in run["error"]) == ("failed", True)
    assert (api.get(f"/runs/{run['id']}")["base"] is not None) == has_valid_list
    assert not valid_experiment or api.experiment(valid_experiment)["status"] == "succeeded"


def test_cil_run_rejects_the_list():
    with assert_invalid_input("scenario.shot_list", "'9999'"):
        run_spec(make_spec([8, 9999]))
