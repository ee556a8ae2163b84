"""The trained generators of one run."""

from collections.abc import Callable

import torch
from torch import Tensor

from cilcore.learn.generative.gan import ImageGenerator


class TrainedGenerators:
    """Samples a run's generators by class index in its class order, loading one generator at a time.

    Args:
        class_order: The dataset class at each class index.
        loaders: Functions that load a generator, keyed by the dataset classes that it generates.
    """

    def __init__(self, class_order: list[int], loaders: dict[tuple[int, ...], Callable[[], ImageGenerator]]) -> None:
        self._loaders_by_class = {c: (classes, load) for classes, load in loaders.items() for c in classes}
        self._class_order = class_order
        self._bytes_by_classes = dict[tuple[int, ...], int]()

    def filter_generated_classes(self, class_indices: range) -> list[int]:
        """Return those of `class_indices` that have a generator."""
        return [
            class_index
            for class_index in class_indices
            if self._loaders_by_class and self._class_order[class_index] in self._loaders_by_class
        ]

    def sample_images(self, counts: dict[int, int], rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return uint8 pixels and labels, with `counts[class_index]` generated images for each class index."""
        pixels = []
        loaded = dict[tuple[int, ...], ImageGenerator]()
        for class_index, count in counts.items():
            classes, load = self._loaders_by_class[self._class_order[class_index]]
            loaded = loaded if classes in loaded else {classes: load()}
            pixels.append(loaded[classes].sample_images(classes.index(self._class_order[class_index]), count, rng))
        labels = torch.tensor(list(counts)).repeat_interleave(torch.tensor(list(counts.values())))
        return torch.cat(pixels), labels.to(rng.device)

    def count_bytes(self, class_indices: range) -> int:
        """Return the total parameter size of the generators that cover `class_indices`."""
        loaders = dict(
            self._loaders_by_class[self._class_order[class_index]]
            for class_index in self.filter_generated_classes(class_indices)
        )
        self._bytes_by_classes |= {
            classes: load().parameter_bytes
            for classes, load in loaders.items()
            if classes not in self._bytes_by_classes
        }
        return sum(self._bytes_by_classes[classes] for classes in loaders)
