"""Specs and reference results for the tests of the job stores and of tuning."""

import functools
import json

from cilcore.data.dataset_store import DatasetStore
from cilcore.runner.study import run_study
from cilcore.settings import Settings
from tests.support.bundles import export_bundle
from tests.support.engine import run_spec, write_synthetic_dataset
from tests.support.specs import extract_results, make_tiny_spec

LR = "training.incremental.lr"
TUNED_ARM = {"name": "tuned", "search": {LR: {"low": 1e-4, "high": 0.3, "log": True}}}
TUNED_SPEC = make_tiny_spec(
    scenario={"increment": 2},
    arms=[TUNED_ARM, {"name": "baseline", "selector": "none", "training": {"incremental": {"lr": 0.2}}}],
    tuning={"trials": 12},
    class_orders={"until": "settled", "max": 12},
    keep="none",
)


def make_small_spec(**changes):
    """Return a spec with one step per epoch, for tests in which accuracy is irrelevant. It stores its dataset."""
    store = DatasetStore(Settings.from_environment())
    if "small" not in store.list_names():
        source = write_synthetic_dataset(Settings.from_environment().make_home() / "small.npz", range(10), size=6)
        store.assign_name("small", store.decode_source(source))
        source.unlink()
    return make_tiny_spec(dataset="small", **changes)


def get_reference_results(spec):
    """Return the results of an uninterrupted `cil run` of `spec`. Each spec is trained once per process."""
    return _compute_reference_results(json.dumps(spec))


@functools.cache
def _compute_reference_results(spec_json):
    return extract_results(run_spec(json.loads(spec_json)))


def get_tuned_study(tmp_path_factory):
    """Return the result and directory of `cil run` on `TUNED_SPEC`, which is trained once per process."""
    return _run_tuned_study(tmp_path_factory.getbasetemp() / "shared-tuned-study")


@functools.cache
def _run_tuned_study(directory):
    return run_study(TUNED_SPEC, out=directory, lanes=2), directory


def assert_matches_study(api, experiment, study_result):
    """Assert that the service made the decisions, and got the results, of a `cil run`."""
    assert api.experiment(experiment)["status"] == "succeeded"
    actual = export_bundle(api, experiment)["provenance"]["steering"]
    expected = study_result.provenance.steering.model_dump(mode="json")
    assert actual | {"runs_ahead": None} == expected | {"runs_ahead": None}
    expected_runs = [run.model_dump(mode="json") for run in study_result.runs]
    assert extract_results(api.runs(experiment)) == extract_results(expected_runs)
