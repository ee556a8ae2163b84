"""Correct how Typer shows parameters in `--help`.

Typer's Rich help prints each parameter's Python type: `<bool>` for a flag, which takes no value, and `<list[str]>` for
a parameter that takes one string each time.
"""

import re
from functools import partial
from typing import Any

from typer import Context
from typer.core import TyperArgument, TyperGroup, TyperOption


class HelpFormatGroup(TyperGroup):
    """A root command group that corrects the parameters of all its subcommands."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        _format_parameters(self)


def _format_parameters(command: Any) -> None:
    for parameter in command.get_params(Context(command)):
        parameter.display_type_rich = partial(_get_placeholder, parameter)
        if isinstance(parameter, TyperArgument):  # The usage line adds its own ellipsis.
            parameter.metavar = (parameter.metavar or parameter.name.upper()).removesuffix("...")
    for subcommand in getattr(command, "commands", {}).values():
        _format_parameters(subcommand)


def _get_placeholder(parameter: TyperArgument | TyperOption, ctx: Context) -> str | None:
    if isinstance(parameter, TyperOption) and (parameter.is_flag or parameter.metavar):
        return None if parameter.is_flag else parameter.metavar
    return re.sub(r"list\[(.*)]", r"\1", parameter.display_type(ctx)).replace(" range", "").replace("<Path>", "<path>")
