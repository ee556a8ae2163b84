"""Pairing of the runs of one condition by cell, which is a (class order, seed) combination."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from cilcore.stats.inference.units import compute_ratio
from cilcore.stats.observations import Floats, Ints, Mask, Observations


@dataclass(frozen=True)
class SharedCells:
    """The cells in which both arms of at least one tested pair have a result."""

    table: Floats  # Shape (arms, cells), with NaN for missing values. The cells of one unit are adjacent.
    units: Ints
    unit_starts: Ints
    used: Mask  # Marks the runs that are in `table`.

    @classmethod
    def from_observations(cls, observations: Observations, reference: int | None = None) -> Self:
        present = observations.usable
        _, cell = np.unique(observations.cell, return_inverse=True)
        shared = np.bincount(cell, present) > 1
        if reference is not None:
            shared &= np.bincount(cell, present & (observations.arm == reference)) > 0
        used = present & shared[cell]
        column = (np.cumsum(shared) - 1)[cell[used]]
        table = np.full((len(observations.arms), np.count_nonzero(shared)), np.nan)
        table[observations.arm[used], column] = observations.value[used]
        unit = np.empty(table.shape[1], np.intp)
        unit[column] = observations.units.codes[used]
        distinct, starts = np.unique(unit, return_index=True)
        return cls(table, distinct, starts, used)

    @property
    def has_gaps(self) -> bool:
        missing = np.isnan(self.table)
        return bool(missing[~missing.all(axis=1)].any())

    def compute_differences(self, first: Ints, second: Ints) -> Floats:
        """Return the mean of `second` minus `first` over the cells that both arms have, with shape (pairs, units)."""
        result = np.empty((len(first), len(self.units)))
        for arm in np.unique(first):  # Iterate over arms to limit peak memory.
            by_cell = self.table[second[first == arm]] - self.table[arm]
            is_paired = ~np.isnan(by_cell)
            totals = np.add.reduceat(np.where(is_paired, by_cell, 0), self.unit_starts, axis=1)
            result[first == arm] = compute_ratio(
                totals, np.add.reduceat(is_paired, self.unit_starts, axis=1, dtype=np.intp)
            )
        return result
