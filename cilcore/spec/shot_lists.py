"""Read published few-shot index lists into a spec, so that it does not depend on the submitter's files."""

import re
from pathlib import Path
from typing import Any

from cilcore.errors import InvalidInput
from cilcore.spec import limits

FIELD = "scenario.shot_list"


def inline_shot_lists(document: Any, base_directory: Path, field: str = "") -> Any:
    """Return `document` with each `scenario.shot_list` that is a path replaced by the entries that it names."""
    if isinstance(document, dict):
        return {key: inline_shot_lists(value, base_directory, f"{field}.{key}") for key, value in document.items()}
    if field.endswith(f".{FIELD}"):
        return _read_entries(base_directory / Path(document).expanduser()) if isinstance(document, str) else document
    if isinstance(document, list):
        return [inline_shot_lists(item, base_directory, field) for item in document]
    return document


def _read_entries(path: Path) -> list[int | str]:
    """Read one entry per line from a file, or from a directory's `session_N.txt`. Session 1 is the base task."""
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if re.fullmatch(r"session_(?!1\.)\d+\.txt", file.name))
    if not files:
        raise InvalidInput(FIELD, f"{path} has no session_2.txt")
    try:
        if sum(file.stat().st_size for file in files) > limits.MAX_BODY_BYTES:
            raise InvalidInput(FIELD, f"{path} is larger than {limits.MAX_BODY_BYTES:,} bytes")
        lines = [line.strip() for file in files for line in file.read_text(encoding="utf-8-sig").splitlines()]
    except (OSError, UnicodeError) as error:
        raise InvalidInput(FIELD, f"cannot read {path}: {error}") from None
    return [int(line) if re.fullmatch("[0-9]{1,10}", line) else line for line in lines if line]
