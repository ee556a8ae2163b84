"""`cil methods`."""

from typing import Annotated

import typer

from cilcore.cli.output import AsJson, print_output, print_table
from cilcore.errors import InvalidInput


def list_methods(
    role: Annotated[str | None, typer.Option(help="Only this role, such as method or selector.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the built-in methods and components, without a service."""
    from cilcore.spec.catalog import load_builtin_entries
    from cilcore.spec.composed_methods import load_composed_methods

    columns = ["name", "role", "summary"]
    rows = [(name, "method", method.summary) for name, method in load_composed_methods().items()]
    rows += [(entry.kind, entry.role, entry.summary) for entry in load_builtin_entries()]
    if role not in (None, *(roles := sorted({row[1] for row in rows}))):
        raise InvalidInput("--role", f"{role!r} is unknown; choose from {', '.join(roles)}")
    rows = sorted((row for row in rows if role in (None, row[1])), key=lambda row: (row[1] != "method", row[1], row[0]))
    page = {"items": [dict(zip(columns, row, strict=True)) for row in rows], "total": len(rows)}
    print_output(page, as_json, lambda console, _: print_table(console, columns, [], rows))
