"""Settings from environment variables. Uses only the standard library, to keep the startup of `cil` fast."""

import math
import os
import stat
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from cilcore.errors import InvalidInput


@dataclass(frozen=True)
class Settings:
    home: Path
    # The URLs may contain passwords.
    database_url: str = field(repr=False)
    broker_url: str = field(repr=False)
    artifacts_url: str = field(repr=False)
    lease_seconds: float

    @classmethod
    def from_environment(cls) -> Settings:
        """Read the CIL_* variables. Raise `InvalidInput` with the variable's name as `field` if one is invalid."""
        home = Path(os.environ.get("CIL_HOME") or "~/.cilcore").expanduser().resolve()
        if "?" in str(home) or unquote(str(home)) != str(home):  # The SQLite URL would resolve outside `home`.
            raise InvalidInput("CIL_HOME", f"{home} contains ? or a percent escape; choose another directory")
        return cls(
            home=home,
            database_url=_read_server_url("CIL_DATABASE_URL") or f"sqlite:///{home / 'cilcore.db'}",
            broker_url=_read_server_url("CIL_BROKER_URL") or f"sqla+sqlite:///{home / 'broker.db'}",
            artifacts_url=os.environ.get("CIL_ARTIFACTS_URL") or str(home / "artifacts"),
            lease_seconds=_parse_lease_seconds(os.environ.get("CIL_LEASE_SECONDS") or "30"),
        )

    def make_home(self) -> Path:
        """Create the home directory if necessary, and remove its group and other permissions."""
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        mode = self.home.stat().st_mode
        if mode & stat.S_ISVTX:
            raise InvalidInput("CIL_HOME", f"{self.home} is shared by all users; choose a subdirectory")
        if mode & 0o077:
            with suppress(PermissionError):  # Another user may own a mounted volume.
                self.home.chmod(stat.S_IMODE(mode) & ~0o077)
        return self.home

    @property
    def url_file(self) -> Path:
        """The file in which the API records its URL, for clients on the same machine."""
        return self.home / "url"

    @property
    def token_file(self) -> Path:
        return self.home / "token"


def _read_server_url(name: str) -> str:
    """Return the URL in the variable `name`. Reject an ambiguous URL, whose password could leak into an error."""
    url = os.environ.get(name, "").strip()
    if "sqlite" in url.partition(":")[0]:
        return url
    try:
        parts = urlsplit(url)
        is_valid = parts.port != 0 and url.count("@") == parts.netloc.count("@") <= 1
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InvalidInput(name, "is not a URL; check its port, and percent-encode any of @ / ? # [ ] in its password")
    return url


def _parse_lease_seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 1 <= seconds <= 86_400:
        raise InvalidInput("CIL_LEASE_SECONDS", f"must be a number from 1 to 86400, not {text!r}")
    return seconds
