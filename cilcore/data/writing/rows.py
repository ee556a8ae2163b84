"""An .npy image file that is filled, sorted and split in place, without a second copy of the dataset."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np


class RowFile:
    """Uses file writes and no memory map, so memory use is constant and a full disk does not cause SIGBUS."""

    def __init__(self, file: BinaryIO, row_count: int, shape: tuple[int, ...]) -> None:
        self._file = file
        self._row_count = row_count
        self._shape = shape
        self._row_bytes = math.prod(shape)
        _write_header(file, row_count, shape)
        self._start = file.tell()

    def write(self, index: int, row: bytes) -> None:
        self._seek_row(index)
        self._file.write(row)

    def reorder_rows(self, order: Sequence[int]) -> None:
        """Permute the rows in place, moving row `order[i]` to row i."""
        sources = list(order)
        for first in range(self._row_count):
            if sources[first] == first:
                continue
            displaced = self._read_row(first)
            index = first
            while (source := sources[index]) != first:
                self.write(index, self._read_row(source))
                sources[index] = index
                index = source
            self.write(index, displaced)
            sources[index] = index

    def move_tail(self, head_row_count: int, path: Path) -> None:
        """Move the rows after the first `head_row_count` to a new .npy file at `path`."""
        with path.open("wb") as tail:
            _write_header(tail, self._row_count - head_row_count, self._shape)
            self._seek_row(head_row_count)
            shutil.copyfileobj(self._file, tail)
        self.truncate_rows(head_row_count)

    def truncate_rows(self, head_row_count: int) -> None:
        self._seek_row(head_row_count)
        self._file.truncate()
        # NumPy pads a header so that its length does not depend on the first dimension.
        self._file.seek(0)
        _write_header(self._file, head_row_count, self._shape)
        self._row_count = head_row_count

    def _read_row(self, index: int) -> bytes:
        self._seek_row(index)
        return self._file.read(self._row_bytes)

    def _seek_row(self, index: int) -> None:
        self._file.seek(self._start + index * self._row_bytes)


def _write_header(file: BinaryIO, row_count: int, shape: tuple[int, ...]) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": (row_count, *shape)})
