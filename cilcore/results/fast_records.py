"""msgspec mirrors of the record models, which validate and serialize an imported bundle several times as fast."""

import dataclasses
import operator
from collections.abc import Callable
from functools import cache, reduce
from types import UnionType
from typing import Annotated, Any, get_args, get_origin

import msgspec
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from cilcore.results.records import ScoreDetails

_CONFUSION_FIELD = ScoreDetails.model_fields["confusion"]
_DIGITS_TO_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_JsonScalar = str | int | float | bool | None
encode_record = msgspec.json.Encoder(enc_hook=lambda model: model.model_dump(mode="json")).encode
"""Serializes a record model or its mirror to the same JSON."""


@cache
def build_record_decoder(model: type[BaseModel]) -> Callable[[bytes], Any]:
    """Return a function that parses JSON into an object with the attributes of `model`.

    It is stricter than `model`, and raises `ValueError` for some JSON that `model` accepts. A `confusion` may stay
    unparsed, as a validated `msgspec.Raw`.
    """
    return msgspec.json.Decoder(_build_mirror_type(model)).decode


def _build_mirror_type(annotation: Any) -> Any:
    origin = get_origin(annotation)
    if annotation is Any:  # Deeper values are left to pydantic, which limits their depth.
        return _JsonScalar | dict[str, _JsonScalar]
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = [_build_mirror_field(name, field) for name, field in annotation.model_fields.items()]
        namespace = {"__post_init__": _validate_confusion} if annotation is ScoreDetails else None
        return msgspec.defstruct(
            annotation.__name__, fields, namespace=namespace, kw_only=True, omit_defaults=True, gc=False
        )
    if origin is Annotated:
        return _apply_constraints(FieldInfo.from_annotation(annotation))
    arguments = tuple(map(_build_mirror_type, get_args(annotation)))
    return (
        annotation if not arguments else reduce(operator.or_, arguments) if origin is UnionType else origin[arguments]
    )


def _validate_confusion(details: Any) -> None:
    """Parse `details.confusion`, a bundle's largest field, unless its JSON is null or compact triples of integers."""
    if (text := bytes(details.confusion)) == b"null":
        return
    separators = text.translate(None, b"0123456789")
    is_compact = separators == b"[%b[,,]]" % (b"[,,]," * (len(separators) // 5 - 1))
    if not is_compact or b"0" * 19 in text.translate(_DIGITS_TO_ZEROS):  # A long integer may be out of range.
        details.confusion = msgspec.json.decode(text, type=_CONFUSION_FIELD.annotation)


def _apply_constraints(field: FieldInfo) -> Any:
    """Translate constraints such as `ge`, which both libraries name alike. Another kind raises `TypeError`."""
    constraints = [msgspec.Meta(**dataclasses.asdict(constraint)) for constraint in field.metadata]
    return (
        Annotated[_build_mirror_type(field.annotation), *constraints]
        if constraints
        else _build_mirror_type(field.annotation)
    )


def _build_mirror_field(name: str, field: FieldInfo) -> tuple[str, Any, Any]:
    """A field with `exclude_if` is omitted at its default. msgspec never omits the result of a custom factory."""
    if field is _CONFUSION_FIELD:
        return name, msgspec.Raw, msgspec.field(default_factory=lambda: msgspec.Raw(b"null"))
    if field.is_required():
        return name, _apply_constraints(field), msgspec.NODEFAULT
    default = field.get_default(call_default_factory=True)
    return (
        name,
        _apply_constraints(field),
        default if field.exclude_if else msgspec.field(default_factory=lambda: default),
    )
