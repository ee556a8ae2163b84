"""The type alias for JSON objects in API payloads and stored documents."""

from typing import Any

Json = dict[str, Any]
