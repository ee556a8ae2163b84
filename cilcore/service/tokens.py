"""The service token: read from `CIL_TOKEN`, or generated in `CIL_HOME` at the first start."""

import hmac
import os
import secrets
import tempfile
from contextlib import suppress

from cilcore.errors import InvalidInput
from cilcore.settings import Settings


def find_token(settings: Settings) -> str | None:
    source = "CIL_TOKEN"
    token = os.environ.get("CIL_TOKEN", "").strip()
    if not token and settings.token_file.exists():
        source = str(settings.token_file)
        token = os.fsdecode(settings.token_file.read_bytes()).strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidInput(source, "should be printable ASCII")
    return token or None


def ensure_token(settings: Settings) -> str:
    if find_token(settings) is None:
        # A temporary file has mode 600, and the hard link succeeds for only one of two racing processes.
        with tempfile.NamedTemporaryFile("w", dir=settings.make_home()) as temporary_file, suppress(FileExistsError):
            print(secrets.token_hex(24), file=temporary_file, flush=True)
            os.link(temporary_file.name, settings.token_file)
    if (token := find_token(settings)) is None:
        raise InvalidInput(str(settings.token_file), "is empty; delete it to get a new token")
    with suppress(OSError):  # A restored copy may have lost its mode. A mounted secret may be read-only.
        settings.token_file.chmod(0o600)
    return token


def derive_read_only_token(token: str) -> str:
    """Derive the read-only token, so that all API processes agree on it and changing `token` revokes it."""
    return "read-" + hmac.digest(token.encode(), b"read-only", "sha256").hex()[:48]
