"""Few-shot, long-tailed, domain and plug-in scenarios, from the spec to the images, results and model files."""

from pathlib import Path

import numpy as np
import pytest
import torch

import cilcore
from cilcore.client.specs import to_document
from cilcore.data.decode import decode
from cilcore.errors import CilError, InvalidInput
from cilcore.learn.data.dataset import DeviceDataset
from cilcore.learn.data.images import SampleIndex
from cilcore.learn.data.task_sequence import TaskSequence
from cilcore.learn.method.memory import merge_memory, truncate_memory
from cilcore.learn.model import Model
from cilcore.learn.plugins import manifest
from cilcore.learn.plugins.loading import load_plugins
from cilcore.spec.catalog import Catalog
from cilcore.spec.planning.planner import make_plan
from cilcore.spec.resolution.layers import merge_layers
from cilcore.spec.resolution.resolve import Environment, resolve_spec
from cilcore.storage.files.run_directory import export_model, gather_bundle
from tests.learn.test_fingerprints import load_fingerprint
from tests.support.engine import run_spec
from tests.support.specs import extract_results

RECURRING_PLUGIN = Path(__file__).parents[3] / "examples/own_method/recurring.py"
DOMAINS = ["dark", "plain", "striped"]
READ_OPTIONS = {"domain_column": "domain"}
SPEC = {
    "dataset": "styles",
    "scenario": {"increment": 2},
    "training": {"batch_size": 8, "base": {"epochs": 1, "lr": 0.01}, "incremental": {"epochs": 1, "lr": 0.01}},
    "memory": {"per_class": 3},
    "compute": {"device": "cpu", "precision": "fp32", "compile": False},
}
GENERATIVE_METHODS = {"dgr", "esgr_gens", "esgr_mix"}
DISJOINT_CLASS_METHODS = {"aper", "ease", "fecam", "fetril", "mos", "rapf", "slca", "ssiat", "teen", "tuna"}
NEW_CLASS_METHODS = {"bic", "der", "lucir", "memo", "podnet", "wa"}


def make_arrays(split, cell_sizes):
    """Return `cell_sizes[domain][class]` images per pair. The first pixel holds the source row, domain and class."""
    domains, labels = np.indices((3, 6)).reshape(2, -1).repeat(np.ravel(cell_sizes), axis=1)
    templates = np.random.default_rng(0).integers(40, 216, (3, 6, 8, 8, 3))
    images = templates[domains, labels] + np.random.default_rng(1).integers(-30, 30, (len(labels), 8, 8, 3))
    images[:, 0, 0] = np.stack([np.arange(len(labels)), domains, labels], 1)
    return {f"x_{split}": images.astype(np.uint8), f"y_{split}": labels, f"domain_{split}": np.array(DOMAINS)[domains]}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Classes 0 to 4 have 12 training images. Class 5 has 9, and none in the domain `dark`."""
    file = tmp_path_factory.mktemp("scenarios") / "styles.npz"
    arrays = make_arrays("train", [[3] * 5 + [0], [4] * 6, [5] * 6]) | make_arrays("test", [[1] * 6, [2] * 6, [3] * 6])
    np.savez(file, **arrays, class_names=["cat", "dog", "eel", "fox", "gnu", "hen"])
    return file


@pytest.fixture(scope="module")
def dataset(source):
    source.with_name("decoded").mkdir()
    decode(source, source.with_name("decoded"), **READ_OPTIONS)
    return DeviceDataset(source.with_name("decoded"), None, torch.device("cpu"))


@pytest.fixture
def plan_spec(dataset):
    def build_plan(**changes):
        catalog = manifest.build_catalog()
        resolved = resolve_spec(SPEC | changes, Environment(catalog, lambda *_: dataset.info, {"cpu": False}))
        return make_plan(resolved.study, resolved.datasets, catalog)

    return build_plan


@pytest.fixture
def list_task_images(plan_spec, dataset):
    """Return a function that gives, for each task, the (source row, domain, class) of its training images."""

    def list_images(**changes):
        plan = plan_spec(**changes)
        stage = plan.stages[plan.runs[0].stage]
        sequence = TaskSequence(stage.to_stage(), dataset)
        base = TaskSequence(plan.stages[stage.parents[0]].to_stage(), dataset)
        indices = [sequence.get_new_samples(task).indices for task in sequence.tasks]
        assert base.get_new_samples(base.tasks[0]).indices.equal(indices[0])
        return [set(map(tuple, dataset.load_pixels("train")[rows, 0, 0].tolist())) for rows in indices]

    return list_images


@pytest.fixture
def run_styles(source, no_entry_points):
    return lambda spec, **options: run_spec(SPEC | spec, data={"styles": source}, **READ_OPTIONS, **options)


def count_by_class(images):
    return np.bincount([label for task in images for _, _, label in task], minlength=6).tolist()


def test_shots_are_nested_and_vary_with_the_seed(list_task_images):
    one, three, other_seed = (
        list_task_images(scenario={"increment": 2, "shots": shots}, class_orders="unshuffled", seeds=[seed])
        for shots, seed in ((1, 0), (3, 0), (3, 1))
    )
    assert count_by_class(one) == [12, 12, 1, 1, 1, 1]
    assert count_by_class(three) == count_by_class(other_seed) == [12, 12, 3, 3, 3, 3]
    assert one[1] < three[1] != other_seed[1]


@pytest.mark.parametrize(("order", "expected"), [("shuffled", [12, 9, 6, 5, 3, 3]), ("ordered", [3, 3, 5, 6, 9, 9])])
def test_imbalance_follows_the_labels_or_the_class_order(list_task_images, order, expected):
    scenario = {"increment": 2, "imbalance": {"ratio": 0.25, "order": order}}
    assert count_by_class(list_task_images(scenario=scenario, class_orders=[[5, 4, 3, 2, 1, 0]])) == expected


def test_session_files_select_their_source_rows(list_task_images, tmp_path):
    for session, rows in {1: range(6), 2: [6, 27], 3: [12, 68]}.items():
        (tmp_path / f"session_{session}.txt").write_text("".join(f"{row}\n" for row in rows))
    (tmp_path / "spec.yaml").write_text("scenario: {increment: 2, shots: 1, shot_list: .}")
    spec = to_document(tmp_path / "spec.yaml")
    tasks = list_task_images(**spec, class_orders="unshuffled")
    assert tasks[1:] == [{(6, 0, 2), (27, 1, 3)}, {(12, 0, 4), (68, 2, 5)}]
    with pytest.raises(InvalidInput, match="has 0 images of class 1, but `shots` is 1"):
        list_task_images(**spec, class_orders=[[5, 4, 3, 2, 1, 0]])
    with pytest.raises(InvalidInput, match="should be `unshuffled` or list the classes"):
        list_task_images(**spec)


def test_domain_validation_images_are_held_out_of_every_domain(plan_spec, dataset):
    plan = plan_spec(scenario="domain", class_orders=[["striped", "dark"]], evaluate_on="validation")
    sequence = TaskSequence(plan.stages[plan.runs[0].stage].to_stage(), dataset)
    samples = sequence.get_evaluation_samples(sequence.tasks[1])
    domains = dataset.load_pixels("train")[samples.indices, 0, 0, 1]
    assert [domains[rows].tolist() for rows in sequence.get_evaluation_rows(sequence.tasks[1])] == [[2] * 6, [0] * 5]
    assert set(samples.indices.tolist()).isdisjoint(sequence.list_training_indices())
    assert [task.image_count for task in sequence.task_sizes] == [24, 10]


def test_domain_accuracy_pools_the_seen_domains(run_styles, tmp_path):
    spec = {"scenario": "domain", "class_orders": [["plain", "dark", "striped"]], "selector": "herding"}
    (run,) = run_styles(spec, out=tmp_path)
    assert cilcore.open_results(tmp_path).tasks()["domain"].tolist() == ["plain", "dark", "striped"]
    tasks = run["tasks"]
    assert [(task["domain"], len(task["classes"])) for task in tasks] == [("plain", 6), ("dark", 0), ("striped", 0)]
    assert [(task["pool_images"], task["exemplars"]) for task in tasks] == [(24, 18), (15 + 18, 18), (30 + 18, 18)]
    assert len(set(tasks[-1]["accuracy_per_task"])) > 1
    assert tasks[-1]["accuracy"] == pytest.approx(np.average(tasks[-1]["accuracy_per_task"], weights=[2, 1, 3]))


def test_exported_model_learns_a_next_domain(run_styles, source, tmp_path):
    arm = {"method": "ewc", "selector": "random", "corrector": "prototypes"}
    run_styles(arm | {"scenario": "domain", "class_orders": [["dark", "plain"]]}, out=tmp_path)
    (file := tmp_path / "model.safetensors").write_bytes(export_model(tmp_path, "local-0", resumable=True))
    arrays = np.load(source)
    is_striped = {split: arrays[f"domain_{split}"] == "striped" for split in ("train", "test")}
    striped = {f"{name}_{split}": arrays[f"{name}_{split}"][is_striped[split]] for name in "xy" for split in is_striped}
    np.savez(tmp_path / "striped.npz", **striped, class_names=arrays["class_names"])
    model = Model(file)
    assert model.card.learning.train_counts == [7] * 5 + [4]
    card = model.learn(tmp_path / "striped.npz").card
    assert (card.tasks, card.learning.train_counts) == ([(0, 0, 6), (0, 6, 6), (0, 6, 6)], [12] * 5 + [9])
    assert card.exemplars == 18
    assert card.steps[-1].old.after > card.steps[-1].old.before


def test_memory_is_shared_between_tasks_in_proportion_to_their_images():
    def make_samples(first_index):
        return SampleIndex(torch.arange(first_index, first_index + 8), torch.arange(2).repeat_interleave(4))

    merged = merge_memory(make_samples(0), [30, 10], make_samples(100), torch.tensor([0] * 10 + [1] * 10))
    assert truncate_memory(merged, 4).indices.tolist() == [0, 1, 100, 2, 4, 104, 5, 105]


def test_plan_counts_the_images_that_each_scenario_trains_on(run_styles, plan_spec, tmp_path):
    spec = {
        "conditions": [
            {"scenario": {"increment": 2, "shots": 2, "imbalance": {"ratio": 0.2}}},
            {"scenario": {"kind": "domain", "shots": 4}},
        ],
        "training": SPEC["training"] | {"batch_size": 3},
        "selector": "random",
        "memory": {"total": 30},
        "arms": [{"replay": "halves", "rebalance": {"kind": "finetune", "epochs": 1}}, {"replay": "reals"}],
    }
    run_styles(spec, out=tmp_path)
    planned = {run.stage: plan.stages[run.stage].images for plan in [plan_spec(**spec)] for run in plan.runs}
    stages = gather_bundle([tmp_path]).stages
    assert planned == {key: sum(record.facts.train_images for record in stages[key][1:]) for key in planned}


@pytest.mark.slow
@pytest.mark.usefixtures("shallow_vit")
@pytest.mark.parametrize(
    ("scenario", "refused_methods"),
    [
        ({"base_classes": 4, "increment": 2, "shots": 2, "imbalance": {"ratio": 0.1}}, GENERATIVE_METHODS),
        ({"kind": "domain", "tasks": 2, "shots": 2}, GENERATIVE_METHODS | DISJOINT_CLASS_METHODS | NEW_CLASS_METHODS),
    ],
)
def test_every_method_trains_or_is_refused(scenario, refused_methods, plan_spec, run_styles):
    """The first scenario has a class with one image. In the second, the first domain lacks a class."""
    spec = {"scenario": scenario, "class_orders": "unshuffled", "keep": "none"}
    training = merge_layers(SPEC["training"], {"batch_size": 16})
    prompt_blocks = {"dualprompt": {"general_blocks": 1, "expert_blocks": 1}, "coda_prompt": {"blocks": 2}}
    arms = {
        method: merge_layers(
            {"name": method, "method": {"kind": method} | prompt_blocks.get(method, {})},
            load_fingerprint(f"method-{method}").get("spec", {}),
            {"training": training},
        )
        for method in Catalog.with_plugins().list_kinds("method")
    }
    for method in refused_methods:
        with pytest.raises(InvalidInput, match="scenario"):
            plan_spec(**spec, arms=[arms.pop(method)])
    runs = run_styles(spec | {"arms": list(arms.values())})
    assert {run["arm"]: (run["error"], len(run["tasks"])) for run in runs} == dict.fromkeys(arms, (None, 2))


def test_plugin_scenario_repeats_classes_without_reusing_images(list_task_images, write_plugin):
    load_plugins([RECURRING_PLUGIN])
    scenario = {"kind": "recurring", "increment": [2, 0, 4], "rate": 0.5}
    tasks = list_task_images(scenario=scenario, class_orders="unshuffled")
    assert count_by_class(tasks[:1]) == [6, 6, 0, 0, 0, 0]
    assert {label for _, _, label in tasks[1]} == {0, 1}
    assert count_by_class(tasks[2:])[2:] == [6, 6, 6, 5]
    assert sum(map(len, tasks)) == len(set().union(*tasks))


def test_plugin_scenario_resumes_with_equal_results(run_styles, write_plugin, tmp_path):
    scenario = {"kind": "recurring", "increment": [2, 0, 4], "rate": 0.5}
    spec = {"scenario": scenario, "selector": "herding", "corrector": "prototypes"}
    options = {"plugins": [RECURRING_PLUGIN], "out": tmp_path / "out"}
    expected = run_styles(spec, **options)
    (last_checkpoint,) = (tmp_path / "out").rglob("2-*.safetensors")
    last_checkpoint.unlink()
    extended = run_styles(spec | {"grid": {"corrector": ["prototypes", "nme"]}}, **options, replace=True)
    assert [run["error"] for run in extended] == [None, None]
    alone = run_styles(spec | {"grid": {"corrector": ["nme"]}}, plugins=[RECURRING_PLUGIN])
    assert extract_results(alone).items() <= extract_results(extended).items()
    assert extended[0]["metrics"] == expected[0]["metrics"]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("candidates.labels", "the training mask must be bool of shape"),
        ("candidates.labels < 0", "the training mask selects no image"),
        ("candidates.labels >= 0", "task 1 has images of old classes; register it with repeats_classes=True"),
        ("candidates.labels == candidates.task.new.start", "must select a training image of each new class"),
    ],
)
def test_invalid_selection_names_its_cause(list_task_images, write_plugin, result, message):
    load_plugins(write_plugin(f"@scenario('invalid')\ndef select_images(candidates):\n    return {result}"))
    with pytest.raises(CilError, match=message):
        list_task_images(scenario={"kind": "invalid", "increment": 2})
