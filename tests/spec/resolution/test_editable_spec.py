"""Cloning a study, previewing an extension, removing an arm and reporting several errors at once."""

import pytest

from cilcore.errors import InvalidInput
from cilcore.spec.resolution.editable_spec import build_editable_spec, list_arm_differences
from cilcore.spec.resolution.resolve import extend_study, resolve_spec
from tests.support.specs import extract_results, make_tiny_spec

GRID = {"memory.per_class": [5, 20], "corrector": ["none", "il2m"]}


def list_arm_contents(study):
    return sorted((str(arm.condition), arm.name, repr(arm.get_recipe_fields())) for arm in study.arms)


def test_a_clone_is_the_spec_as_written_with_its_extensions(resolve_study, environment):
    first = resolve_study(selector="random", grid=GRID)
    assert build_editable_spec(first.study, first.origin) == {"dataset": "digits", "selector": "random", "grid": GRID}
    extension = {"arms": [{"method": "wa"}], "grid": {"loss.weight": [2, 3]}, "class_orders": 4}
    extended = extend_study(first.study, first.origin, extension, environment)
    clone = resolve_spec(build_editable_spec(extended.study, extended.origin), environment).study
    assert (list_arm_contents(clone), clone.class_orders) == (list_arm_contents(extended.study), [1, 2, 3, 4])


@pytest.mark.parametrize(
    "spec",
    [
        {"selector": "random", "grid": GRID},
        {"arms": [{"name": "mine", "method": "icarl"}, {"name": "plain"}], "grid": {"training.base.lr": [0.1, 0.2]}},
        {"prediction": {"mirror": True}, "arms": [{}, {"name": "plain", "prediction": None}]},
        {"arms": [{"method": "wa"}, {"name": "unaligned", "method": "wa", "rebalance": "none"}]},
        {"method": "icarl", "corrector": "bic_an", "arms": [{}, {"corrector": "nme"}, {"method": "wa"}]},
        {"prediction": {"noisy_copies": 4}, "grid": {"noise.variance": [0, 0.1, 0.5], "head": ["linear", "cosine"]}},
        {"selector": "random", "grid": GRID, "arms": [{}, {"name": "fixed", "memory": {"total": 100}}]},
        {
            "conditions": [{"training": {"base": {"epochs": n}}} for n in (3, 9)],
            "arms": [{"training": {"momentum": 0}}],
        },
        {"arms": [{"method": "wa"}, {"method": "recommended"}], "grid": {"noise.variance": [0, 0.5]}},
        {"noise": {"variance": 0.5}, "arms": [{}, {"method": "recommended", "corrector": "nme", "prediction": None}]},
        {"grid": {"method": ["icarl", "lucir", "der", "lwf"]}},
    ],
)
def test_a_clone_of_a_study_without_its_document_has_the_same_arms(resolve_study, environment, spec):
    resolution = resolve_study(**spec)
    clone = resolve_spec(
        build_editable_spec(resolution.study, resolution.origin.model_copy(update={"document": None})), environment
    ).study
    assert [row[1:] for row in list_arm_contents(clone)] == [row[1:] for row in list_arm_contents(resolution.study)]


def test_arm_differences_omit_shared_fields(resolve_study):
    arms = [{"name": "a", "corrector": "bic_an"}, {"name": "b", "corrector": {"kind": "bic_an", "hidden": 8}}]
    assert [arm.differs for arm in list_arm_differences(resolve_study(selector="random", arms=arms).study)] == [
        {"corrector.hidden": 0},
        {"corrector.hidden": 8},
    ]
    _, noisy = list_arm_differences(resolve_study(grid={"noise": [None, {"variance": 0.5}]}).study)
    assert noisy.differs["noise.variance"] == 0.5 and "noise.amount" not in noisy.differs


@pytest.mark.parametrize(
    ("spec", "fields"),
    [
        (
            {"seeds": 0, "training": {"base": {"lr": -1, "epochs": "x"}}},
            {"seeds", "training.base.lr", "training.base.epochs"},
        ),
        (
            {"arms": [{"selector": "a", "loss": "b"}, {}, {"corrector": "il2m"}]},
            {"arms.0.selector", "arms.0.loss", "arms.2.corrector"},
        ),
    ],
)
def test_all_errors_are_reported_together(resolve_study, spec, fields):
    with pytest.raises(InvalidInput) as error:
        resolve_study(**spec)
    assert {field_error.field for field_error in (error.value, *error.value.others)} == fields


def test_a_spec_may_be_yaml(api):
    def post_yaml(path, text):
        return api.http.post(path, content=text, headers={"Content-Type": "application/yaml"}).json()

    text = "dataset: digits\nname: '1.10'\ntraining:\n  base: {lr: 0.01}\n"
    assert post_yaml("/v1/plan", text)["spec"]["training"]["base"]["lr"] == 0.01
    assert api.post("/spec", post_yaml("/v1/spec", text)["spec"])["yaml"] == text
    assert post_yaml("/v1/plan", "dataset: digits\n  seeds: 2")["detail"][0]["loc"] == ["body, line 2"]


def test_notes_list_overridden_preset_fields(resolve_study):
    resolution = resolve_study(
        preset="standard-cifar100", dataset="cifar10", training={"batch_size": 128, "base": {"epochs": 3}}
    )
    assert resolution.notes == [
        "The spec overrides the preset's dataset, training.base.epochs.",
        "Dataset cifar10 has 10 classes, but the benchmark of preset standard-cifar100 has 100, "
        "so the results are not comparable with published ones.",
    ]


@pytest.mark.slow
def test_an_extension_is_previewed_and_an_arm_removed(service):
    experiment = service.run_experiment(
        make_tiny_spec(grid={"noise.variance": [0, 0.5], "selector": ["random", "herding", "k_center"]})
    )
    path = f"/experiments/{experiment}"
    original_runs = service.runs(experiment)
    preview = service.post(f"{path}/plan", {"arms": [{"name": "new", "corrector": "lda"}]})
    assert ([arm["condition"] for arm in preview["added"]], preview["runs_done"], preview["images"]) == (
        ["variance=0", "variance=0.5"],
        6,
        0,
    )
    assert (
        "adds no arm" in service.request_json("POST", f"{path}/plan", {"arms": [{}]}, expect=[422])["detail"][0]["msg"]
    )
    assert service.runs(experiment) == original_runs

    service.request_json("DELETE", f"{path}/arms", name="hearding", expect=[404])
    assert service.request_json("DELETE", f"{path}/arms", name="herding")["runs"]["total"] == 4
    assert service.runs(experiment) == [run for run in original_runs if run["arm"] != "herding"]
    assert [arm["grid"] for arm in service.get(f"{path}/written")["spec"]["arms"]] == [
        {"selector": [kind]} for kind in ("random", "k_center")
    ]

    service.post(f"{path}/extend", {"grid": {"selector": ["herding"]}})
    service.drain_queue()
    for name in ("variance=0", "variance=0.5"):
        actual, expected = (
            [run for run in runs if run["condition"] == name] for runs in (service.runs(experiment), original_runs)
        )
        assert extract_results(actual) == extract_results(expected)
