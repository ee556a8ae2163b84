"""The specs, names and links in the docs are valid."""

import json
import re

import pytest
from jsonschema import Draft202012Validator
from typer.main import get_command

from cilcore.cli import app
from cilcore.spec.builtin_datasets import BUILTIN_DATASETS
from cilcore.spec.catalog import Catalog, load_builtin_entries
from cilcore.spec.composed_methods import load_composed_methods
from cilcore.spec.files import parse_document
from cilcore.spec.resolution import layers
from cilcore.spec.resolution.resolve import Environment, resolve_spec
from cilcore.spec.schema import build_json_schema
from tests.docs.pages import ADDED_DATA_SPECS, PAGES, ROOT, SPECS
from tests.support.engine import write_synthetic_dataset

BUILT_IN = {
    *load_composed_methods(),
    *(entry.kind for entry in load_builtin_entries()),
    "reals",
    "mix",
    "gens",
    "halves",
}
SCHEMA_VALIDATOR = Draft202012Validator(json.loads((ROOT / "docs/spec.schema.json").read_text()))


@pytest.mark.parametrize("name", [name for name in SPECS if "own_method" not in name and name not in ADDED_DATA_SPECS])
def test_every_spec_plans_at_full_size(api, tmp_path, name):
    api.http.put("/v1/datasets/photos", content=write_synthetic_dataset(tmp_path / "own.npz", range(20)).read_bytes())
    plan = api.post("/plan", parse_document(SPECS[name], name))
    assert plan["images"] > 0
    SCHEMA_VALIDATOR.validate(plan["spec"])


def test_main_table_plans_six_conditions_of_eight_methods(api, tmp_path):
    for name, class_count in ("imagenet-r", 200), ("imagenet-a", 200), ("cub200", 180):
        file = write_synthetic_dataset(tmp_path / "own.npz", [f"{name} {i}" for i in range(class_count)], size=2)
        api.http.put(f"/v1/datasets/{name}", content=file.read_bytes())
    plan = api.post("/plan", parse_document(SPECS["examples/main-table.yaml"], "main-table"))
    assert (len(plan["spec"]["conditions"]), len(plan["spec"]["arms"])) == (6, 48)
    assert plan["images"] > 0
    (note,) = plan["notes"]
    assert note.startswith("Dataset cub200 has 180 classes, but the benchmark of preset pretrained-cub200 has 200")


def test_an_editor_accepts_every_spec():
    SCHEMA_VALIDATOR.check_schema(SCHEMA_VALIDATOR.schema)
    demo = (ROOT / "cilcore/cli/demo.yaml").read_text()
    for name, text in (SPECS | {"demo": demo}).items():
        SCHEMA_VALIDATOR.validate(parse_document(text, name) | {"$schema": "spec.schema.json"})
    for layer in *layers.load_presets().values(), *(m.overrides for m in load_composed_methods().values()):
        SCHEMA_VALIDATOR.validate(layer)


@pytest.mark.parametrize("text", ["selecter: random", "arms: [{seeds: 2}]", "training: {base: {lr: 0}}", "keep: some"])
def test_an_editor_marks_a_mistake(text):
    assert not SCHEMA_VALIDATOR.is_valid(parse_document(text, "spec"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        file = page.parent / target if target else page
        assert file.exists(), target
        headings = re.findall("^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_their_options_exist(page):
    for line in re.findall(r"(?:`|^ *|bin/)cil ([a-z][^`#\n]*)", page.read_text(), re.MULTILINE):
        command = get_command(app)
        words = line.split()
        while hasattr(command, "commands") and words:
            command = command.commands[words.pop(0)]
        valid_options = {"--help", *(name for option in command.params for name in option.opts + option.secondary_opts)}
        assert set(re.findall(r"--[a-z-]+", line)) <= valid_options, line


def test_every_method_and_component_is_documented():
    text = (ROOT / "docs/methods.md").read_text()
    names = [*load_composed_methods(), *(entry.kind for entry in load_builtin_entries())]
    assert [name for name in names if f"`{name}`" not in text] == []


def test_every_preset_is_documented():
    text = (ROOT / "docs/benchmarks.md").read_text()
    assert [name for name in layers.load_presets() if f"| `{name}` |" not in text] == []


def test_the_published_schema_is_current():
    assert SCHEMA_VALIDATOR.schema == build_json_schema(), "run `make schema`"


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "CHANGELOG.md"], ids=lambda page: page.name)
def test_named_files_exist(page):
    paths = re.findall(r"`((?:cilcore|api|worker|tests|migrations|examples)/[\w/.-]+)`", page.read_text())
    assert [name for name in paths if not (ROOT / name).exists()] == []


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "CHANGELOG.md"], ids=lambda page: page.name)
def test_inline_specs_do_what_they_say(page):
    """A snippet such as `{method: icarl, corrector: bic_an}` resolves to the components that it names."""
    environment = Environment(Catalog.with_plugins(), lambda *_: BUILTIN_DATASETS["cifar100"], {"cpu": True})
    for text in re.findall(r"`(\{?(?:method|selector|corrector|loss|replay|rebalance): [^`]*)`", page.read_text()):
        snippet = parse_document(text, page.name)
        if all(isinstance(name, str) and name in BUILT_IN for name in snippet.values()):
            defaults = {} if "method" in snippet else {"selector": "random"}
            (arm,) = resolve_spec({"dataset": "cifar100"} | defaults | snippet, environment).study.arms
            assert {field: getattr(getattr(arm, field), "kind", "none") for field in snippet} == snippet, text
