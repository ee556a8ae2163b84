"""The `--help` of every command."""

import re

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from cilcore.cli import app
from cilcore.data.options import ReadOptions

COMMAND = get_command(app)


@pytest.fixture(autouse=True)
def prebuilt_command(monkeypatch):
    """`CliRunner` would otherwise rebuild all commands in every call."""
    monkeypatch.setattr("typer.testing._get_command", lambda _: COMMAND)


def list_command_paths(command, path=()):
    yield path
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_command_paths(subcommand, (*path, name))


def get_help(*path):
    result = CliRunner().invoke(app, [*path, "--help"], prog_name="cil")
    assert result.exit_code == 0
    return " ".join(re.sub(r"\x1b\[[\d;]*m", "", result.output).split())


def test_no_help_shows_a_python_type_or_a_doubled_ellipsis():
    for path in list_command_paths(COMMAND):
        assert re.findall(r"<bool>|list\[|int range|\.\.\.[]}]\.\.\.", get_help(*path)) == [], path


def test_only_an_option_that_takes_a_value_shows_a_placeholder():
    help_text = get_help("run")
    for expected in ("--json Print", "--help Show", "--out DIR", "--lanes <int>"):
        assert expected in help_text


def test_argument_names_are_upper_case():
    assert "{NAME} {PATH}" in get_help("dataset", "add")


@pytest.mark.parametrize("path", [("dataset", "add"), ("run",), ("learn",)])
def test_a_command_that_reads_a_source_has_every_read_option(path):
    names = ReadOptions.model_fields.keys() - ({"size"} if path == ("learn",) else set())
    assert {f"--{name.replace('_', '-')}" for name in names} <= set(get_help(*path).split())
