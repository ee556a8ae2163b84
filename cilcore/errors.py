"""Exceptions with user-facing messages."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager


class CilError(Exception):
    """Base class. The CLI prints the message on one line, without a traceback."""


class InvalidInput(CilError):
    """A validation error. The API responds with status 422 and lists this error and `others`.

    Args:
        field: Path of the invalid field, or name of the invalid file. May be empty.
        cause: Error message, without the field.
        others: Further errors detected in the same input.
    """

    def __init__(self, field: str, cause: str, others: Sequence[InvalidInput] = ()) -> None:
        super().__init__(f"{field}: {cause}" if field else cause)
        self.field = field
        self.cause = cause
        self.others = list(others)

    def __reduce__(self) -> tuple[type[InvalidInput], tuple[object, ...]]:
        return InvalidInput, (self.field, self.cause, self.others)


class UntrainableValues(CilError):
    """A recipe's values make every attempt at a stage fail, so a search ranks the trial last.

    A job store records only the error message, so the message starts with `MARKER`.
    """

    MARKER = "untrainable values: "

    def __str__(self) -> str:
        return self.MARKER + super().__str__()


class ErrorCollector:
    """Collects the first error of each field, to report independent validation errors together."""

    MAX_ERROR_COUNT = 20

    def __init__(self) -> None:
        self._errors_by_field: dict[str, InvalidInput] = {}

    def add_error(self, field: str, message: str) -> None:
        """Record an error, and raise once `MAX_ERROR_COUNT` errors are recorded."""
        self._errors_by_field.setdefault(field, InvalidInput(field, message))
        if len(self._errors_by_field) == self.MAX_ERROR_COUNT:
            self.raise_if_any()

    @contextmanager
    def collect_errors(self, map_field: Callable[[str], str] = str) -> Iterator[None]:
        """Catch and record `InvalidInput`. `map_field` converts its field to the path in the user's input."""
        try:
            yield
        except InvalidInput as raised_error:
            for error in (raised_error, *raised_error.others):
                self.add_error(map_field(error.field), error.cause)

    def raise_if_any(self) -> None:
        """Raise the first recorded error as `InvalidInput`, with the remaining errors in `others`."""
        if self._errors_by_field:
            first, *others = self._errors_by_field.values()
            raise InvalidInput(first.field, first.cause, others) from None


class NotFound(CilError):
    """The requested resource does not exist. The API responds with status 404."""


class Conflict(CilError):
    """The request conflicts with the stored state. The API responds with status 409."""
