"""Compute stage keys: cache keys that hash everything that affects a stage's results, and nothing else.

`planner` combines these hashes with the class order, the seed and the parents' keys.
"""

import hashlib
import json
from typing import Any

from pydantic import BaseModel

from cilcore.jsontypes import Json
from cilcore.spec.catalog import Catalog, Role, get_components
from cilcore.spec.fields import OMIT_FROM_KEY_KEYWORD
from cilcore.spec.recipe import ComponentConfig, Recipe
from cilcore.spec.weights import get_weights_hash

_ENCODER = json.JSONEncoder(sort_keys=True)


def compute_digest(*parts: Any) -> str:
    return hashlib.blake2b(_ENCODER.encode(parts).encode(), digest_size=16).hexdigest()


def compute_config_cache_key(config: BaseModel, recipe: Recipe, catalog: Catalog) -> str:
    """Hash a stage's `config`, leaving out the fields and options that are at their `omit_from_key_if` value."""
    roles = {id(component): role for role, component in get_components(recipe).values()}

    def serialize_model(model: BaseModel) -> Any:
        if isinstance(model, ComponentConfig):
            return _serialize_component(roles[id(model)], model, catalog)
        fields = model.model_dump(mode="json")
        for name, field in type(model).model_fields.items():
            if isinstance(value := getattr(model, name), BaseModel):
                fields[name] = serialize_model(value)
            if _is_omitted_from_key(field.json_schema_extra, fields.get(name)):
                fields.pop(name, None)
        return fields

    return compute_digest(serialize_model(config))


def compute_scoring_cache_key(recipe: Recipe, catalog: Catalog) -> str:
    """Hash the settings that evaluate a trajectory: the corrector, `metrics`, `prediction` and `memory.bytes`.

    Every run stores the metrics that are part of the engine, so they are omitted.
    """
    components: list[tuple[Role, ComponentConfig]] = [
        ("corrector", recipe.corrector),
        *(("metric", metric) for metric in recipe.metrics if not catalog.get_entry("metric", metric).part_of_engine),
    ]
    parts = [
        part for pair in components for part in (_serialize_component(*pair, catalog), catalog.get_entry(*pair).tag)
    ]
    settings = recipe.prediction and recipe.prediction.model_dump(), recipe.max_bytes
    return compute_digest(*parts, *filter(None, settings))[:16]


def _serialize_component(role: Role, component: ComponentConfig, catalog: Catalog) -> str | Json:
    option_schemas = catalog.get_entry(role, component).options["properties"]
    options = {
        name: value
        for name, value in component.options.items()
        if not _is_omitted_from_key(option_schemas.get(name), value)
    }
    if (role, component.kind) == ("network", "timm") and "weights" in options:
        options["weights"] = get_weights_hash(options["weights"])  # Their name does not affect results.
    return {"kind": component.kind, **options} if options else component.kind


def _is_omitted_from_key(schema: Any, value: Any) -> bool:
    return isinstance(schema, dict) and OMIT_FROM_KEY_KEYWORD in schema and schema[OMIT_FROM_KEY_KEYWORD] == value
