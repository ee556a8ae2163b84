"""Reads .mat files. Runs in a child process, because SciPy's reader can crash on a corrupt file."""

import json
from pathlib import Path
from typing import Any

import numpy as np


def convert_matlab_to_json(path: Path) -> str:
    return json.dumps(_read_records(path), default=lambda cell: cell.item() if isinstance(cell, np.generic) else None)


def _read_records(path: Path) -> list[dict[str, Any]]:
    """Return the longest struct array, or else the rows of the columns as long as the longest string column."""
    from scipy.io import loadmat

    columns = {key: value for key, value in loadmat(path, simplify_cells=True).items() if not key.startswith("__")}
    if structs := [value for value in columns.values() if isinstance(value, list) and isinstance(value[0], dict)]:
        return max(structs, key=len)
    columns = {key: value for key, value in columns.items() if isinstance(value, np.ndarray) and value.ndim == 1}
    count = max((len(value) for value in columns.values() if value.dtype.kind in "OU"), default=0)
    return [{key: value[row] for key, value in columns.items() if len(value) == count} for row in range(count)]
