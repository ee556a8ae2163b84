"""Differences in model files of format 1 (releases 0.1.0 and 0.2.0).

Their cards need no conversion: every field that format 2 added has a default.
"""

from cilcore.jsontypes import Json


def has_implicit_backbone(network: str | Json) -> bool:
    """Return whether a card's `network` needs pretrained weights even if the card names no `backbone`.

    Format 1 has no such field, and omitted the weights of a frozen pretrained network only.
    """
    if not isinstance(network, dict):
        return False
    return network["kind"] == "timm" and network.get("frozen") is True and bool(network["pretrained"])


def requires_stored_precision(format_version: int) -> bool:
    """Return whether the model must predict in its training precision, even on a device that emulates it."""
    return format_version == 1
