"""One learning step: read new images, train on them, and compare the new model with the previous one."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from cilcore import __version__
from cilcore.data.options import ReadOptions
from cilcore.errors import InvalidInput
from cilcore.learn.data.task_sequence import has_trait
from cilcore.learn.inference.classifier import Classifier, select_precision
from cilcore.learn.inference.new_data import LabeledImages, NewDataReader, ProgressCallback
from cilcore.learn.inference.next_task import train_next_task
from cilcore.learn.plugins import manifest
from cilcore.learn.training.model_parts import fit_temperature
from cilcore.results.image_digests import TRAIN_DIGESTS
from cilcore.results.model_file import PREDICTOR_PREFIX, Accuracy, LearningStep, ModelCard, ModelFile, filter_by_prefix
from cilcore.spec import protocol
from cilcore.spec.resolution.checks import has_zero_cross_entropy


def run_learning_step(
    file: ModelFile,
    old_classifier: Classifier,
    source: Path,
    test_source: Path | None,
    options: ReadOptions,
    progress: ProgressCallback,
) -> tuple[ModelFile, Classifier]:
    """Train the model in `file` on the images in `source`, and evaluate it.

    `old_classifier` is the classifier of `file`. Returns the new model file and its classifier. The last entry of the
    new card's `steps` reports the accuracies.
    """
    device = old_classifier.mask.device
    with TemporaryDirectory(prefix="cilcore-") as temp_directory:
        data = NewDataReader(file, options, Path(temp_directory), progress)
        images = data.read_training_images(source)
        if test_source:
            data.read_test_images(test_source)
        card = _build_next_card(file.card, data, images, source)
        new_file = train_next_task(file, card, images, Path(temp_directory), device, progress)
        new_file.arrays[TRAIN_DIGESTS] = data.train_digests
        new_classifier = Classifier(new_file, device, select_precision(device, card))

        (first, start, stop) = card.tasks[-1]
        card = new_file.card
        true_classes = np.concatenate([test_set.classes for test_set in data.test_sets])
        scores = _score_test_images(new_classifier, data.test_sets, stop)
        is_old = true_classes < start
        is_correct = scores.argmax(1) == true_classes
        step = card.steps[-1]
        if is_old.any():
            old_predictions = _score_test_images(old_classifier, data.test_sets, start).argmax(1)
            before = float(np.mean(old_predictions == true_classes[is_old]))
            step.old = Accuracy(images=int(is_old.sum()), before=before, after=float(is_correct[is_old].mean()))
    if not is_old.all():
        step.new = Accuracy(images=int((~is_old).sum()), after=float(is_correct[~is_old].mean()))
    if covers_all_classes := len(set(true_classes.tolist())) == stop - first:
        card.accuracy = float(is_correct.mean())
    # A temperature fitted on a subset of the classes is worse than the previous one, unless the predictor changed.
    old_keys, new_keys = (filter_by_prefix(PREDICTOR_PREFIX, model.arrays).keys() for model in (file, new_file))
    if covers_all_classes or (len(true_classes) and old_keys != new_keys):
        card.temperature = fit_temperature(torch.from_numpy(scores), torch.from_numpy(true_classes), range(first, stop))
    return new_file, new_classifier


def _build_next_card(card: ModelCard, data: NewDataReader, images: LabeledImages, source: Path) -> ModelCard:
    assert card.learning is not None
    (first, _, start) = card.tasks[-1]
    stop = len(data.labels)
    recipe = card.learning.recipe
    if card.method and start == stop and recipe.scenario.kind != "domain":
        raise InvalidInput(str(source), f"has no new class, and method {card.method.kind} requires one in each task")
    numeric_names = [name for name in data.names[start:] if not any(map(str.isalpha, name))]
    if numeric_names and has_trait(recipe, "needs_class_names"):
        message = f"has a class that is only a number ({numeric_names[0]:.40}), but the model needs class names"
        raise InvalidInput(str(source), f"{message}; name the class directories, or use text labels")
    has_count_budget = recipe.selector.kind != "none" and not recipe.max_bytes
    if has_count_budget and not protocol.get_exemplars_per_class(recipe.memory, stop - first):
        raise InvalidInput(str(source), f"raises the class count to {stop - first}, above the exemplar count")
    counts = np.bincount(images.classes, minlength=stop)
    present_count = stop - first if card.exemplars else int(np.count_nonzero(counts))
    if has_zero_cross_entropy(recipe, manifest.build_catalog(), present_count, stop - first, stop):
        message = "has 1 class, and the model keeps no exemplars, so its cross-entropy is 0 and nothing trains"
        raise InvalidInput(str(source), f"{message}; add images of a second class, new or already learned")
    step = LearningStep(
        source=source.resolve().name,
        cilcore=__version__,
        added=data.names[start:],
        more_of=[data.names[row] for row in np.flatnonzero(counts[:start])],
        images=len(images.rows),
        excluded_test_images=data.excluded_test_count,
    )
    counts[:start] += card.learning.train_counts
    changes = {
        "accuracy": None,
        "labels": data.labels,
        "class_names": None if data.names == list(map(str, data.labels)) else data.names,
        "tasks": [*card.tasks, (first, start, stop)],
        "steps": [*card.steps, step],
        "learning": card.learning.model_copy(update={"train_counts": counts.tolist()}),
    }
    return card.model_copy(update=changes)


def _score_test_images(classifier: Classifier, test_sets: list[LabeledImages], stop: int) -> np.ndarray:
    """Score the test images with a class index below `stop`. They are shuffled, since a method may vote per batch."""
    scores = []
    for pixels, rows, classes, _ in test_sets:
        order = np.random.default_rng(0).permutation(len(rows := rows[classes < stop]))
        read = partial(lambda pixels, rows, batch: np.array(pixels[rows[batch]]), pixels, rows[order])
        scores.append(classifier.compute_scores(len(rows), read)[order.argsort()])
    return np.concatenate(scores)
