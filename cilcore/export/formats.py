"""Export formats and file names. Has few imports, to keep the startup of `cil` fast."""

import re
from pathlib import Path
from typing import Literal, NamedTuple, cast, get_args

from cilcore.errors import InvalidInput

Format = Literal[
    "csv", "tasks-csv", "scalars-csv", "json", "markdown", "latex", "methods", "bibtex", "svg", "pdf", "paper", "bundle"
]
Figure = Literal["curves", "storage", "compute", "intervals", "tukey"]
Tracker = Literal["tensorboard", "mlflow", "wandb"]
"""A format that is a directory. The client writes it, with the extra of the same name."""
TRACKERS: tuple[Tracker, ...] = get_args(Tracker)
Columns = Literal[1, 2]
"""The number of text columns of the paper that a table or figure is for."""


class FileType(NamedTuple):
    suffix: str
    media_type: str
    is_text: bool = True
    """Whether the content is readable in a terminal."""


FILE_TYPES: dict[Format, FileType] = {
    "csv": FileType(".csv", "text/csv"),
    "tasks-csv": FileType(".tasks.csv", "text/csv"),
    "scalars-csv": FileType(".scalars.csv", "text/csv"),
    "json": FileType(".json", "application/json"),
    "markdown": FileType(".md", "text/markdown"),
    "latex": FileType(".tex", "application/x-tex"),
    "methods": FileType(".methods.tex", "application/x-tex"),
    "bibtex": FileType(".bib", "text/x-bibtex"),
    "svg": FileType(".svg", "image/svg+xml", is_text=False),
    "pdf": FileType(".pdf", "application/pdf", is_text=False),
    "paper": FileType(".paper.zip", "application/zip", is_text=False),
    "bundle": FileType(".bundle.zip", "application/zip", is_text=False),
}


def choose_format(requested_format: str | None, target: Path | None) -> Format:
    """Return `requested_format`, else the format with the longest suffix that matches `target`, else "csv"."""
    if requested_format is not None:
        if requested_format not in FILE_TYPES:
            choices = ", ".join([*FILE_TYPES, *TRACKERS])
            raise InvalidInput("format", f"{requested_format!r} is unknown; choose from {choices}")
        return cast(Format, requested_format)
    if target is None or not target.suffix or target.is_dir():
        return "csv"
    if target.name.lower().endswith(".bundle.json"):
        raise InvalidInput("format", f"the suffix of a bundle is .bundle.zip, but the file is named {target.name}")
    matches = [name for name, file_type in FILE_TYPES.items() if f".{target.name.lower()}".endswith(file_type.suffix)]
    if not matches:
        raise InvalidInput("format", f"no format ends in {target.suffix}; choose from {', '.join(FILE_TYPES)}")
    return max(matches, key=lambda name: len(FILE_TYPES[name].suffix))


def build_file_name(title: str, file_format: Format, figure: Figure) -> str:
    """Return a name that is safe in HTTP headers, shells and paths: its stem has only letters, digits and hyphens."""
    stem = "-".join(re.findall("[A-Za-z0-9]+", title))[-80:].lstrip("-") or "results"
    return stem + (f"-{figure}" if file_format in ("svg", "pdf") else "") + FILE_TYPES[file_format].suffix
