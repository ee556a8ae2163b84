"""Convert a spec argument (a dict, a YAML or JSON file, or a bundle) to a JSON document."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cilcore.errors import InvalidInput
from cilcore.results.bundle_file import BundleFile, is_bundle, name_bundle_errors
from cilcore.spec import files, limits
from cilcore.spec.resolution.editable_spec import build_replica_spec
from cilcore.spec.shot_lists import inline_shot_lists

PathLike = str | os.PathLike[str]
SpecLike = Mapping[str, Any] | PathLike


def to_path(path: PathLike) -> Path:
    return Path(path).expanduser()


def to_document(spec: SpecLike) -> dict[str, Any]:
    if isinstance(spec, str | os.PathLike):
        return _read_spec_file(to_path(spec))
    try:
        document = json.loads(json.dumps(spec, default=_to_json_value))
    except (TypeError, ValueError) as error:
        raise InvalidInput("spec", str(error)) from None
    return inline_shot_lists(document, Path())


def _to_json_value(value: Any) -> Any:
    """Convert ranges, mappings, and numpy arrays and scalars for `json.dumps`."""
    if isinstance(value, range) and len(value) <= limits.MAX_DOCUMENT_VALUES:
        return list(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a value of type {type(value).__name__} is not JSON serializable")


def _read_spec_file(file: Path) -> dict[str, Any]:
    """Read a spec file, or the spec of a bundle."""
    if file.is_file():
        with file.open("rb") as source:
            if is_bundle(source):
                with name_bundle_errors(file):
                    bundled = BundleFile(source).study
                    return build_replica_spec(bundled.spec, bundled.provenance.origin)
    return inline_shot_lists(files.read_document(file), file.parent)
