"""Size limits for dataset sources. Keep them in sync with docs/datasets.md."""

import shutil
from pathlib import Path

from cilcore.errors import InvalidInput

MIB = 2**20
GIB = 2**30
CHUNK_BYTES = 2**16

MAX_BYTES = 64 * GIB
MAX_DECODED_BYTES = 256 * GIB
MAX_ENTRIES = 2_000_000
MAX_FILE_BYTES = 256 * MIB
MAX_YAML_BYTES = 16 * MIB
MAX_PIXELS = 80_000_000
MAX_DOMAIN_CLASS_PAIRS = 1_000_000
MAX_EXPANSION = 200
MIN_EXPANSION_LIMIT_BYTES = GIB
SIZES = range(8, 1025)


def check_expansion(archive_bytes: int, expanded_bytes: int) -> None:
    limit = min(MAX_BYTES, max(MIN_EXPANSION_LIMIT_BYTES, MAX_EXPANSION * archive_bytes))
    if expanded_bytes > limit:
        raise InvalidInput("dataset", f"the file expands past {limit / GIB:.1f} GiB, the limit for one of its size")


def check_entries(count: int) -> None:
    if count > MAX_ENTRIES:
        raise InvalidInput("dataset", f"exceeds the limit of {MAX_ENTRIES:,} images or files")


def check_domain_count(domain_count: int, class_count: int) -> None:
    if domain_count * class_count > MAX_DOMAIN_CLASS_PAIRS:
        message = f"{domain_count:,} domains of {class_count:,} classes exceed the limit"
        raise InvalidInput("dataset", f"{message} of {MAX_DOMAIN_CLASS_PAIRS:,} pairs of domain and class")


def check_pixels(name: str, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise InvalidInput(name, f"{width} x {height} pixels is over the limit of {MAX_PIXELS:,} for one image")


def check_decoded_bytes(required_bytes: int, target: Path) -> None:
    free_bytes = shutil.disk_usage(target).free
    for limit_bytes, limit_name in ((MAX_DECODED_BYTES, "the limit"), (free_bytes, "the free disk space")):
        if required_bytes > limit_bytes:
            raise InvalidInput(
                "size",
                f"the images require {required_bytes / GIB:.1f} GiB, but {limit_name} is {limit_bytes / GIB:.1f} GiB; "
                "use a smaller size",
            )
