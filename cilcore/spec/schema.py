"""The spec's JSON Schema, for editors. `python -m cilcore.spec.schema` prints the published file."""

import json
from typing import Any

from cilcore.spec.builtin_datasets import BUILTIN_DATASETS
from cilcore.spec.catalog import load_builtin_entries
from cilcore.spec.composed_methods import load_composed_methods
from cilcore.spec.resolution import layers
from cilcore.spec.study import SCHEMA_KEY, Spec


def build_json_schema() -> dict[str, Any]:
    """Return the schema. Built-in names are `examples`, since an `enum` would reject plug-ins and added datasets."""
    schema = Spec.model_json_schema()
    names = {"dataset": [*BUILTIN_DATASETS], "preset": [*layers.load_presets()], "method": [*load_composed_methods()]}
    for entry in load_builtin_entries():
        names.setdefault(entry.role, []).append(entry.kind)
    for section in (schema, *schema["$defs"].values()):
        for field in names.keys() & section["properties"].keys():
            section["properties"][field]["examples"] = names[field]
    schema["properties"][SCHEMA_KEY] = {"type": "string", "description": "For editors; ignored."}
    return {SCHEMA_KEY: "https://json-schema.org/draft/2020-12/schema", **schema}


if __name__ == "__main__":
    print(json.dumps(build_json_schema(), indent=1))
