"""Read the images of one learning step, and match their labels to the model's existing or new classes."""

import hashlib
import math
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from cilcore.data import limits
from cilcore.data.options import ReadOptions, match_patterns
from cilcore.data.readers.encoded_images import EncodedImage, EncodedImageReader, is_image
from cilcore.data.readers.sources import open_samples
from cilcore.data.readers.tables.formats import TABLE_SUFFIXES
from cilcore.data.readers.tree import build_directory_tree, normalize_path
from cilcore.data.samples import Samples, format_truncated_list
from cilcore.data.writing import splits
from cilcore.errors import InvalidInput
from cilcore.hardware import count_cpu_cores
from cilcore.learn.inference.images import get_bit_depth
from cilcore.results.image_digests import TRAIN_DIGESTS, compute_image_digests
from cilcore.results.model_file import EXEMPLARS_PREFIX, ModelFile
from cilcore.spec.dataset_info import Label, count_margin_bytes

ProgressCallback = Callable[[str, int, int], None]
"""Called with a description of the current phase, the completed count and the total count."""


class LabeledImages(NamedTuple):
    """The images `pixels[rows]`. `classes` has the class index (the row of the head) of each."""

    pixels: np.ndarray
    rows: np.ndarray
    classes: np.ndarray
    margins: np.ndarray | None = None
    """For each row of `pixels`, the margins of the photo, if the model was trained on whole photos."""


class NewDataReader:
    """Reads training and test images. `labels` and `names` list the learned classes, followed by the new ones."""

    def __init__(self, file: ModelFile, options: ReadOptions, temp_directory: Path, progress: ProgressCallback) -> None:
        card = file.card
        self._card = card
        self._temp_directory = temp_directory
        self._progress = progress
        self._options = options.model_copy(update={"bits": options.bits or get_bit_depth(card)})
        self._first_class_index, _, stop = card.tasks[-1]
        self.labels = card.labels[:stop]
        self.names = card.names[:stop]
        self.has_names = bool(card.class_names)
        self.test_sets: list[LabeledImages] = []
        self.train_digests = file.arrays.get(TRAIN_DIGESTS, np.empty(0, np.int64))
        """Digests of the model's training images. `read_training_images` appends those of this step."""
        self.excluded_test_count = 0
        self._exemplar_digests = compute_image_digests(file.arrays.get(f"{EXEMPLARS_PREFIX}pixels", ()))
        self._test_digests = np.empty(0, np.int64)
        assert card.learning is not None
        self._train_counts = card.learning.train_counts
        self._has_all_digests = len(self.train_digests) >= sum(self._train_counts)

    def read_training_images(self, source: Path) -> LabeledImages:
        """Return the training images, sorted by class. Test images are held out from each class that has none."""
        with _open_source(source, self._options, self._temp_directory) as samples:
            is_test = np.array(samples.is_test, bool)
            training_labels = {
                label for label, is_test_sample in zip(samples.labels, is_test, strict=True) if not is_test_sample
            }
            if not training_labels:
                raise InvalidInput(str(source), "has only test images")
            existing_indices = {label: self._find_class_index(label, samples) for label in sorted(training_labels)}
            class_index_by_label = {
                label: self._add_class(label, samples) if row is None else row
                for label, row in existing_indices.items()
            }
            classes = self._get_class_indices(samples, class_index_by_label, source)
            pixels, margins, digests = self._decode_images(samples, np.arange(len(classes)), "training")
        can_hold_out = (np.bincount(classes) > 1)[classes] & ~np.isin(classes, classes[is_test])
        is_test |= can_hold_out & splits.draw_test_split(classes, digests)
        order = np.lexsort((digests, classes))  # Independent of the order of the source's files.
        test = order[is_test[order]]
        train = order[~is_test[order]]
        self.train_digests = np.concatenate([self.train_digests, compute_image_digests(pixels[row] for row in train)])
        self._add_test_images(LabeledImages(pixels, test, classes[test]))
        return LabeledImages(pixels, train, classes[train], margins)

    def read_test_images(self, source: Path) -> None:
        """Add the test split of `source`, or all its images if it has no split. Unlearned classes are skipped."""
        with _open_source(source, ReadOptions(bits=self._options.bits), self._temp_directory) as samples:
            class_index_by_label = {label: self._find_class_index(label, samples) for label in set(samples.labels)}
            classes = np.array(
                [-1 if (row := class_index_by_label[label]) is None else row for label in samples.labels]
            )
            sample_indices = np.flatnonzero((classes >= 0) & (np.array(samples.is_test) | (not any(samples.is_test))))
            if not len(sample_indices):
                raise InvalidInput(
                    str(source), f"has no test images of the model's classes, {format_truncated_list(self.names)}"
                )
            pixels, _, _ = self._decode_images(samples, sample_indices, "test")
        if not self._has_all_digests and self._is_likely_training_source(pixels, classes[sample_indices]):
            message = "appears to contain the model's training images, which release 0.3.0 and earlier did not record"
            raise InvalidInput(str(source), f"{message}; pass only test images")
        if not self._add_test_images(LabeledImages(pixels, np.arange(len(sample_indices)), classes[sample_indices])):
            raise InvalidInput(str(source), "contains only training images of the model; pass other test images")

    def _add_test_images(self, images: LabeledImages) -> int:
        """Add `images` except for training images and duplicates. Return the number that are not training images."""
        digests = compute_image_digests(images.pixels[row] for row in images.rows)
        is_trained = np.isin(digests, self.train_digests) | np.isin(digests, self._exemplar_digests)
        is_added = ~is_trained & ~np.isin(digests, self._test_digests)
        self.test_sets.append(LabeledImages(images.pixels, images.rows[is_added], images.classes[is_added]))
        self._test_digests = np.concatenate([self._test_digests, digests[is_added]])
        self.excluded_test_count += int(is_trained.sum())
        return int((~is_trained).sum())

    def _is_likely_training_source(self, pixels: np.ndarray, classes: np.ndarray) -> bool:
        """Return whether `pixels` include an exemplar with no digest, or `classes` match the training set's sizes."""
        unrecorded_digests = np.setdiff1d(self._exemplar_digests, self.train_digests)
        if len(self._exemplar_digests):
            return bool(np.isin(compute_image_digests(pixels), unrecorded_digests).any())
        counts = zip(np.bincount(classes).tolist(), self._train_counts, strict=False)
        matches_by_class = [
            count - splits.compute_test_count(count) == train_count for count, train_count in counts if count
        ]
        return bool(matches_by_class) and all(matches_by_class)

    def _find_class_index(self, label: Label, samples: Samples) -> int | None:
        """Match by class name if both the source and the model have names, since each source may number from 0."""
        class_indices = range(self._first_class_index, len(self.labels))
        name = samples.class_names.get(label)
        by_name = [row for row in class_indices if self.names[row] == (name or str(label))]
        by_label = [row for row in class_indices if str(self.labels[row]) == str(label)]
        is_named = self.has_names or isinstance(self.labels[0], str)
        candidates = [row for row in by_name if row in by_label] or by_name or ([] if name and is_named else by_label)
        return candidates[0] if candidates else None

    def _add_class(self, label: Label, samples: Samples) -> int:
        name = samples.class_names.get(label, str(label))
        keeps_label = not isinstance(self.labels[0], str) and label not in self.labels
        self.labels.append(label if keeps_label else name)
        self.names.append(name)
        return len(self.labels) - 1

    def _get_class_indices(
        self, samples: Samples, training_class_indices: dict[Label, int], source: Path
    ) -> np.ndarray:
        class_index_by_label = {
            label: self._find_class_index(label, samples)
            for label in set(samples.labels) - training_class_indices.keys()
        } | training_class_indices
        if unknown_labels := sorted(label for label, row in class_index_by_label.items() if row is None):
            raise InvalidInput(
                str(source), f"has no training images of the new class {format_truncated_list(unknown_labels)}"
            )
        return np.array([class_index_by_label[label] for label in samples.labels])

    def _decode_images(
        self, samples: Samples, sample_indices: np.ndarray, split_name: str
    ) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
        """Return the pixels in the model's input shape, the margins if the model has any, and the digests."""
        shape = self._card.shape
        samples.images.count_shapes()  # Reports all unreadable files in one error.
        square_bytes = math.prod(shape)
        image_bytes = square_bytes + count_margin_bytes(shape, self._card.margin)
        limits.check_decoded_bytes(2 * len(sample_indices) * image_bytes, self._temp_directory)
        file = self._temp_directory / f"input-{split_name}.npy"
        contents = np.lib.format.open_memmap(file, "w+", np.uint8, (len(sample_indices), image_bytes))
        digests = []

        def decode_image(row: int) -> bytes:
            content = samples.images.read(int(sample_indices[row]), shape, self._card.margin)
            contents[row] = np.frombuffer(content, np.uint8)
            return hashlib.sha256(content).digest()[:16]

        with ThreadPoolExecutor(min(8, count_cpu_cores())) as executor:
            for digest in executor.map(decode_image, range(len(sample_indices))):
                digests.append(digest)
                self._progress(f"Reading {split_name} images", len(digests), len(sample_indices))
        margins = contents[:, square_bytes:] if self._card.margin else None
        return contents[:, :square_bytes].reshape(-1, *shape), margins, np.array(digests, "S16")


@contextmanager
def _open_source(source: Path, options: ReadOptions, temp_directory: Path) -> Iterator[Samples]:
    if samples := source.is_dir() and _read_single_class(source, options):
        yield samples
        return
    with (
        TemporaryDirectory(dir=temp_directory) as extraction_directory,
        open_samples(source, options, Path(extraction_directory)) as samples,
    ):
        yield samples


def _read_single_class(directory: Path, options: ReadOptions) -> Samples | None:
    """Return the samples of a source with exactly one class, which the dataset readers reject, or else None.

    `directory` is the class's directory or a parent of it.
    """
    tree = build_directory_tree(directory)
    files = [file for file in tree.files if not match_patterns(file, options.skip)]
    parents = {file: file.split("/")[:-1] for file in files if is_image(file)}
    split_by_name = {part: options.infer_split(part) for parts in parents.values() for part in parts}
    if not {"train"} < set(filter(None, split_by_name.values())):  # Without a second split, `train` is a class name.
        split_by_name = {}
    names = {tuple(part for part in parts if not split_by_name.get(part)) for parts in parents.values()}
    if len(names) != 1 or any(file.lower().endswith(TABLE_SUFFIXES) and "readme" not in file.lower() for file in files):
        return None
    name = (normalize_path(directory.resolve().name), *names.pop())[-1]
    label: Label = int(name) if re.fullmatch("0|[1-9][0-9]{0,17}", name) else name
    is_test = [any(split_by_name.get(part) in ("val", "test") for part in parts) for parts in parents.values()]
    images = EncodedImageReader([EncodedImage(file, partial(tree.read, file)) for file in parents], options.bits)
    return Samples(images, [label] * len(parents), is_test)
