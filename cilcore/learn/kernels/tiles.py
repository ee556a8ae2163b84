"""Tile sizes of the kernels, keyed by a layer's input channels and stride. Tuned on an H100 at batch size 128."""

from typing import NamedTuple


class Tile(NamedTuple):
    GROUP: int
    ROWS: int
    TERMS: int
    num_warps: int
    num_stages: int


STEM = 0, 1
FORWARD = {
    STEM: Tile(2, 128, 16, 4, 3),
    (16, 1): Tile(2, 256, 32, 8, 3),
    (16, 2): Tile(1, 128, 32, 4, 1),
    (32, 1): Tile(2, 256, 32, 8, 3),
    (32, 2): Tile(1, 128, 32, 4, 3),
    (64, 1): Tile(1, 128, 64, 4, 4),
}
INPUT_GRADIENT = {
    (16, 1): Tile(2, 128, 64, 4, 1),
    (16, 2): Tile(1, 128, 32, 4, 1),
    (32, 1): Tile(2, 128, 32, 4, 3),
    (32, 2): Tile(1, 128, 64, 4, 3),
    (64, 1): Tile(1, 128, 64, 4, 3),
}
WEIGHT_GRADIENT = {
    STEM: (Tile(1, 128, 32, 4, 3), 8),
    (16, 1): (Tile(2, 128, 64, 4, 3), 16),
    (16, 2): (Tile(1, 64, 64, 4, 3), 16),
    (32, 1): (Tile(2, 64, 64, 4, 4), 16),
    (32, 2): (Tile(1, 64, 64, 4, 3), 8),
    (64, 1): (Tile(1, 64, 64, 4, 4), 16),
}
"""Each tile with the number of steps per program."""
NORM_VALUES_PER_PROGRAM = 4096
