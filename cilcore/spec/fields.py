"""Field types of the spec's models, and the translation of validation errors into `InvalidInput`."""

import difflib
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from cilcore.errors import ErrorCollector
from cilcore.spec import limits


def suggest_name(name: object, valid_names: Iterable[str]) -> str:
    """Return a hint for an unknown `name`: the closest of `valid_names`, or the list of all of them."""
    candidates = sorted(valid_names)
    if nearest := difflib.get_close_matches(str(name)[:100].lower(), candidates, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(candidates)}" if candidates else "there are none"


def normalize_name(name: str, valid_names: Iterable[str]) -> str:
    """Return the unique valid name that differs from `name` only in spelling (`BiC-AN`, `DER++`), or else `name`."""
    candidates = frozenset(valid_names)
    matches = (
        []
        if name in candidates or not candidates
        else _index_by_spelling_key(candidates).get(_get_spelling_key(name), [])
    )
    return matches[0] if len(matches) == 1 else name


@lru_cache(maxsize=32)
def _index_by_spelling_key(names: frozenset[str]) -> dict[str, list[str]]:
    index: dict[str, list[str]] = {}
    for name in names:
        index.setdefault(_get_spelling_key(name), []).append(name)
    return index


def _get_spelling_key(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower().replace("+", "p")))


def normalize_numbers(value: Any) -> Any:
    """Convert whole floats to integers, so that 2e3 is a valid count, and 2 and 2.0 give the same stage key."""
    if isinstance(value, list):
        return [normalize_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _validate_printable(name: str) -> str:
    if not name.strip() or any(unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp") for character in name):
        raise ValueError("must be one line of printable text")
    return name


Name = Annotated[
    str, Field(max_length=limits.MAX_NAME_LENGTH, coerce_numbers_to_str=True), AfterValidator(_validate_printable)
]
Count = Annotated[int, Field(strict=True, ge=1, le=limits.MAX_INTEGER)]
Index = Annotated[int, Field(strict=True, ge=0, le=limits.MAX_INTEGER)]
Real = Annotated[float, Field(strict=True)]
Flag = Annotated[bool, Field(strict=True)]


def omit_from_key_if(value: Any) -> Any:
    """Mark a field or option to be omitted from stage keys while it equals `value`, so that adding it changes no key.

    Write `Annotated[bool, omit_from_key_if(False)] = False`.

    Args:
        value: The JSON value that reproduces the behavior without the field. It must also be the default, since stored
            specs that lack the field are read with the default.
    """
    return Field(json_schema_extra={OMIT_FROM_KEY_KEYWORD: value})


OMIT_FROM_KEY_KEYWORD = "as_before"
"""The JSON Schema keyword of `omit_from_key_if`. It is stored in provenance, so it must not change."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _normalize_fields(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        for field in value:
            if field not in cls.model_fields and cls.model_config["extra"] == "forbid":
                context = {"field": str(field)[:100], "advice": cls._get_unknown_field_hint(field)}
                raise PydanticCustomError("unknown_field", "unknown field; {advice}", context)
        return {
            field: field_value if field == "name" else normalize_numbers(field_value)
            for field, field_value in value.items()
        }

    @classmethod
    def _get_unknown_field_hint(cls, field: object) -> str:
        section, dot, _ = str(field).partition(".")
        if dot and section in cls.model_fields:
            return f"nest it under `{section}:`; only a grid takes dotted paths"
        return suggest_name(field, cls.model_fields)


_MESSAGES_BY_ERROR_TYPE = {
    "model_type": "should be a mapping of fields",
    "dict_type": "should be a mapping of fields",
    "bool_type": "should be true or false",
}


def parse_model[Model: BaseModel](model: type[Model], document: Any, field_prefix: str = "") -> Model:
    """Validate `document` as `model`.

    Args:
        model: The pydantic model.
        document: Plain JSON data.
        field_prefix: Dotted path to prepend to the field of each error.

    Raises:
        InvalidInput: The first error, with a dotted field. Further errors are attached to it.
    """
    try:
        return model.model_validate(document)
    except ValidationError as validation_error:
        errors = validation_error.errors()[:200]
        collector = ErrorCollector()
        paths = [_get_error_path(error, document) for error in errors]
        for path in paths:
            # A union reports one error per member. The deepest one comes from the member that the user intended.
            nested_errors = (pair for pair in zip(errors, paths, strict=True) if pair[1][: len(path)] == path)
            error, deepest_path = max(nested_errors, key=lambda pair: len(pair[0]["loc"]))
            collector.add_error(".".join(filter(None, [field_prefix, *deepest_path])) or "body", _format_error(error))
        collector.raise_if_any()
        raise


def _get_error_path(error: ErrorDetails, document: Any) -> list[str]:
    path = _filter_location(document, error["loc"])
    if error["type"] == "unknown_field":
        return [*path, error["ctx"]["field"]]
    return [*path, str(error["loc"][-1])] if error["type"] == "missing" else path


def _format_error(error: ErrorDetails) -> str:
    message = (
        _MESSAGES_BY_ERROR_TYPE.get(error["type"], error["msg"]).removeprefix("Value error, ").removeprefix("Input ")
    )
    if not error["type"].endswith(("_type", "literal_error", "pattern_mismatch")):
        return message
    match error["input"]:
        case None:
            return f"{message}, but is empty"
        case str(text):
            return f"{message}, not the text {text[:40]!r}"
        case list():
            return f"{message}, not a list"
        case dict():
            return f"{message}, not a mapping"
        case other:
            return f"{message}, not {other!r:.40}"


def _filter_location(document: Any, location: tuple[int | str, ...]) -> list[str]:
    """Return the parts of a pydantic `location` that exist in `document`. The other parts name union members."""
    path = []
    for part in location:
        if (isinstance(document, dict) and part in document) or (isinstance(document, list) and isinstance(part, int)):
            document = document[part]  # type: ignore[index]
            path.append(str(part))
    return path
