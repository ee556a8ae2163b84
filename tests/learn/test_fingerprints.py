"""Regression tests of the built-in components. A fingerprint stores results of a small run and the versions used.

A code change that alters a fingerprint invalidates cached stages, so increment the component's version, or ENGINE. Then
run `python -m tests.learn.test_fingerprints`, which records only fingerprints that are new or have changed versions. A
file's `spec` has any other fields that its run needs, such as a network. Write it manually before recording.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from cilcore.spec.catalog import ENGINE, Catalog, load_builtin_entries
from cilcore.spec.composed_methods import load_composed_methods
from cilcore.spec.resolution import layers
from cilcore.storage.files.run_directory import gather_bundle
from tests.support.engine import load_task_records, run_spec

FINGERPRINT_DIRECTORY = Path(__file__).with_name("fingerprints")
FIELDS = {"schedule": "training.base.schedule", "augmentation": "training.augment", "optimizer": "training.optimizer"}
CASES = [f"method-{name}" for name in load_composed_methods()] + [f"{e.role}-{e.kind}" for e in load_builtin_entries()]
# Few steps at a low learning rate keep rounding differences between CPUs far below the tolerance.
SPEC = {
    "dataset": "own",
    "scenario": {"increment": 2},
    "training": {"batch_size": 16, "base": {"epochs": 2, "lr": 0.01}, "incremental": {"epochs": 1, "lr": 0.01}},
    "compute": {"device": "cpu", "precision": "fp32", "compile": False, "threads": 1},
    "keep": "final",
}
ARM = {
    "selector": "random",
    "memory": {"per_class": 4},
    "generator": {"kind": "wgan_gp", "width": 4, "iterations": 2, "batch_size": 4, "critic_steps": 1, "lr": 1e-6},
}


def load_fingerprint(case):
    file = FINGERPRINT_DIRECTORY / f"{case}.json"
    return json.loads(file.read_text()) if file.exists() else {}


def compute_fingerprint(case, directory):
    rng = np.random.default_rng(0)
    role, kind = case.split("-")
    class_images = rng.integers(60, 196, (6, 8, 8, 3))
    labels = np.arange(6).repeat(12)
    train, test = ((class_images[labels] + rng.integers(-60, 60, (72, 8, 8, 3))).astype(np.uint8) for _ in range(2))
    names = ["cat", "dog", "eel", "fox", "gnu", "hen"]
    domains = dict.fromkeys(("domain_train", "domain_test"), np.arange(72) % 3) if kind == "domain" else {}
    arrays = {"x_train": train, "y_train": labels, "x_test": test, "y_test": labels, "class_names": names}
    np.savez(directory / "own.npz", **arrays, **domains)
    (arm,) = layers.to_nested_layers({"metrics": [kind]} if role == "metric" else {FIELDS.get(role, role): kind})
    spec = SPEC | ARM | {"arms": [layers.merge_layers(arm, load_fingerprint(case).get("spec", {}))]}
    read_options = {"domain_column": "domain"} if domains else {}
    (result,) = run_spec(spec, data={"own": directory / "own.npz"}, out=directory / "out", **read_options)
    assert result["error"] is None

    details = [record.details for record in load_task_records(directory / "out")]
    last = load_file(next((directory / "out").rglob("2-*.safetensors")))
    predictor = [array for name, array in sorted(last.items()) if name.startswith("extras.") and name.count(".") > 2]
    weights = [array for name, array in last.items() if name.startswith("network.") and array.dtype.kind == "f"]
    study = gather_bundle([directory / "out"])
    files = map(load_file, (directory / "out").rglob("*.safetensors"))
    generators = [json.loads(file["record"].tobytes()) for file in files if any(".gan." in name for name in file)]
    used = Catalog.with_plugins().get_used_entries(study.spec.arms)
    return {
        "versions": sorted([ENGINE, *(entry.tag for entry in used if entry.version != "1")]),
        "losses": sorted(loss for stage in study.stages.values() for task in stage for loss in task.details.loss),
        "generators": sorted(loss for record in generators for loss in record["details"]["loss"]),
        "chosen": [index for task in details for ranked in task.chosen for index in ranked[:2]],
        "weights": float(np.mean([np.abs(array).mean() for array in weights if array.size])),
        "predictor": [float(np.abs(array[np.isfinite(array)]).sum()) for array in predictor],
        "metrics": [value for task in result["tasks"] for value in task.get("added_metrics", {}).values()],
        "accuracies": [task["accuracy"] for task in result["tasks"]],
    }


@pytest.mark.parametrize("case", CASES)
def test_builtin_matches_fingerprint_of_its_version(case, tmp_path):
    expected = load_fingerprint(case)
    actual = compute_fingerprint(case, tmp_path)
    assert expected.get("versions") == actual["versions"], "record it: python -m tests.learn.test_fingerprints"
    assert actual["chosen"] == expected["chosen"]
    assert actual["accuracies"] == pytest.approx(expected["accuracies"], abs=0.045)  # One image of the first task's 24.
    assert actual["metrics"] == pytest.approx(expected.get("metrics", []), abs=0.045)
    for name in ("losses", "generators", "weights", "predictor"):
        assert actual[name] == pytest.approx(expected.get(name, []), rel=1e-3, abs=1e-4), name


def test_every_fingerprint_belongs_to_a_builtin():
    assert {file.stem for file in FINGERPRINT_DIRECTORY.iterdir()} <= set(CASES)


if __name__ == "__main__":
    import sys

    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as temporary_directory:
            actual = compute_fingerprint(case, Path(temporary_directory))
        if load_fingerprint(case).get("versions") != actual["versions"]:
            rounded = json.loads(json.dumps(actual), parse_float=lambda text: float(f"{float(text):.6g}"))
            (FINGERPRINT_DIRECTORY / f"{case}.json").write_text(json.dumps(load_fingerprint(case) | rounded) + "\n")
            print("Recorded", case)
