"""An exported model: one safetensors file with weights, corrector, class names, preprocessing and a card."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, Field

from cilcore.errors import InvalidInput
from cilcore.results.arrays import dump_arrays, load_arrays
from cilcore.results.image_digests import TRAIN_DIGESTS
from cilcore.spec.dataset_info import Label
from cilcore.spec.recipe import Component, Head, Prediction, Recipe
from cilcore.upgrades.model_files import has_implicit_backbone

WEIGHTS_PREFIX = "network."
BACKBONE_PREFIX = "backbone."
PREDICTOR_PREFIX = "predictor."
NOTES_PREFIX = "notes."
EXEMPLARS_PREFIX = "exemplars."
EXTRAS_PREFIX = "extras."
"""Prefix of a checkpoint's arrays other than weights and exemplars. The prefixes above apply to model files."""
CARD_METADATA_KEY = "cilcore"
FORMAT_VERSION = 2


class Accuracy(BaseModel):
    images: int
    before: float | None = None
    """Accuracy on the same images before the step. None if their classes were new."""
    after: float


class LearningStep(BaseModel):
    """One training step in a model's history: the original run, or one `cil learn`."""

    source: str
    cilcore: str
    """The version of cilcore that trained the step."""
    added: list[str]
    more_of: list[str] = []
    """Existing classes that got more images."""
    images: int
    """Number of training images, excluding exemplars."""
    old: Accuracy | None = None
    new: Accuracy | None = None
    """Accuracy on the new classes' test images (`old`: the old classes'), among all classes. None without images."""
    excluded_test_images: int = 0
    """Number of test images that were not scored, because the model has trained on them."""


class LearningConfig(BaseModel):
    """The settings that continued training needs in addition to the file's arrays."""

    recipe: Recipe
    requires: list[str]
    seed: int
    train_counts: list[int]
    """Number of training images so far, for each class."""
    obstacle: str | None = None
    """The reason why the model can never be trained further, if any."""


class ModelCard(BaseModel):
    format: Literal[1, 2] = 2
    experiment: str
    arm: str
    accuracy: float | None
    """The run's final accuracy, or that of the last step if it had test images of every class."""
    network: Component
    head: Head
    method: Component | None = None
    """The method, if a class implements it."""
    corrector: Component
    prediction: Prediction | None = None
    requires: list[str]
    precision: str
    shape: tuple[int, int, int]
    margin: int = Field(0, ge=0, le=1024, exclude_if=lambda margin: not margin)
    """`DatasetInfo.margin` of the training images."""
    bits: int | None = None
    """Bit depth of the values in the dataset's 16-bit files."""
    labels: list[Label]
    """Class labels, in the order of the head's rows."""
    class_names: list[str] | None
    backbone: str | None = None
    """SHA-256 of the pretrained weights that the network is built on."""
    temperature: float = 1.0
    """Divisor of the scores in the softmax that gives probabilities."""
    tasks: list[tuple[int, int, int]] = []
    """For each task: the first row of its old classes, the first row of its new classes, and the end row."""
    steps: list[LearningStep] = []
    exemplars: int = 0
    """Number of training images in the file."""
    learning: LearningConfig | None = None

    @property
    def names(self) -> list[str]:
        return self.class_names or list(map(str, self.labels))

    @property
    def needs_backbone(self) -> bool:
        """Whether prediction requires pretrained weights in addition to the trained ones."""
        return bool(self.backbone) or has_implicit_backbone(self.network.model_dump())

    def get_resume_obstacle(self) -> str | None:
        """Return the reason why the model cannot be trained further, or None if it can."""
        if self.learning is None:
            return "it was exported by release 0.2.0 or earlier; export its run again with `cil model --resumable`"
        if not self.learning.obstacle and self.learning.recipe.selector.kind != "none" and not self.exemplars:
            return "its method replays exemplars, which it does not hold; export it with `cil model --resumable`"
        return self.learning.obstacle


@dataclass(frozen=True)
class ModelFile:
    card: ModelCard
    arrays: dict[str, np.ndarray]

    @classmethod
    def from_path(cls, file: str | os.PathLike[str]) -> Self:
        return cls(read_card(file), load_arrays(Path(file).read_bytes()))

    def to_bytes(self) -> bytes:
        return dump_arrays(self.arrays, {CARD_METADATA_KEY: self.card.model_dump_json()})

    @property
    def lacks_backbone(self) -> bool:
        return self.card.needs_backbone and not filter_by_prefix(BACKBONE_PREFIX, self.arrays)

    def strip_exemplars(self) -> ModelFile:
        """Drop the exemplars, corrector notes and image digests, which only continued training reads."""
        if not self.card.exemplars:
            return self
        removed_prefixes = EXEMPLARS_PREFIX, NOTES_PREFIX, TRAIN_DIGESTS
        retained = {name: array for name, array in self.arrays.items() if not name.startswith(removed_prefixes)}
        return ModelFile(self.card.model_copy(update={"exemplars": 0}), retained)


def read_card(file: str | os.PathLike[str]) -> ModelCard:
    """Read the card of a model `file` without loading its arrays.

    Raises:
        InvalidInput: `file` is missing, damaged, not a model or from a later version.
    """
    from safetensors import SafetensorError, safe_open

    if not os.path.isfile(file):  # noqa: PTH113 (it never raises)
        raise InvalidInput(str(file), "no such file")
    try:
        with safe_open(file, "np") as reader:
            raw_card = json.loads((reader.metadata() or {})[CARD_METADATA_KEY])
        if raw_card["format"] > FORMAT_VERSION:
            raise InvalidInput(str(file), "is from a later version of cilcore; upgrade to load it")
        return ModelCard.model_validate(raw_card)
    except SafetensorError, ValueError, KeyError, TypeError:
        raise InvalidInput(str(file), "is damaged, or is not a model that `cil model` saved as .safetensors") from None


def is_onnx(file: Path) -> bool:
    return file.suffix.lower() == ".onnx"


def check_distinct_paths(source: Path, output: Path) -> None:
    if output.exists() and source.exists() and output.samefile(source):
        raise InvalidInput(
            str(output), "is the model that is being read, which is never overwritten; give another name"
        )


def filter_by_prefix[Array](prefix: str, tensors: dict[str, Array]) -> dict[str, Array]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def add_prefix[Array](prefix: str, tensors: dict[str, Array]) -> dict[str, Array]:
    return {prefix + name: tensor for name, tensor in tensors.items()}
