"""Commands that start the service or one of its processes."""

import os
import socket
import sys
import threading
import time
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from cilcore.cli.administration import build_dashboard_link
from cilcore.cli.output import AsJson, print_output
from cilcore.cli.remote import fetch_results, wait_for_experiment
from cilcore.cli.verdict import print_results
from cilcore.client.terminal import print_message
from cilcore.errors import CilError
from cilcore.extras import require_extra
from cilcore.file_lease import FileLease
from cilcore.service import supervisor
from cilcore.service.supervisor import create_listener, get_listener_url
from cilcore.service.tokens import ensure_token
from cilcore.settings import Settings

Host = Annotated[str, typer.Option(help="0.0.0.0 serves other machines too.")]
Port = Annotated[int, typer.Option(min=0, max=65_535, help="0 selects a free port.")]
DeviceName = Annotated[str, typer.Option("--device", metavar="D", help="auto, cpu, cuda or cuda:N.")]
Lanes = Annotated[int | None, typer.Option(min=1, max=256, help="Concurrent stages. Default: set by the device.")]
Plugins = Annotated[
    list[Path] | None, typer.Option(metavar="FILE", envvar="CIL_PLUGINS", help="A plug-in file. May be repeated.")
]
Workers = Annotated[int | None, typer.Option(min=0, max=256, help="Default: one for each GPU, else one.")]


@require_extra("api")
def migrate_database() -> None:
    """Create or upgrade the database."""
    from cilcore.storage.sql.schema import migrate_database

    migrate_database(Settings.from_environment())
    print_message(Console(stderr=True), "The database is up to date.")


@require_extra("api")
def serve_api(
    host: Host = "127.0.0.1",
    port: Port = 8000,
    socket_descriptor: Annotated[int | None, typer.Option("--socket", hidden=True)] = None,
) -> None:
    """Serve the API and the dashboard."""
    supervisor.exit_with_supervisor()
    settings = Settings.from_environment()
    listener = socket.socket(fileno=socket_descriptor) if socket_descriptor else _open_listener(settings, host, port)

    from cilcore_api.app import serve_api

    if not socket_descriptor:
        _print_links(settings, get_listener_url(listener), show_token=False)
    with supervisor.limit_shutdown_time():
        serve_api(settings, listener)


@require_extra("worker")
def run_worker(device: DeviceName = "auto", lanes: Lanes = None, plugin: Plugins = None) -> None:
    """Train stages on one device."""
    supervisor.exit_with_supervisor()
    from cilcore_worker.worker import run_worker

    with supervisor.limit_shutdown_time():
        run_worker(Settings.from_environment(), device, lanes, plugin or [])


def run_service(
    host: Host = "127.0.0.1",
    port: Port = 8000,
    device: DeviceName = "auto",
    workers: Workers = None,
    lanes: Lanes = None,
    plugin: Plugins = None,
) -> None:
    """Run the API and the workers on this machine."""
    settings = Settings.from_environment()
    listener = _open_listener(settings, host, port)
    with require_extra("api" if workers == 0 else "all"):
        from cilcore.cli.embedded import check_installed, run_embedded_service

        check_installed(workers)
        with run_embedded_service(settings, listener, device, workers, lanes, plugin or []) as (connection, children):
            _print_links(settings, connection.url, show_token="CIL_TOKEN" not in os.environ and Console().is_terminal)
            while True:
                time.sleep(0.2)
                for child in children:
                    child.restart_if_exited()


@require_extra("all")
def run_demo(as_json: AsJson = False) -> None:
    """Run a small study on the embedded service, and show the verdict."""
    from cilcore.cli.embedded import check_installed, run_embedded_service
    from cilcore.spec.files import parse_document

    check_installed(worker_count=1)
    for name in ("CIL_DATABASE_URL", "CIL_BROKER_URL", "CIL_ARTIFACTS_URL"):
        os.environ.pop(name, None)
    settings = Settings.from_environment()
    console = Console(stderr=as_json)
    spec = parse_document(files("cilcore.cli").joinpath("demo.yaml").read_text(encoding="utf-8"), "demo.yaml")
    log_file = settings.make_home() / "demo.log"
    print_message(Console(stderr=True), f"Starting the service in {settings.home}, with its log in {log_file.name}.")
    with (
        log_file.open("wb") as log,
        run_embedded_service(settings, create_listener("127.0.0.1", 0), log=log, wait_for_workers=True) as (
            connection,
            _,
        ),
    ):
        experiment = wait_for_experiment(connection, connection.post_json("/experiments", spec, fresh=True)["id"])
        if experiment["status"] != "succeeded":
            raise CilError(f"the demo's study {experiment['status']}; see {log_file}")
        print_output({"experiment": experiment, **fetch_results(connection, experiment["id"])}, as_json, print_results)
    print_message(console, "To see it in the dashboard, run this and open the link that it prints:")
    print_message(console, f"  {Path(sys.executable).with_name('cil')} up")


def _open_listener(settings: Settings, host: str, port: int) -> socket.socket:
    """Bind the port and write the token and the URL first, so that a client's request during start-up waits."""
    listener = create_listener(host, port)
    ensure_token(settings)
    _publish_url(settings, get_listener_url(listener))
    return listener


def _publish_url(settings: Settings, url: str) -> None:
    """Write `url` to the URL file once this process holds its lease. The first service in a home holds it until
    exit.
    """
    lease = FileLease(settings.make_home() / "url.lease")

    def retry_lease_forever() -> None:
        while True:
            time.sleep(0.2)
            with suppress(OSError):
                if not lease.is_held() and lease.try_acquire():
                    settings.url_file.write_text(url, encoding="utf-8")

    try:
        is_first = lease.try_acquire()
    except OSError:  # On a full disk the service must still start, so that `cil prune` can free space.
        is_first = True
    if is_first:
        settings.url_file.write_text(url, encoding="utf-8")
    elif not settings.url_file.exists() or settings.url_file.read_text(encoding="utf-8") != url:
        print_message(
            Console(stderr=True), f"Another service runs in {settings.home}; set CIL_URL={url} to reach this one."
        )
    threading.Thread(target=retry_lease_forever, daemon=True).start()


def _print_links(settings: Settings, url: str, show_token: bool) -> None:
    """Print the links. `show_token` must be true only on a terminal, so that the token never reaches a log."""
    console = Console()
    print_message(console, f"Dashboard: {build_dashboard_link(url, ensure_token(settings) if show_token else None)}")
    print_message(
        console, f"API reference: {url}/docs" + ("" if show_token else ". `cil link` prints a link that signs you in.")
    )
