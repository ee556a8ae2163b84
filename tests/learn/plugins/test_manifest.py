"""The manifest of built-in components that the package ships."""

import json

import pytest

from cilcore.learn.plugins import manifest
from cilcore.spec.catalog import load_builtin_entries


@pytest.mark.slow
def test_shipped_manifest_is_current():
    assert manifest.list_entries(built_in=True) == load_builtin_entries(), "run `make manifest`"
    assert json.dumps([entry.options for entry in load_builtin_entries()], allow_nan=False)
