"""Only the annotations of options are evaluated."""

import pytest

from cilcore.errors import CilError
from cilcore.learn.plugins import registry
from cilcore.learn.plugins.loading import load_plugins

IMPORTS = """
from typing import TYPE_CHECKING
from dataclasses import dataclass
import torch
from cilcore.learn.parts import selector
if TYPE_CHECKING:
    from collections.abc import Sequence
    from pydantic import PositiveInt as Count
    from not_installed import Missing
"""
DEFINITIONS = {
    "function": "def probe(images: Missing, *, sizes: OPTION = (1,)) -> Missing: ...",
    "other errors": "def probe(a: torch.Absent, b: 'x' | None, c: 'not valid', *, sizes: OPTION = (1,)): ...",
    "class": "class Probe:\n    x: Missing\n    def __init__(self, a: Missing, *, sizes: OPTION = (1,)) -> Probe: ...",
    "dataclass": "@dataclass\nclass Probe:\n    a: Missing\n    _: KW_ONLY\n    sizes: OPTION = (1,)",
    "decorated": "@torch.no_grad()\ndef probe(images: Missing, *, sizes: OPTION = (1,)): ...",
}


@pytest.fixture(params=["", "from __future__ import annotations"], ids=["deferred", "strings"])
def load_options(request, write_plugin, no_entry_points, tmp_path):
    def load_definition(definition, annotation):
        header = f"{request.param}\nfrom dataclasses import KW_ONLY{IMPORTS}@selector('probe')\n"
        (tmp_path / "typed.py").write_text(header + definition.replace("OPTION", annotation))
        load_plugins([tmp_path / "typed.py"])
        return registry.REGISTERED["selector", "probe"].entry.options["properties"]

    return load_definition


@pytest.mark.parametrize("definition", DEFINITIONS.values(), ids=DEFINITIONS)
@pytest.mark.parametrize("annotation", ["Sequence[Count]", "list[Count]", "'list[Count]'"])
def test_an_options_type_may_be_imported_under_type_checking(load_options, definition, annotation):
    assert load_options(definition, annotation)["sizes"]["items"] == {"type": "integer", "exclusiveMinimum": 0}


@pytest.mark.parametrize("annotation", ["Missing", "list[Undefined]", "torch.Absent"])
def test_error_names_the_option_whose_type_cannot_be_evaluated(load_options, annotation):
    with pytest.raises(CilError, match="option `sizes`"):
        load_options(DEFINITIONS["function"], annotation)
