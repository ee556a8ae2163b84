"""Migration 0005 runs `upgrade_study`, so its output is pinned. Never update an expected value in this file."""

import copy
import hashlib
import json

import pytest

from cilcore.errors import InvalidInput
from cilcore.upgrades.study_conditions import upgrade_study
from tests.support.release_archives import extract_archive

SCENARIO = {"base_classes": 2, "increment": 2, "base": "keep", "clean_base": False, "tasks": None}
NOISE = {"kind": "gaussian", "variance": 0.01, "amount": 0.05, "sigma": 1.0, "redraw": True, "share": 1.0}
NOISE |= {"on_test": False, "seed": 0}
RECIPE = {"method": None, "network": "convnet", "scenario": SCENARIO, "noise": None, "label_noise": 0.0}
RECIPE |= {"memory": {"per_class": 20}, "selector": "random", "training": {"base": {"lr": 0.3}}}


def make_legacy_study(arms, **top_level):
    arms = [RECIPE | {"name": f"arm {index}", "levels": {}} | top_level | arm for index, arm in enumerate(arms)]
    return {
        "spec": RECIPE | top_level | {"dataset": "digits", "dataset_hash": "a" * 32, "arms": arms},
        "provenance": {"dataset": {"hash": "a" * 32, "shape": [8, 8, 1]}, "written": top_level},
    }


def hash_json(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


STUDIES = {
    "zero noise": make_legacy_study([{}, {"noise": NOISE | {"variance": 0.0}}], method="icarl"),
    "noise axis": make_legacy_study(
        [{}, *({"noise": NOISE | {"variance": float(v)}, "levels": {"noise.variance": v}} for v in (0, 1))]
    ),
    "default noise": make_legacy_study([{}, {"noise": NOISE}]),
    "noise kinds": make_legacy_study([{}, {"noise": NOISE | {"kind": "blur", "redraw": False}}], noise=NOISE),
    "memory axis": make_legacy_study(
        [{}, *({"memory": {"per_class": count}, "levels": {"memory.per_class": count}} for count in (5, 20))]
    ),
    "scenarios": make_legacy_study([{}, {"scenario": SCENARIO | {"base_classes": 5, "increment": 5}}]),
    "clean base": make_legacy_study([{}, {"label_noise": 0.1, "scenario": SCENARIO | {"clean_base": True}}]),
    "pretrained": make_legacy_study([{}], network={"kind": "timm", "name": "resnet18", "pretrained": True}),
}


@pytest.mark.parametrize(
    ("name", "expected_conditions", "expected_hash"),
    [
        ("zero noise", [None, None], "f81d3b1093e2300f"),
        ("noise axis", ["variance=0", "variance=0", "variance=1"], "9b1590913dcd9d10"),
        ("default noise", ["clean", "gaussian"], "559525588e3c41a6"),
        ("noise kinds", ["kind=gaussian+redraw=true", "kind=blur+redraw=false"], "50eb2364d28a8ad7"),
        ("memory axis", ["per_class=20", "per_class=5", "per_class=20"], "1f98a74631fd5dfc"),
        ("scenarios", ["increment=2", "increment=5"], "830dabc483a357fc"),
        ("clean base", ["clean_base=false+label_noise=0.0", "clean_base=true+label_noise=0.1"], "3ac9a99eb0f98fa5"),
        ("pretrained", [None], "3b56ef2eca292a58"),
    ],
)
def test_output_is_pinned(name, expected_conditions, expected_hash):
    stored = copy.deepcopy(STUDIES[name])
    actual = upgrade_study(stored)
    assert [arm["condition"] for arm in actual["spec"]["arms"]] == expected_conditions
    assert hash_json(actual) == expected_hash
    assert stored == STUDIES[name]


@pytest.mark.parametrize(
    ("archive", "expected_hash"),
    [
        ("0.1.0.tar.xz", "cf82449b286371b2"),
        ("0.2.0.tar.xz", "5c8d2957775fae4a"),
        ("0.2.0-more.tar.xz", "44cff2df81ba239e"),
    ],
)
def test_output_for_released_run_directories_is_pinned(archive, expected_hash, tmp_path):
    extract_archive(archive, tmp_path)
    studies = [json.loads(file.read_bytes()) for file in sorted(tmp_path.glob("*/study.json"))]
    assert hash_json(list(map(upgrade_study, studies))) == expected_hash


@pytest.mark.parametrize(
    ("arms", "field"),
    [
        ([{"scenario": None}], "body"),
        ([{"label_noise": "high"}], "body"),
        ([{"label_noise": 10**400}], "body"),
        ([{"label_noise": index / 400} for index in range(201)], "arms"),
    ],
)
def test_malformed_or_oversized_study_is_rejected(arms, field):
    with pytest.raises(InvalidInput) as error:
        upgrade_study(make_legacy_study(arms))
    assert error.value.field == field


def test_conditions_with_equal_generated_names_are_numbered():
    arms = [{}, {"noise": NOISE}, {"noise": NOISE, "scenario": SCENARIO | {"clean_base": True}}]
    conditions = upgrade_study(make_legacy_study(arms))["spec"]["conditions"]
    assert [condition["name"] for condition in conditions] == ["clean", "gaussian", "gaussian (2)"]
