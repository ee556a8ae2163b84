"""Accept names as papers spell them, such as `iCaRL` and `BiC-AN`."""

from collections import defaultdict
from typing import Any

from cilcore.spec.catalog import Catalog
from cilcore.spec.composed_methods import load_composed_methods
from cilcore.spec.fields import normalize_name
from cilcore.spec.resolution import layers


def normalize_names(document: Any, catalog: Catalog) -> Any:
    """Return `document` with the registered name of every method, preset and component, also in arms and grids."""
    names_by_field = defaultdict(list, method=list(load_composed_methods()), preset=list(layers.load_presets()))
    for role, kind in catalog.entries:
        names_by_field[{"augmentation": "augment", "metric": "metrics"}.get(role, role)].append(kind)

    def normalize_value(value: Any, field: str) -> Any:
        if isinstance(value, dict):
            return {key: normalize_value(item, f"{field}.{key}") for key, item in value.items()}
        if isinstance(value, list):
            return [normalize_value(item, field) for item in value]
        role = field.removesuffix(".kind").rpartition(".")[2]
        return normalize_name(value, names_by_field.get(role, ())) if isinstance(value, str) else value

    return normalize_value(document, "")
