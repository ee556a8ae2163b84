"""Commands for administering a service."""

import os
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.filesize import decimal

from cilcore.cli.output import AsJson, print_output, print_table
from cilcore.cli.remote import ExperimentId, build_path, open_connection
from cilcore.client.terminal import print_message
from cilcore.errors import CilError


def list_workers(as_json: AsJson = False) -> None:
    """List the running workers."""

    def print_workers(console: Console, page: dict[str, Any]) -> None:
        if not page["items"]:
            print_message(console, "No worker is running. Start one with `cil worker`.")
            return
        rows = ([w["host"], w["device_name"], w["id"], w["lanes"], len(w["stages"])] for w in page["items"])
        print_table(console, ["host", "device"], ["id", "lanes", "stages"], rows)
        for worker in page["items"]:
            if worker["plugin_error"]:
                print_message(console, f"Worker {worker['id']} runs without its plug-ins: {worker['plugin_error']}")

    print_output(open_connection().get_json("/workers", limit=1000), as_json, print_workers)


def show_disk_usage(as_json: AsJson = False) -> None:
    """Show the disk usage."""

    def print_usage(console: Console, usage: dict[str, Any]) -> None:
        free = "" if usage["free_bytes"] is None else f", free {decimal(usage['free_bytes'])}"
        stored = f"Checkpoints {decimal(usage['checkpoint_bytes'])}, datasets {decimal(usage['dataset_bytes'])}"
        print_message(console, f"{stored}, derived copies {decimal(usage['derived_bytes'])}{free}")
        rows = ([e["name"], e["id"], e["keep"], decimal(e["checkpoint_bytes"])] for e in usage["experiments"])
        print_table(console, ["experiment"], ["id", "keep", "checkpoints"], rows)

    print_output(open_connection().get_json("/disk"), as_json, print_usage)


def prune_experiment(
    experiment: ExperimentId,
    keep: Annotated[str, typer.Option(help="Which tasks' weights to retain: all, final or none.")] = "none",
    as_json: AsJson = False,
) -> None:
    """Delete an experiment's checkpoints. Its results are retained."""
    pruned = open_connection().post_json(build_path(experiment, "prune"), keep=keep)
    print_output(pruned, as_json, lambda console, _: print_message(console, f"Freed {decimal(pruned['freed_bytes'])}."))


def print_link(
    experiment: Annotated[str | None, typer.Argument(metavar="ID", help="Share only this experiment.")] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Without ID: read access to all experiments.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print a sign-in link for the dashboard or, with ID, a read-only link to that experiment."""
    connection = open_connection()
    access = connection.get_json("/access")
    token = connection.token
    if experiment:
        owner = connection.get_json(build_path(experiment))["owner"]
        can_share = access["role"] == "service" or (access["role"] == "person" and access["name"] == owner)
        if access["role"] == "share":
            pass  # This token is already restricted to `experiment`.
        elif can_share or read_only:
            token = connection.post_json(build_path(experiment, "share"))["token"]
        else:
            token = None
            print_message(
                Console(stderr=True), "Only its owner can share this experiment, so this link asks for a sign-in."
            )
    elif read_only and access["can_write"] and not (token := access["read_only_token"]):
        raise CilError("--read-only with a personal token requires an experiment ID")
    url = build_dashboard_link(connection.url, token, experiment)
    print_output({"url": url, "token": token}, as_json, lambda console, _: print_message(console, url))


def build_dashboard_link(url: str, token: str | None, experiment: str | None = None) -> str:
    """Put `token` in the URL fragment, which browsers do not send to the server."""
    from urllib.parse import quote

    page = f"/experiments/{experiment}" if experiment else "/"
    address = (os.environ.get("CIL_PUBLIC_URL") or url).rstrip("/")
    return f"{address}/#{page}" + (f"?token={quote(token, safe='')}" if token else "")
