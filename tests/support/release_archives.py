"""The homes, run directories, bundles and models that earlier releases stored. Never record an archive again."""

import json
import tarfile
from pathlib import Path

ARCHIVE_DIRECTORY = Path(__file__).parents[1] / "upgrades" / "archives"
ARCHIVES = sorted(path.name for path in ARCHIVE_DIRECTORY.glob("*.tar.xz"))
FULL_ARCHIVES = [name for name in ARCHIVES if name not in ("0.1.0.tar.xz", "0.2.0.tar.xz")]
"""The archives that also hold several studies, several models and an unfinished study."""


def extract_archive(name, directory):
    """Extract the archive `name` into `directory`, and return the results that its release recorded."""
    with tarfile.open(ARCHIVE_DIRECTORY / name) as archive:
        archive.extractall(directory, filter="data")
    return json.loads((directory / "expected.json").read_text())
