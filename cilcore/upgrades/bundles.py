"""Read a bundle of format 1 (releases 0.1.0 and 0.2.0), which is one JSON document, as the members of format 2."""

from collections.abc import Iterator
from typing import IO, Any

import ijson
from pydantic_core import to_json

from cilcore.jsontypes import Json
from cilcore.upgrades.study_conditions import upgrade_study

_HEADER_FIELDS = ("format", "spec", "provenance", "extended", "failed")


def read_header(file: IO[bytes]) -> Json:
    """Return the bundle without its runs and stages, still in format 1."""
    header = {field: next(_iter_values(file, field), None) for field in _HEADER_FIELDS}
    return {field: value for field, value in header.items() if value is not None}


def upgrade_header(header: Json) -> Json:
    return header | upgrade_study(header) | {"format": 2}


def split_runs(file: IO[bytes], scores_file: IO[bytes]) -> list[Json]:
    """Return the runs without their scores, and write each run's scores to `scores_file` as one line of JSON."""
    runs = []
    for run in _iter_values(file, "runs.item"):
        scores_file.write(to_json({"tasks": run.pop("scores", None) if isinstance(run, dict) else None}) + b"\n")
        runs.append(run)
    return runs


def iter_stages(file: IO[bytes]) -> Iterator[Json]:
    return ({"key": key, "tasks": tasks} for key, tasks in _iter_values(file, "stages", ijson.kvitems))


def _iter_values(file: IO[bytes], prefix: str, parse: Any = ijson.items) -> Iterator[Any]:
    file.seek(0)
    yield from parse(file, prefix, use_float=True)
