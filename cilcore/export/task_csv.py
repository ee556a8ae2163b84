"""The CSV export with one row per task. A large study has millions, so cells are copied from the stored JSON text."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import batched, repeat
from operator import attrgetter
from typing import Any

import msgspec

from cilcore.export.csv_tables import RUN_FIELDS, TASK_FIELDS, format_line, join_cells
from cilcore.results.records import ScoreSummary
from cilcore.stats.results_reader import ResultsReader

BATCH_RUN_COUNT = 45
_SCORE_FIELDS = (*(field for field in TASK_FIELDS if field in ScoreSummary.model_fields), "corrector_bytes")
_SUMMARY_FIELDS = tuple(field for field in TASK_FIELDS if field not in _SCORE_FIELDS)


def _build_decoder(fields: Sequence[str]) -> msgspec.json.Decoder[dict[int, Any]]:
    """Return a decoder of tasks by index that leaves `fields` unparsed. Older records lack some of them."""
    task: Any = msgspec.defstruct("Task", [(field, msgspec.Raw, msgspec.Raw(b"null")) for field in fields], gc=False)
    return msgspec.json.Decoder(dict[int, task])


_SUMMARY_DECODER = _build_decoder(_SUMMARY_FIELDS)
_SCORE_DECODER = _build_decoder(_SCORE_FIELDS)


def iter_task_chunks(reader: ResultsReader, arm_indices: Sequence[int]) -> Iterator[bytes]:
    """Yield a header and one row per scored task of each run. Lists are encoded as JSON."""
    yield format_line((*RUN_FIELDS, *TASK_FIELDS, "evaluate_on")).encode()
    last_cells = repeat(f"{reader.spec['evaluate_on']}\r\n".encode())
    for batch in batched(reader.read_task_json(arm_indices), BATCH_RUN_COUNT, strict=False):
        run_cells: list[bytes] = []
        scores = []
        summaries: list[Any] = []
        summary_indices: list[int] = []
        first_indices: dict[str, int] = {}  # The runs of a trajectory share its summaries, which are formatted once.
        for run, summaries_json, scores_json in batch:
            if summaries_json not in first_indices:
                first_indices[summaries_json] = len(summaries)
                summaries += _decode_tasks(_SUMMARY_DECODER, summaries_json)
            scores += (run_scores := _decode_tasks(_SCORE_DECODER, scores_json))
            summary_indices += range(start := first_indices[summaries_json], start + len(run_scores))
            run_cells += [join_cells(run, RUN_FIELDS).encode()] * len(run_scores)
        if not scores:
            continue
        columns: dict[str, Iterable[bytes]] = {field: _format_column(scores, field) for field in _SCORE_FIELDS}
        for field in _SUMMARY_FIELDS:
            columns[field] = map(_format_column(summaries, field).__getitem__, summary_indices)
        columns["memory_bytes"] = [
            b"%d" % (int(memory) + int(corrector)) if corrector not in (b"0", b"") else memory
            for memory, corrector in zip(columns["memory_bytes"], columns["corrector_bytes"], strict=True)
        ]
        rows = zip(run_cells, *(columns[field] for field in TASK_FIELDS), last_cells, strict=False)
        yield b"".join(map(b",".join, rows))


def _decode_tasks(decoder: msgspec.json.Decoder[dict[int, Any]], tasks_json: str) -> list[Any]:
    tasks = decoder.decode(tasks_json)
    return list(map(tasks.__getitem__, sorted(tasks)))


def _format_column(tasks: Sequence[Any], field: str) -> list[bytes]:
    """Return the cells of `field`, with lists quoted and null empty. Stored JSON has no line breaks."""
    if field == "domain":
        return [_format_text_cell(bytes(task.domain)) for task in tasks]
    lines = b"\n".join(map(attrgetter(field), tasks))
    if lines.startswith(b"["):
        return (b'"%b"' % lines.replace(b'"', b'""').replace(b"\n", b'"\n"')).split(b"\n")
    return lines.replace(b"null", b"").split(b"\n")


@lru_cache(maxsize=1024)
def _format_text_cell(text_json: bytes) -> bytes:
    text = msgspec.json.decode(text_json)
    return join_cells({"text": text}, ["text"]).encode() if text else b""
