"""Built-in methods that only combine components, and therefore have no class."""

from functools import cache
from importlib.resources import files

from pydantic import BaseModel

from cilcore.jsontypes import Json
from cilcore.spec.files import parse_document


class MethodDefaults(BaseModel):
    """The defaults that a method adds to a spec."""

    summary: str = ""
    overrides: Json = {}
    """The spec fields that the method sets."""
    noisy_overrides: Json = {}
    """The fields that it also sets if training draws Gaussian noise for every image, and evaluation does not."""
    network_defaults: Json = {}
    search: Json = {}
    """The space of `search: default`, by dotted field: `{low, high, log}`, or a list of values."""


@cache
def load_composed_methods() -> dict[str, MethodDefaults]:
    """Return the composed methods by name.

    Stored studies distinguish composed methods from classes by name, so a name must never move from here to a class.
    """
    text = files("cilcore.spec").joinpath("methods.yaml").read_text(encoding="utf-8")
    return {name: MethodDefaults.model_validate(method) for name, method in parse_document(text, "methods").items()}
