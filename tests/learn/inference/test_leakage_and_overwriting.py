"""`Model.learn` never scores a training image, and no writer overwrites a model that cannot be rebuilt."""

import numpy as np
import pytest
from PIL import Image

from cilcore.client import models
from cilcore.errors import InvalidInput
from cilcore.learn.model import Model
from cilcore.results.model_file import ModelFile, read_card
from cilcore.storage.files.run_directory import export_model
from tests.support.engine import run_spec
from tests.support.specs import make_tiny_spec

pytestmark = pytest.mark.usefixtures("single_thread", "no_entry_points")


def write_images(directory, names, count=10, seed=0):
    for name in names:
        (directory / name).mkdir(parents=True, exist_ok=True)
        images = np.random.default_rng([seed, *name.encode()]).integers(256, size=(count, 8, 8, 3), dtype=np.uint8)
        for index, image in enumerate(images):
            Image.fromarray(image).save(directory / name / f"{seed}-{index}.png")
    return directory


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    data = {"own": write_images(directory / "photos", "ab")}
    run_spec(make_tiny_spec(dataset="own", scenario={"increment": 2}), data=data, out=directory / "out")
    (directory / "model").write_bytes(export_model(directory / "out", "local-0", resumable=True))
    return directory


@pytest.fixture
def model(study_directory):
    return Model(study_directory / "model")


def test_training_images_of_the_study_are_not_scored(model, study_directory, tmp_path):
    step = model.learn(write_images(tmp_path / "new", "cd"), test=study_directory / "photos").card.steps[-1]
    assert (step.old.images, step.old.before) == (4, model.card.accuracy)
    assert step.excluded_test_images == 16


def test_training_images_of_steps_are_not_scored_and_no_image_is_scored_twice(model, tmp_path):
    test_directory = write_images(write_images(tmp_path / "test", "cdef"), "a", count=3, seed=1)
    first = model.learn(write_images(tmp_path / "first", "cd"), tmp_path / "first.safetensors", test=test_directory)
    assert (first.card.steps[-1].old.images, first.card.steps[-1].new.images) == (3, 4)
    second = Model(tmp_path / "first.safetensors").learn(write_images(tmp_path / "second", "ef"), test=test_directory)
    assert (second.card.steps[-1].old.images, second.card.steps[-1].new.images) == (3 + 4, 4)


def test_test_split_of_the_source_excludes_training_images(model, tmp_path):
    write_images(tmp_path / "new/train", "cd")
    write_images(write_images(tmp_path / "new/test", "cd", count=4), "cd", count=1, seed=1)
    assert model.learn(tmp_path / "new").card.steps[-1].new.images == 2


def test_test_source_with_only_training_images_is_rejected(model, tmp_path):
    write_images(tmp_path / "new/train", "cd")
    write_images(tmp_path / "new/test", "cd", seed=1)
    with pytest.raises(InvalidInput) as raised:
        model.learn(tmp_path / "new", test=tmp_path / "new/train")
    assert raised.value.field == str(tmp_path / "new/train")


def test_model_without_digests_rejects_its_training_source(study_directory, tmp_path):
    file = ModelFile.from_path(study_directory / "model")
    arrays = {name: array for name, array in file.arrays.items() if name != "train_digests"}
    (tmp_path / "old").write_bytes(ModelFile(file.card, arrays).to_bytes())
    model = Model(tmp_path / "old")
    source = write_images(tmp_path / "new", "cd")
    with pytest.raises(InvalidInput) as raised:
        model.learn(source, test=study_directory / "photos")
    assert raised.value.field == str(study_directory / "photos")
    assert model.learn(source, test=write_images(tmp_path / "test", "ab", 3, seed=1)).card.steps[-1].old.images == 6


def test_learned_model_is_never_overwritten(model, study_directory, tmp_path):
    output = tmp_path / "learned.safetensors"
    source = write_images(tmp_path / "new", "cd")
    learned = model.learn(source, output)
    content = output.read_bytes()
    for overwrite in (
        lambda: models.save_model(models.from_directory(study_directory / "out", "local-0"), output),
        lambda: models.save_model(models.from_file(study_directory / "model", output), output),
        lambda: model.save(output),
        lambda: model.learn(source, output, progress=lambda *_: pytest.fail("expected no training")),
        lambda: learned.save(output, exemplars=False),
    ):
        with pytest.raises(InvalidInput) as raised:
            overwrite()
        assert (raised.value.field, output.read_bytes()) == (str(output), content)
    learned.save(output)


def test_only_rebuildable_or_superseded_files_are_overwritten(model, tmp_path):
    learned = model.learn(write_images(tmp_path / "new", "cd"))
    output = tmp_path / "deployed.safetensors"
    output.touch()
    model.save(output)
    learned.save(output, exemplars=False)
    learned.learn(write_images(tmp_path / "newer", "ef")).save(output, exemplars=False)
    assert len(read_card(output).steps) == 3
    with pytest.raises(InvalidInput):
        learned.save(output, exemplars=False)
    output.write_bytes(b"another format")
    with pytest.raises(InvalidInput):
        model.save(output)


@pytest.mark.slow
def test_learned_onnx_model_is_not_overwritten_by_its_ancestor(model, tmp_path):
    output = tmp_path / "model.onnx"
    model.learn(write_images(tmp_path / "new", "cd")).save(output)
    content = output.read_bytes()
    with pytest.raises(InvalidInput) as raised:
        model.save(output)
    assert (raised.value.field, output.read_bytes()) == (str(output), content)
