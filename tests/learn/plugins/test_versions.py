"""A plug-in's version identifies the code that runs, and an edit takes effect in a long-lived process."""

import importlib
import linecache
import os
import py_compile
import sys
import textwrap

import pytest

from cilcore.errors import CilError
from cilcore.learn.plugins import manifest, registry
from cilcore.learn.plugins.loading import load_plugins
from cilcore_worker.plugins import RELOADED_VARIABLE, LoadedPlugins

HEADER = "from cilcore.learn.parts import metric\n"


def format_plugin(imports="", body="return VALUE"):
    return f"{HEADER}{imports}\n@metric('probe')\ndef probe(outputs):\n    {body}\n"


def get_state():
    """Return the registered version, and the value that the registered code computes."""
    component = registry.REGISTERED["metric", "probe"]
    value = component.code(None)
    return component.entry.version, getattr(value, "value", value)


@pytest.fixture
def write_files(write_plugin, tmp_path, monkeypatch):
    """Return a function that writes files with `@@` replaced by `value`. Their mtime is fixed, so .pyc files look
    valid.
    """
    monkeypatch.setenv(RELOADED_VARIABLE, "1")
    sys.path.append(str(tmp_path))

    def write_sources(files, value=1):
        for name, text in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text).replace("@@", str(value)))
            os.utime(path, (1e9, 1e9))
        importlib.invalidate_caches()
        return [tmp_path / "lab_plugin.py"]

    yield write_sources
    for name in [name for name in sys.modules if name.startswith("lab_")]:
        del sys.modules[name]


FUNCTION = "def get_value(): return @@"
LAZY_IMPORT = {"lab_plugin.py": format_plugin(body="import lab_a; return lab_a.get_value()"), "lab_a.py": FUNCTION}
TOP_LEVEL_IMPORT = {"lab_plugin.py": format_plugin("import lab_a", "return lab_a.get_value()"), "lab_a.py": FUNCTION}
LAYOUTS = {
    "top-level import": TOP_LEVEL_IMPORT,
    "import in a function": LAZY_IMPORT,
    "scalar": {"lab_plugin.py": format_plugin("from lab_a import VALUE"), "lab_a.py": "VALUE = @@"},
    "dict": {"lab_plugin.py": format_plugin("from lab_a import D", "return D[0]"), "lab_a.py": "D = {0: @@}"},
    "star import": {"lab_plugin.py": format_plugin("from lab_a import *", "return L[0]"), "lab_a.py": "L = [@@]"},
    "import after the decorator": {
        "lab_plugin.py": format_plugin(body="return get_value()") + "from lab_a import get_value",
        "lab_a.py": FUNCTION,
    },
    "import_module": LAZY_IMPORT
    | {"lab_plugin.py": format_plugin("import importlib", "return importlib.import_module('lab_a').get_value()")},
    "transitive relative import": {
        "lab_plugin.py": format_plugin("from lab_p import get_value", "return get_value()"),
        "lab_p/__init__.py": "from .inner.a import get_value",
        "lab_p/inner/a.py": "def get_value():\n    from .. import b\n    return b.L[0]",
        "lab_p/b.py": "L = [@@]",
    },
    "namespace package": {
        "lab_plugin.py": format_plugin(body="from lab_p import a; return a.get_value()"),
        "lab_p/a.py": FUNCTION,
    },
    "directory added to sys.path": {
        "lab_plugin.py": format_plugin("import sys; sys.path += [__file__[:-3]]; from lab_a import L", "return L[0]"),
        "lab_plugin/lab_a.py": "L = [@@]",
    },
    "import cycle": TOP_LEVEL_IMPORT
    | {"lab_a.py": "import lab_b\ndef get_value(): return lab_b.L[0]", "lab_b.py": "import lab_a\nL = [@@]"},
    "value from a data file": {
        "lab_plugin.py": format_plugin("import json\nL = json.loads(__import__('pathlib').Path(__file__)"
                                       ".with_name('a.json').read_text())", "return L[0]"),
        "a.json": "[@@]",
    },
    "factory in another module": {
        "lab_plugin.py": "from lab_a import register_probe\nregister_probe(@@)",
        "lab_a.py": f"{HEADER}def register_probe(value): metric('probe')(lambda outputs: value)",
    },
    "class with a decorated method": {
        "lab_plugin.py": f"{HEADER}import torch\n@metric('probe')\nclass Probe:\n"
        "    @torch.no_grad()\n    def __init__(self, outputs): self.value = @@",
    },
}  # fmt: skip


@pytest.mark.usefixtures("no_entry_points")
@pytest.mark.parametrize("files", LAYOUTS.values(), ids=LAYOUTS)
def test_an_edit_changes_the_version_and_takes_effect(write_files, files):
    states = []
    for value in (1, 1, 2, 1):
        load_plugins(write_files(files, value))
        states.append(get_state())
    assert [value for _, value in states] == [1, 1, 2, 1]
    assert states[0] == states[1] == states[3]
    assert states[0][0] != states[2][0]


@pytest.mark.parametrize("files", [TOP_LEVEL_IMPORT, LAZY_IMPORT])
@pytest.mark.parametrize("is_imported", [False, True])
def test_stale_bytecode_and_an_earlier_import_are_ignored(write_files, tmp_path, files, is_imported):
    write_files(files, 1)
    py_compile.compile(tmp_path / "lab_a.py", invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    if is_imported:
        importlib.import_module("lab_a")
    load_plugins(write_files(files, 2))
    assert get_state()[1] == 2


def test_a_lazy_import_runs_the_source_that_was_hashed(write_files):
    load_plugins(write_files(LAZY_IMPORT, 1))
    write_files(LAZY_IMPORT, 2)
    assert get_state()[1] == 1


def test_the_users_own_reload_reads_the_file(write_files):
    load_plugins(write_files(TOP_LEVEL_IMPORT, 1))
    write_files(TOP_LEVEL_IMPORT, 22)
    assert importlib.reload(sys.modules["lab_a"]).get_value() == 22


@pytest.mark.parametrize("origin", ["file", "import", "entry point"])
def test_a_plugin_that_is_not_passed_again_is_reloaded(write_files, origin):
    files = write_files(TOP_LEVEL_IMPORT, 1)
    if origin == "import":
        importlib.import_module("lab_plugin")
    if origin == "entry point":
        entry_points = "[cilcore.plugins]\nlab = lab_plugin"
        write_files({"lab-1.dist-info/METADATA": "Name: lab", "lab-1.dist-info/entry_points.txt": entry_points})
    load_plugins(files if origin == "file" else [])
    old_version, _ = get_state()
    write_files(TOP_LEVEL_IMPORT, 2)
    load_plugins([])
    assert get_state()[0] != old_version
    assert get_state()[1] == 2


def test_a_component_removed_from_its_file_is_unregistered(write_files):
    load_plugins(write_files(TOP_LEVEL_IMPORT))
    load_plugins(write_files({"lab_plugin.py": ""}))
    assert ("metric", "probe") not in registry.REGISTERED


def test_a_value_changed_in_memory_changes_the_version(write_files):
    files = write_files(LAYOUTS["dict"])
    load_plugins(files)
    old_version, _ = get_state()
    sys.modules["lab_a"].D[0] = 2
    load_plugins(files)
    assert get_state()[0] != old_version
    assert get_state()[1] == 2


@pytest.mark.usefixtures("no_entry_points")
@pytest.mark.parametrize(
    ("cell", "body"),
    [
        ("VALUE = @@", "return VALUE"),
        ("def get_value(): return @@", "return get_value()"),
        ("import torch; T = torch.zeros(5000); T[2500] = @@", "return int(T.sum())"),
        ("class Config:\n    def __init__(self, x): self.x = x\nconfig = Config(@@)", "return config.x"),
        ("", "import lab_a; return lab_a.get_value()"),
        ("from lab_a import get_value", "return get_value()"),
    ],
)
def test_a_component_in_a_notebook_cell_depends_on_other_cells(write_files, monkeypatch, cell, body):
    namespace = {"__name__": "__main__"}

    def run_cell(text):
        name = f"<cell {hash(text)}>"
        monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(keepends=True), name))
        exec(compile(text, name, "exec"), namespace)

    run_cell(format_plugin(body=body))
    values = {}
    for value in (1, 1, 22, 22):
        write_files({"lab_a.py": FUNCTION}, value)
        run_cell(cell.replace("@@", str(value)))
        load_plugins([])
        version, result = get_state()
        assert values.setdefault(version, result) == result
    assert list(values.values()) == [1, 22]


RELEASED = {
    "top-level import": (TOP_LEVEL_IMPORT, "1+fee3b2e453737d09"),
    "scalar": (LAYOUTS["scalar"], "1+601127b1125ac05d"),
    "literals": (
        {"lab_plugin.py": format_plugin("from torch import nn\nA = 2 * 3\nB = [1]", "return A + B[0] + C") + "C = 1"},
        "1+2b87762054edc077",
    ),
    "package and unexecuted imports": (
        {
            "lab_plugin.py": format_plugin(
                "from typing import TYPE_CHECKING\nfrom lab_p.a import get_value\nif TYPE_CHECKING: import lab_a",
                "return get_value()",
            )
            + "if __name__ == '__main__': import lab_a",
            "lab_p/__init__.py": "'A docstring.'",
            "lab_p/a.py": FUNCTION,
            "lab_a.py": FUNCTION,
        },
        "1+fefbfb13b2e116c4",
    ),
}


@pytest.mark.parametrize(("files", "expected"), RELEASED.values(), ids=RELEASED)
def test_a_plugin_that_release_0_3_0_hashed_completely_keeps_its_version(write_files, files, expected):
    load_plugins(write_files(files))
    assert get_state()[0] == expected


@pytest.mark.parametrize("exists", [True, False])
def test_a_worker_detects_an_edit_of_a_module_that_it_has_not_imported(write_files, exists):
    plugins = LoadedPlugins(write_files(LAZY_IMPORT if exists else {"lab_plugin.py": LAZY_IMPORT["lab_plugin.py"]}))
    assert not plugins.has_changed_sources()
    write_files(LAZY_IMPORT, 2)
    assert plugins.has_changed_sources()


def test_a_plugin_loads_again_after_a_syntax_error_is_fixed(write_files):
    with pytest.raises(CilError):
        load_plugins(write_files(TOP_LEVEL_IMPORT, "= ="))
    load_plugins(write_files(TOP_LEVEL_IMPORT, 2))
    assert get_state()[1] == 2


def test_a_worker_with_a_broken_plugin_waits_for_the_next_edit(write_files):
    plugins = LoadedPlugins(write_files(TOP_LEVEL_IMPORT, "= ="))
    assert "SyntaxError" in plugins.error
    assert not plugins.has_changed_sources()
    write_files(TOP_LEVEL_IMPORT, 2)
    assert plugins.has_changed_sources()


def add_paper_metadata(files, keywords, assignment=""):
    text = files["lab_plugin.py"].replace("'probe'", f"'probe', {keywords}").replace(HEADER, HEADER + assignment)
    return files | {"lab_plugin.py": text}


@pytest.mark.parametrize(
    ("keywords", "assignment"),
    [
        ("display_name='Näme @@',\n  citation=(\n  '@misc{key, '\n  'year=@@}'\n)", ""),
        ("display_name=NAME, citation=BIBTEX", "NAME = 'Näme @@'\n\nBIBTEX: str = '''@misc{key,\nyear=@@}'''\n"),
    ],
    ids=["literals", "variables"],
)
def test_display_name_and_citation_do_not_change_the_version(write_files, keywords, assignment):
    files, expected_version = RELEASED["scalar"]
    write_files(files)
    for value in (1, 2):
        text = add_paper_metadata(files, keywords, assignment)["lab_plugin.py"]
        load_plugins(write_files({"lab_plugin.py": text}, value))
        entry = manifest.build_catalog().entries["metric", "probe"]
        assert (entry.version, entry.display_name) == (expected_version, f"Näme {value}")


@pytest.mark.parametrize(
    "files",
    [
        add_paper_metadata({"lab_plugin.py": format_plugin("VALUE = @@")}, "display_name=f'Name {VALUE}'"),
        {"lab_plugin.py": format_plugin(body="return dict(a=0, citation=@@)['citation']")},
    ],
    ids=["shared variable", "keyword of another call"],
)
def test_code_that_resembles_paper_metadata_changes_the_version(write_files, files):
    load_plugins(write_files(files, 1))
    old_version, _ = get_state()
    load_plugins(write_files(files, 2))
    assert get_state()[0] != old_version
