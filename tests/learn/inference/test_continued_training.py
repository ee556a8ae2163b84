"""`Model.learn` adds classes to an exported model without its previous training images."""

import re

import numpy as np
import pytest
import torch
from PIL import Image

from cilcore.errors import Conflict, InvalidInput
from cilcore.learn.model import Model
from cilcore.results.model_file import EXEMPLARS_PREFIX, WEIGHTS_PREFIX, ModelFile, filter_by_prefix
from cilcore.storage.files.run_directory import export_model
from tests.support.engine import run_spec, write_synthetic_dataset
from tests.support.specs import make_tiny_spec

pytestmark = pytest.mark.usefixtures("single_thread", "no_entry_points")

TRAINING = {"batch_size": 16, "base": {"epochs": 4, "lr": 0.02}, "incremental": {"epochs": 4, "lr": 0.02}}
ONE_EPOCH = {"epochs": 1, "lr": 0.02}
VIT = {"kind": "timm", "name": "test_vit.r160_in1k", "size": 32, "pretrained": False}


@pytest.fixture
def arrays(tmp_path):
    return dict(np.load(write_synthetic_dataset(tmp_path / "all.npz", range(8), size=12)))


def write_subset(arrays, file, classes, test_classes=None):
    train = np.isin(arrays["y_train"], classes)
    test = np.isin(arrays["y_test"], classes if test_classes is None else test_classes)
    np.savez(file, **{name: values[train if "train" in name else test] for name, values in arrays.items()})
    return file


def write_class_directories(arrays, root, names, split="train"):
    for index, (image, label) in enumerate(zip(arrays[f"x_{split}"], arrays[f"y_{split}"], strict=True)):
        if label in names:
            (root / names[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(root / names[label] / f"{index}.png")
    return root


def train_model(tmp_path, data, name="old", resumable=True, plugins=(), **spec):
    spec = make_tiny_spec(dataset="own", scenario={"increment": 2}, training=TRAINING) | spec
    if "method" in spec:
        del spec["selector"]
    if spec.get("method") in ("simplecil", "ranpac", "fecam"):
        spec["training"] = spec["training"] | {"incremental": {"epochs": 0}}
    (result,) = run_spec(spec, data={"own": data}, out=tmp_path / name, plugins=plugins)
    assert result["status"] == "succeeded", result["error"]
    (file := tmp_path / f"{name}.safetensors").write_bytes(export_model(tmp_path / name, "local-0", resumable))
    return file


@pytest.mark.slow
@pytest.mark.usefixtures("shallow_vit")
@pytest.mark.parametrize(
    "spec",
    [
        {"method": "recommended"},
        {"method": "lucir"},
        {"method": "der_pp"},
        {"method": {"kind": "ewc", "samples": 4}},
        {"method": "bic"},
        {"method": "simplecil"},
        {"method": "fecam"},
        {"method": "ranpac", "corrector": {"kind": "ranpac", "width": 50}},
        {"corrector": "il2m", "memory": {"total": 16}},
        {"corrector": "lda", "scenario": {"increment": 2, "base": "pretrain"}},
        *({"method": kind, "network": VIT} for kind in ("ease", "aper", "slca", "l2p")),
        {"method": {"kind": "dualprompt", "general_blocks": 1, "expert_blocks": 1}, "network": VIT},
        {"method": {"kind": "coda_prompt", "blocks": 2}, "network": VIT},
    ],
    ids=lambda spec: str(spec.get("method") or spec["corrector"]),
)
def test_learning_steps_match_a_study_of_all_classes(spec, arrays, tmp_path):
    """Seeds depend only on the classes seen so far, so with this class order the models differ only by rounding."""
    data = tmp_path / "all.npz"
    spec = spec | {"compute": {"device": "cpu", "precision": "fp32", "threads": 1}}
    spec |= {"class_orders": [[*range(8)]], "training": TRAINING | dict.fromkeys(("base", "incremental"), ONE_EPOCH)}
    reference = Model(train_model(tmp_path, data, "reference", **spec))
    scenario = spec.get("scenario", {"increment": 2}) | {"tasks": 1 if "scenario" in spec else 2}
    file = train_model(tmp_path, data, **spec | {"scenario": scenario})
    for index, classes in enumerate([(4, 5), (6, 7)]):
        Model(file).learn(
            write_subset(arrays, tmp_path / "new.npz", classes), file := tmp_path / f"{index}.safetensors"
        )
    continued = Model(file)
    assert (continued.card.labels, continued.card.tasks) == (reference.card.labels, reference.card.tasks)
    assert continued.card.exemplars == reference.card.exemplars
    actual, expected = (torch.tensor(model.scores(arrays["x_test"])) for model in (continued, reference))
    torch.testing.assert_close(actual, expected, atol=0.005 * float(expected[:, 2:].abs().max()), rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["recommended", "der"])
def test_learn_adds_classes_and_reports_accuracies_on_the_card(method, arrays, tmp_path):
    old = dict(enumerate(["ant", "bee", "cat", "dog"]))
    new = {4: "eel", 5: "asp", 6: "gnu"}
    file = train_model(tmp_path, write_class_directories(arrays, tmp_path / "photos", old), method=method)
    content = file.read_bytes()
    model = Model(file)
    scores_before = model.scores(arrays["x_test"])
    test_directory = write_class_directories(arrays, tmp_path / "tests", old, "test")
    learned = model.learn(
        write_class_directories(arrays, tmp_path / "new", new), tmp_path / "new.safetensors", test=test_directory
    )

    first, step = Model(tmp_path / "new.safetensors").card.steps
    assert (sorted(first.added), step.added, step.images) == (list(old.values()), ["asp", "eel", "gnu"], 30)
    expected_labels = np.array([*old.values(), *new.values()]).repeat(4)
    images = arrays["x_test"][:28]
    is_correct = np.array(learned.predict(images)) == expected_labels
    assert (step.old.images, step.old.after, step.new.images) == (16, is_correct[:16].mean(), 6)
    assert step.old.before == np.mean(model.predict(images[:16]) == expected_labels[:16])
    assert is_correct.mean() > 0.9 and learned.card.exemplars == 35
    assert file.read_bytes() == content and np.array_equal(model.scores(arrays["x_test"]), scores_before)

    single_class_model = learned.learn(write_class_directories(arrays, tmp_path / "one", {7: "hen"}) / "hen")
    assert single_class_model.predict(arrays["x_test"][28:]) == ["hen"] * 4
    assert (single_class_model.card.steps[-1].old, single_class_model.card.accuracy) == (None, None)


@pytest.mark.parametrize("new", [{}, {5: "eel"}], ids=["no new class", "one new class"])
@pytest.mark.parametrize(
    "spec",
    [
        {"method": "icarl"},
        {"method": "der_pp"},
        {"method": "ranpac", "corrector": {"kind": "ranpac", "width": 200}},
    ],
    ids=lambda spec: spec["method"],
)
def test_learn_uses_new_images_of_an_existing_class(spec, new, arrays, tmp_path):
    """The new images of the class differ from all images that the model was trained on."""
    old = dict(enumerate(["ant", "bee", "cat", "dog"]))
    model = Model(train_model(tmp_path, write_class_directories(arrays, tmp_path / "photos", old), **spec))
    novel_images = arrays["x_test"][16:20]
    initial_predictions = model.predict(arrays["x_test"][16:20])
    name = next(name for name in old.values() if name not in initial_predictions)
    learned = model.learn(write_class_directories(arrays, tmp_path / "more", {4: name} | new))
    assert (learned.card.steps[-1].more_of, len(learned.card.labels)) == ([name], 4 + len(new))
    assert learned.predict(novel_images) == [name] * 4
    assert learned.card.exemplars == (5 * len(learned.card.labels) if model.card.exemplars else 0)


def test_learn_accepts_a_source_with_one_class(arrays, tmp_path):
    model = Model(train_model(tmp_path, write_subset(arrays, tmp_path / "old.npz", range(4)), method="simplecil"))
    write_class_directories(arrays, tmp_path / "split/train", {4: "eel"})
    write_class_directories(arrays, tmp_path / "split/test", {4: "eel"}, "test")
    write_class_directories(arrays, tmp_path / "vehicle", {4: "train"})
    steps = [model.learn(tmp_path / name).card.steps[-1] for name in ("split", "vehicle", "vehicle/train")]
    actual = [(*step.added, step.images, step.new.images) for step in steps]
    assert actual == [("eel", 12, 4), ("train", 10, 2), ("train", 10, 2)]


def test_learn_keeps_to_a_byte_budget(arrays, tmp_path):
    """Beside the network and the prototypes, 19 images fit."""
    spec = {"corrector": "prototypes", "memory": {"bytes": 252_000}, "class_orders": [[*range(8)]]}
    file = train_model(tmp_path, tmp_path / "all.npz", **spec, scenario={"increment": 3, "tasks": 2})
    Model(file).learn(write_subset(arrays, tmp_path / "new.npz", (5, 6, 7)), next_file := tmp_path / "next.safetensors")
    assert [Model(path).card.exemplars for path in (file, next_file)] == [6 * 3, 8 * 2]


def test_a_prototype_is_the_mean_of_all_its_images(arrays, tmp_path):
    model = Model(train_model(tmp_path, write_subset(arrays, tmp_path / "old.npz", range(4)), method="simplecil"))
    extra_arrays = arrays | {"x_train": arrays["x_train"][48:53], "y_train": np.zeros(5, int)}
    learned = model.learn(write_subset(extra_arrays, tmp_path / "more.npz", [0]), tmp_path / "new.safetensors")
    images = torch.tensor(np.concatenate([arrays["x_train"][:12], extra_arrays["x_train"]]))
    network = learned._classifier
    with torch.no_grad():
        features = network.method((images * network.scale + network.shift).permute(0, 3, 1, 2))[0]
    actual = ModelFile.from_path(tmp_path / "new.safetensors").arrays["notes.means"][learned.card.labels.index(0)]
    np.testing.assert_allclose(actual, features.mean(0), atol=0.05)


def test_classes_are_matched_by_name_if_labels_restart_from_zero(arrays, tmp_path):
    named = write_subset(arrays, tmp_path / "old.npz", range(4))
    np.savez(named, **np.load(named), class_names=["ant", "bee", "cat", "dog"])
    new = dict(np.load(write_subset(arrays, tmp_path / "new.npz", [3, 4])))
    new |= {"y_train": new["y_train"] - 3, "y_test": new["y_test"] - 3, "class_names": ["dog", "eel"]}
    np.savez(tmp_path / "new.npz", **new)
    learned = Model(train_model(tmp_path, named, method="icarl")).learn(tmp_path / "new.npz")
    assert (learned.card.steps[-1].more_of, learned.card.steps[-1].added) == (["dog"], ["eel"])
    assert learned.predict(new["x_test"][[0, -1]]) == [3, "eel"]


def test_only_a_resumable_file_contains_images(arrays, tmp_path):
    data = write_subset(arrays, tmp_path / "old.npz", range(4))
    new = write_subset(arrays, tmp_path / "new.npz", (4, 5))
    plain = train_model(tmp_path, data, resumable=False)
    full = train_model(tmp_path, data, "full")

    def count_stored_images(file):
        return sum(image.tobytes() in file.read_bytes() for image in arrays["x_train"])

    assert (count_stored_images(plain), count_stored_images(full)) == (0, 20)
    with pytest.raises(InvalidInput, match="--resumable") as raised:
        Model(plain).learn(new)
    assert raised.value.field == str(plain)
    Model(full).learn(new).save(tmp_path / "stripped", exemplars=False)
    assert count_stored_images(tmp_path / "stripped") == 0
    assert not filter_by_prefix(EXEMPLARS_PREFIX, ModelFile.from_path(tmp_path / "stripped").arrays)
    prototype_file = train_model(tmp_path, data, "prototypes", resumable=False, method="simplecil")
    assert (count_stored_images(prototype_file), len(Model(prototype_file).learn(new).card.labels)) == (0, 6)


def test_flat_buffer_is_expanded_with_its_parameters(arrays, tmp_path):
    spec = {"method": {"kind": "ewc", "samples": 4}, "training": TRAINING | {"incremental": {"epochs": 1}}}
    model = Model(train_model(tmp_path, write_subset(arrays, tmp_path / "old.npz", range(4)), **spec))
    model.learn(write_subset(arrays, tmp_path / "new.npz", (4, 5)), tmp_path / "new")
    before, after = (
        filter_by_prefix(WEIGHTS_PREFIX, ModelFile.from_path(tmp_path / f).arrays) for f in ("old.safetensors", "new")
    )
    assert len(after["stiffness"]) - len(before["stiffness"]) == 2 * (after["head.weight"].shape[1] + 1)
    assert (after["stiffness"][-6:-2] >= before["stiffness"][-4:]).all() and before["stiffness"][-4:].all()


def test_invalid_arguments_are_rejected_before_training(arrays, tmp_path):
    data = write_subset(arrays, tmp_path / "old.npz", range(4))
    file = train_model(tmp_path, data, method="der", memory={"total": 5})
    (tmp_path / "link").symlink_to(file)
    model = Model(file)
    new = write_subset(arrays, tmp_path / "new.npz", (4, 5))
    untrained_class_source = write_subset(arrays, tmp_path / "odd.npz", [4], test_classes=[4, 7])
    for arguments, pattern in [
        ((new, tmp_path / "link"), "overwrit"),
        ((new, tmp_path / "new.onnx"), "ONNX"),
        ((new, tmp_path), "directory"),
        ((new,), r"\b6\b.*exemplar"),
        ((data,), r"\bder\b"),
        ((untrained_class_source,), "class 7"),
        ((tmp_path / "missing",), "file"),
    ]:
        with pytest.raises(InvalidInput) as raised:
            model.learn(*arguments)
        assert raised.value.field == str(arguments[-1])
        assert re.search(pattern, raised.value.cause)
    with pytest.raises(Conflict, match="generator"):
        train_model(tmp_path, data, "gan", method="esgr_gens", generator={"iterations": 1, "width": 8, "batch_size": 4})
