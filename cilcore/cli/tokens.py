"""`cil token`: personal tokens and share links."""

from typing import Annotated, Any

import typer
from rich.console import Console

from cilcore.cli.administration import build_dashboard_link
from cilcore.cli.output import AsJson, print_output, print_table
from cilcore.cli.remote import open_connection
from cilcore.client.terminal import print_message
from cilcore.errors import NotFound

app = typer.Typer(no_args_is_help=True, help="Personal tokens and share links.")


@app.command("add")
def add_token(
    name: Annotated[str, typer.Argument(help="The user who owns the token.")], as_json: AsJson = False
) -> None:
    """Create a personal token. It is displayed only once."""
    connection = open_connection()
    added = connection.post_json("/tokens", {"name": name})

    def print_token(console: Console, _: Any) -> None:
        print_message(console, added["token"])
        link = build_dashboard_link(connection.url, added["token"])
        print_message(Console(stderr=True), f"{name} sets CIL_TOKEN to this, or signs in at {link}")

    print_output(added, as_json, print_token)


@app.command("list")
def list_tokens(as_json: AsJson = False) -> None:
    """List the personal tokens and share links that you can revoke."""

    def print_tokens(console: Console, page: dict[str, Any]) -> None:
        if not page["items"]:
            print_message(console, "There are none. `cil token add NAME` makes a token, and `cil link ID` a link.")
            return
        rows = (
            [t["name"] or "", t["id"], t["kind"], t["experiment"] or "", t["created_at"][:10]] for t in page["items"]
        )
        print_table(console, ["name"], ["id", "kind", "experiment", "made"], rows)

    items = list(open_connection().iter_items("/tokens"))
    print_output({"items": items, "total": len(items)}, as_json, print_tokens)


@app.command("revoke")
def revoke_tokens(
    which: Annotated[str, typer.Argument(metavar="ID", help="A token ID, a user name or an experiment ID.")],
    as_json: AsJson = False,
) -> None:
    """Revoke one token, all tokens of a user, or all share links to an experiment."""
    connection = open_connection()
    connection.require_write_access()
    token_ids = [t["id"] for t in connection.iter_items("/tokens") if which in (t["id"], t["experiment"] or t["name"])]
    if not token_ids:
        raise NotFound(f"there is no token for {which!r}; see `cil token list`")
    for token_id in token_ids:
        connection.delete_resource(f"/tokens/{token_id}")
    print_output(
        {"revoked": token_ids}, as_json, lambda console, _: print_message(console, f"Revoked {', '.join(token_ids)}.")
    )
