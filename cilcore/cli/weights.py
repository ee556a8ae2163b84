"""`cil weights`: backbone weights that specs refer to by name."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from cilcore.cli.output import AsJson, print_output, print_table
from cilcore.cli.remote import open_connection
from cilcore.client.terminal import print_message

app = typer.Typer(no_args_is_help=True, help="Backbone weights, for `network.weights`.")
Name = Annotated[str, typer.Argument(help="The name by which specs refer to the weights.")]


@app.command("add")
def add_weights(
    name: Name, file: Annotated[Path, typer.Argument(help="A safetensors file.")], as_json: AsJson = False
) -> None:
    """Upload the weights of a timm backbone."""
    from cilcore.client import transfer

    added = transfer.upload_weights(open_connection(), name, file)
    print_output(added, as_json, lambda console, item: _print_weights(console, {"items": [item]}))


@app.command("list")
def list_weights(as_json: AsJson = False) -> None:
    """List the stored weights."""
    items = list(open_connection().iter_items("/weights"))
    print_output({"items": items, "total": len(items)}, as_json, _print_weights)


@app.command("delete")
def delete_weights(name: Name, as_json: AsJson = False) -> None:
    """Delete weights. Finished experiments keep their results and models."""
    from cilcore.client import transfer

    transfer.delete_weights(open_connection(), name)
    print_output({"deleted": name}, as_json, lambda console, _: print_message(console, f"Deleted {name}."))


def _print_weights(console: Console, page: dict[str, Any]) -> None:
    if not page["items"]:
        print_message(console, "There are none. `cil weights add NAME FILE` stores a safetensors file.")
        return
    rows = ([item["name"], item["hash"], f"{item['size_bytes'] / 1e6:,.1f}"] for item in page["items"])
    print_table(console, ["name", "hash"], ["MB"], rows)
