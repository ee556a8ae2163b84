"""Streaming JSON serialization, for documents that do not fit in memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json


@dataclass(frozen=True)
class StreamedObject:
    """A JSON object whose key-value pairs are generated lazily."""

    pairs: Iterable[tuple[str, Any]]


def iter_json_chunks(value: Any) -> Iterator[bytes]:
    """Serialize `value`. An iterator becomes an array with one item per line, and bytes are emitted verbatim."""
    if isinstance(value, StreamedObject):
        yield b"{"
        for number, (name, member) in enumerate(value.pairs):
            yield (b",\n" if number else b"") + to_json(name) + b":"
            yield from iter_json_chunks(member)
        yield b"}"
    elif isinstance(value, Iterator):
        yield b"["
        for number, item in enumerate(value):
            yield b",\n" if number else b"\n"
            yield from iter_json_chunks(item)
        yield b"]"
    else:
        yield value if isinstance(value, bytes) else to_json(value)
