"""Installation hints for missing optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager

from cilcore.errors import CilError


def format_install_hint(extra: str) -> str:
    return f"run `pip install 'cilcore[{extra}]'`"


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert `ModuleNotFoundError` to a `CilError` with the command that installs `extra`. Also a decorator."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise CilError(f"{error.name} is not installed; {format_install_hint(extra)}") from error
