"""References to backbone weights in a spec. Submission pins each one to its content, as `NAME@HASH`."""

import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

from cilcore.errors import InvalidInput

NAME_PATTERN = "[A-Za-z0-9][A-Za-z0-9._-]{0,99}"
HASH_PATTERN = "[0-9a-f]{32}"
PinnedWeights = Annotated[str, Field(pattern=f"^{NAME_PATTERN}@{HASH_PATTERN}$")]
WeightsResolver = Callable[[str], str]
"""Converts the value of `network.weights` to `NAME@HASH`, or raises `InvalidInput`."""


def get_weights_hash(reference: str | None) -> str | None:
    return reference and reference.rpartition("@")[2]


def remove_weights_hashes(text: str) -> str:
    return re.sub(f"@{HASH_PATTERN}", "", text)


def reject_weights(reference: str) -> str:
    raise InvalidInput("network.weights", "no weights are stored here")


def pin_weights(document: Any, resolve: WeightsResolver, default_kind: str | None, field: str = "") -> Any:
    """Return `document` with every `network.weights` of a timm network pinned, also in arms, grids and searches.

    `default_kind` is the assumed kind of a network whose mapping has none.
    """
    if isinstance(document, dict):
        kind = document.get("kind", default_kind) if field.endswith(".network") else default_kind
        return {key: pin_weights(value, resolve, kind, f"{field}.{key}") for key, value in document.items()}
    if isinstance(document, list):
        return [pin_weights(item, resolve, default_kind, field) for item in document]
    is_reference = isinstance(document, str) and field.endswith(".network.weights") and default_kind == "timm"
    return resolve(document) if is_reference else document
