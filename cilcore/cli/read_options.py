"""The options of every command that reads a dataset source."""

import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any

import typer

Command = Callable[..., None]

# The type, metavar and help of each field of `ReadOptions`, whose import would slow the start of every command.
READ_OPTIONS: dict[str, tuple[Any, str | None, str]] = {
    "size": (int | None, "N", "Resize images to N x N pixels."),
    "table": (list[str] | None, "PATTERN", "Use only these tables and lists. May be repeated."),
    "skip": (list[str] | None, "PATTERN", "Exclude these files and directories. May be repeated."),
    "label_column": (str | None, "COLUMN", "The column or array of labels, by name or 1-based index."),
    "image_column": (str | None, "COLUMN", "The column or WebDataset field of images."),
    "drop_multi_label": (bool, None, "Exclude images with several labels."),
    "class_level": (int | None, "N", "The directory level that names the classes."),
    "domain_level": (int | None, "N", "The directory level that names the domains."),
    "domain_column": (str | None, "COLUMN", "The column, field or array of domains."),
    "split": (list[str] | None, "WORD=SPLIT", "Map a name to a split, as in dev=val. May be repeated."),
    "bits": (int | None, "N", "The number of significant bits in 16-bit images."),
}


def add_read_options(excluded_names: Collection[str] = ()) -> Callable[[Command], Command]:
    """Return a decorator that replaces a command's `**read_options` by `READ_OPTIONS` in the signature for Typer."""

    def decorate_command(command: Command) -> Command:
        *parameters, _ = inspect.signature(command).parameters.values()
        parameters += [_build_parameter(name) for name in READ_OPTIONS if name not in excluded_names]
        vars(command)["__signature__"] = inspect.Signature(parameters)
        return command

    return decorate_command


def _build_parameter(name: str) -> inspect.Parameter:
    value_type, metavar, help_text = READ_OPTIONS[name]
    flag = f"--{name.replace('_', '-')}"
    option = typer.Option(flag, help=help_text, metavar=metavar, rich_help_panel="How the dataset is read")
    default = False if value_type is bool else None
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[value_type, option]
    )
