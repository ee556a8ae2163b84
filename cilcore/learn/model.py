"""Load an exported model to predict or to learn new classes, without a service."""

import copy
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from cilcore.data.options import ReadOptions
from cilcore.errors import InvalidInput
from cilcore.learn.inference.classifier import Classifier, select_precision
from cilcore.learn.inference.continued_training import run_learning_step
from cilcore.learn.inference.images import Images, InputImages
from cilcore.learn.inference.new_data import ProgressCallback
from cilcore.learn.inference.onnx_export import to_onnx
from cilcore.learn.inference.requirements import check_components, ensure_backbone
from cilcore.learn.plugins.loading import load_plugins
from cilcore.learn.runtime.gpus import choose_device
from cilcore.results.model_file import ModelCard, ModelFile, check_distinct_paths, is_onnx
from cilcore.results.model_output import check_replaceable, write_model
from cilcore.spec.dataset_info import Label
from cilcore.spec.fields import parse_model

PathLike = str | os.PathLike[str]


class ClassPrediction(NamedTuple):
    """One class of `Model.top`: its label in the dataset, its name and its probability."""

    label: Label
    name: str
    probability: float


class Model:
    """A model saved by `cil model`, `cil learn` or `save_model`.

    The prediction methods take `images`: a path, encoded bytes, a PIL image or an array; an iterable of those; or an
    array with a leading batch axis. Images of any size are converted to the shape of the training images.
    """

    def __init__(
        self, file: PathLike, plugins: Iterable[Path | str] = (), *, allow_changed: bool = False, device: str = "cpu"
    ) -> None:
        """Load a model file.

        Args:
            file: Path of the .safetensors file.
            plugins: Files of the plug-ins that the run used.
            allow_changed: Accept a plug-in that was edited after training.
            device: "auto", "cpu", "cuda" or "cuda:N".

        Raises:
            InvalidInput: `file` is missing or is not a model, or a required plug-in is missing or has changed.
            CilError: A plug-in fails to load, `device` is unavailable, or missing backbone weights cannot be
                downloaded.
        """
        self._source = Path(file).expanduser().absolute()
        self._allow_changed = allow_changed
        self._name = str(file)
        stored = ModelFile.from_path(self._source)
        load_plugins(plugins)
        check_components(stored.card.requires, self._name, allow_changed)
        self._file = ensure_backbone(stored)
        torch_device = choose_device(device)
        self._classifier = Classifier(self._file, torch_device, select_precision(torch_device, stored.card))

    @property
    def card(self) -> ModelCard:
        """The model's metadata, including `labels`, `names`, `accuracy` and the learning `steps`."""
        return self._file.card

    def predict(self, images: Images) -> list[Label]:
        """Predict the class of each image.

        Args:
            images: One or more images; see `Model`.

        Returns:
            One label per image, as written in the dataset. A single image gives a list of one label.

        Raises:
            InvalidInput: An image cannot be decoded.
        """
        return [self.card.labels[row] for row in self.scores(images).argmax(1)]

    def predict_names(self, images: Images) -> list[str]:
        """Predict the class name of each image.

        Args:
            images: One or more images; see `Model`.

        Returns:
            One name per image. If the dataset has no class names, a name is the label as a string.

        Raises:
            InvalidInput: An image cannot be decoded.
        """
        names = self.card.names
        return [names[row] for row in self.scores(images).argmax(1)]

    def top(
        self, images: Images, count: int = 5, faults: dict[int, InvalidInput] | None = None
    ) -> list[list[ClassPrediction]]:
        """Predict the most probable classes of each image.

        Args:
            images: One or more images; see `Model`.
            count: Maximum number of classes per image.
            faults: If given, the error of each unreadable image is stored here under the image's index, and is not
                raised.

        Returns:
            For each image, `(label, name, probability)` named tuples in descending order of probability. The list of an
            unreadable image is empty.

        Raises:
            InvalidInput: An image cannot be decoded, and `faults` is None.
        """
        scores = self._compute_scores(images, faults)
        labels = self.card.labels
        names = self.card.names
        probabilities = self._apply_softmax(scores)
        top_indices = np.argsort(-scores, axis=1, kind="stable")[
            :, : min(count, int((self._classifier.mask == 0).sum()))
        ]
        return [
            []
            if index in (faults or ())
            else [ClassPrediction(labels[r], names[r], float(image_probabilities[r])) for r in rows]
            for index, (rows, image_probabilities) in enumerate(zip(top_indices.tolist(), probabilities, strict=True))
        ]

    def probabilities(self, images: Images) -> np.ndarray:
        """Compute class probabilities: the softmax of `scores` divided by `card.temperature`.

        Args:
            images: One or more images; see `Model`.

        Returns:
            A float32 array with one row per image and one column per entry of `card.labels`.

        Raises:
            InvalidInput: An image cannot be decoded.
        """
        return self._apply_softmax(self.scores(images))

    def scores(self, images: Images) -> np.ndarray:
        """Compute the corrector's raw outputs, such as logits or cosine similarities.

        Args:
            images: One or more images; see `Model`.

        Returns:
            A float32 array with one row per image and one column per entry of `card.labels`.

        Raises:
            InvalidInput: An image cannot be decoded.
        """
        return self._compute_scores(images, None)

    def _compute_scores(self, images: Images, errors: dict[int, InvalidInput] | None) -> np.ndarray:
        inputs = InputImages(images, self.card)
        return self._classifier.compute_scores(len(inputs), lambda numbers: inputs.read_batch(numbers, errors))

    def _apply_softmax(self, scores: np.ndarray) -> np.ndarray:
        return (torch.from_numpy(scores) / self.card.temperature).softmax(1).numpy()

    def learn(
        self,
        data: PathLike,
        output: PathLike | None = None,
        *,
        test: PathLike | None = None,
        progress: ProgressCallback = lambda *_: None,
        **options: Any,
    ) -> Self:
        """Train a copy of this model on new classes, or on more images of existing classes.

        Args:
            data: The images, in any form that `Client.add_dataset` accepts, or the directory of a single class.
            output: If given, the new model is saved to this .safetensors file.
            test: Additional test images, such as of the old classes. Images that the model has trained on are not
                scored.
            progress: Called with a description, the completed count and the total count.
            **options: How `data` is read, as in `Client.add_dataset`, except for `size`.

        Returns:
            The new model, whose `card.steps[-1]` reports the accuracy on old and new classes. This model is unchanged.

        Raises:
            InvalidInput: The model is not resumable, a required plug-in is missing or has changed, `data`, `test` or an
                option is invalid, or `output` cannot be written. These are all checked before training.
            CilError: Training or the corrector fails.
        """
        if reason := self.card.get_resume_obstacle():
            raise InvalidInput(self._name, f"cannot continue learning: {reason}")
        assert self.card.learning is not None
        check_components(self.card.learning.requires, self._name, self._allow_changed)
        if (read_options := parse_model(ReadOptions, options)).size:
            raise InvalidInput("size", "cannot be set, because the model has a fixed input shape")
        if output is not None:
            self._check_output(Path(output).expanduser())
        source = Path(data).expanduser()
        test_source = None if test is None else Path(test).expanduser()
        new_model = copy.copy(self)
        new_model._file, new_model._classifier = run_learning_step(
            self._file, self._classifier, source, test_source, read_options, progress
        )
        if output is not None:
            new_model.save(output)
        return new_model

    def _check_output(self, output: Path) -> None:
        """Validate `output` before training, so that an unwritable path does not waste the training time."""
        check_distinct_paths(self._source, output)
        if is_onnx(output):
            raise InvalidInput(
                str(output), "an ONNX model cannot continue learning; save .safetensors, then use `cil model`"
            )
        if output.is_dir() or not os.access(next(p for p in output.absolute().parents if p.exists()), os.W_OK):
            raise InvalidInput(str(output), "is a directory, or is not writable")
        check_replaceable(output, self.card)

    def save(self, output: PathLike, *, exemplars: bool = True) -> None:
        """Write the model to a file.

        Args:
            output: Destination path. The format is ONNX if the suffix is .onnx, and otherwise safetensors.
            exemplars: Include the exemplars, which are training images that `learn` needs. ONNX never includes them.

        Raises:
            InvalidInput: `output` is the loaded file, or an existing file that cannot be exported from a run again.
            CilError: The ONNX export fails.
        """
        check_distinct_paths(self._source, target := Path(output).expanduser())
        file = self._file if exemplars else self._file.strip_exemplars()
        write_model(target, to_onnx(file) if is_onnx(target) else file.to_bytes(), file.card)
