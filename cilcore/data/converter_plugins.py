"""Converter plug-ins. They run in the process of `cil` or of the Python client, and never in the API or a worker."""

import runpy
from pathlib import Path

from cilcore.data.readers.manifest import Converter, Manifest, Row
from cilcore.data.readers.source import Source
from cilcore.errors import InvalidInput

__all__ = ["Manifest", "Row", "Source", "load_converter"]


def load_converter(file: Path) -> Converter:
    """Execute a plug-in file.

    Args:
        file: Python file that defines `convert(source: Source) -> Manifest | None`. The function returns None for a
            source that does not have the signature of its format, and the built-in converters then apply.

    Returns:
        The plug-in's `convert` function.

    Raises:
        InvalidInput: `file` does not exist or does not define `convert`.
    """
    convert = runpy.run_path(str(file)).get("convert") if file.is_file() else None
    if not callable(convert):
        raise InvalidInput("converter", f"{file} is not a Python file that defines convert(source)")
    return convert
