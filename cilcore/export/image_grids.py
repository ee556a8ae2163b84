"""Renders a task's exemplars or generated images as a PNG grid with one row per class."""

import io
import math
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cilcore.data.noise import Pixels, add_noise, compute_noise_mask
from cilcore.spec.recipe import Noise, Recipe

MAX_ROWS = 20
MAX_COLUMNS = 20
MAX_PIXEL_VALUES = 2**26  # Limits the pixel values that one grid reads and adds noise to.
MIN_TILE_SIDE = 64
MAX_TILE_SIDE = 128
GAP = 2
GAP_GRAY = 128
FRAME = 4
FRAME_RED = (230, 30, 20)


@dataclass(frozen=True)
class ImageGrid:
    png: bytes
    rows: int
    columns: int

    @property
    def headers(self) -> dict[str, str]:
        return {"Sheet-Rows": str(self.rows), "Sheet-Columns": str(self.columns)}


def get_training_noise(recipe: Recipe, task: int) -> Noise | None:
    return None if task == 0 and recipe.scenario.clean_base else recipe.noise


def find_mislabeled_exemplars(
    dataset_directory: Path, exemplar_indices: list[list[int]], classes: list[int]
) -> set[int]:
    """Return the exemplars whose true class differs from their row's. `classes` indexes the dataset's labels."""
    true_classes = np.load(dataset_directory / "train_classes.npy", mmap_mode="r")
    return {
        index
        for row, class_index in zip(exemplar_indices, classes, strict=False)
        for index in row
        if true_classes[index] != class_index
    }


def render_exemplar_grid(
    dataset_directory: Path, exemplar_indices: list[list[int]], noise: Noise | None, framed: Container[int] = ()
) -> ImageGrid:
    """Render exemplars as training sees them. Noise that training redraws is drawn once.

    Args:
        dataset_directory: Directory of the decoded dataset.
        exemplar_indices: Training image indices for each class.
        noise: The noise to apply, or None.
        framed: Image indices to mark with a red frame.
    """
    images = np.load(dataset_directory / "train_images.npy", mmap_mode="r")
    rows = exemplar_indices[:MAX_ROWS]
    columns = max(1, min(MAX_COLUMNS, max(map(len, rows)), MAX_PIXEL_VALUES // (len(rows) * images[0].size)))
    is_noisy = compute_noise_mask(noise, "train", len(images)) if noise else np.zeros(len(images), bool)

    def load_tile(index: int) -> Pixels:
        return _resize_tile(
            add_noise(images[index], noise, "train", index) if noise and is_noisy[index] else images[index]
        )

    height, width, channels = _resize_tile(images[0]).shape
    channels = len(FRAME_RED) if any(index in framed for indices in rows for index in indices) else channels
    tiles = np.full((len(rows), columns, height, width, channels), GAP_GRAY, np.uint8)
    for row, indices in enumerate(rows):
        for column, index in enumerate(indices[:columns]):
            tiles[row, column] = load_tile(index)
            if index in framed:
                _draw_frame(tiles[row, column])
    return ImageGrid(_encode_montage(tiles), len(rows), columns)


def render_sample_grid(groups: list[Pixels]) -> ImageGrid:
    """Render one row for each group of generated images."""
    columns = min(MAX_COLUMNS, *map(len, groups))
    tiles = np.array([[_resize_tile(image) for image in group[:columns]] for group in groups[:MAX_ROWS]])
    return ImageGrid(_encode_montage(tiles), len(tiles), columns)


def _draw_frame(tile: Pixels) -> None:
    tile[:FRAME] = tile[-FRAME:] = tile[:, :FRAME] = tile[:, -FRAME:] = FRAME_RED


def _resize_tile(image: Pixels) -> Pixels:
    """Resize by repeating or skipping pixels, because interpolation would hide the noise."""
    side = max(image.shape[:2])
    repeat_count = math.ceil(MIN_TILE_SIDE / side)
    step = math.ceil(side / MAX_TILE_SIDE)
    return image[::step, ::step].repeat(repeat_count, axis=0).repeat(repeat_count, axis=1)


def _encode_montage(tiles: Pixels) -> bytes:
    from PIL import Image
    from skimage.util import montage  # It is slow to import, and the API must start quickly.

    rows, columns, *shape = tiles.shape
    fill = [GAP_GRAY] * shape[-1]
    grid = montage(tiles.reshape(-1, *shape), fill, grid_shape=(rows, columns), padding_width=GAP, channel_axis=-1)
    file = io.BytesIO()
    Image.fromarray(grid[..., 0] if shape[-1] == 1 else grid).save(file, "PNG", compress_level=3)
    return file.getvalue()
