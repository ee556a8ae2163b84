"""Options and helpers for the commands that connect to a service."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cilcore.client.state_stream import get_final_state, with_progress

if TYPE_CHECKING:
    from cilcore.client.connection import Connection
    from cilcore.client.sources import ResultsSource

EXPERIMENT_ID = re.compile("[0-9a-f]{12}")
ExperimentId = Annotated[str, typer.Argument(metavar="ID", help="An experiment, as `cil list` shows it.")]
Alpha = Annotated[float | None, typer.Option(help="The family-wise significance level. Default: 0.05.")]
Arms = Annotated[list[str] | None, typer.Option(help="Only these arms. May be repeated.")]
Levels = Annotated[
    list[str] | None,
    typer.Option(metavar="AXIS=VALUE", help="Only the arms at this level of the grid. May be repeated."),
]
Conditions = Annotated[list[str] | None, typer.Option(help="Only this condition. May be repeated.")]
Reference = Annotated[str | None, typer.Option(help="Pair every arm with this one only.")]
ClassOrder = Annotated[str | None, typer.Option(help="Run Tukey's test over this order's seeds.")]
RETRY_TIMEOUT_SECONDS = 120


def open_connection() -> Connection:
    """Return a connection that does not retry, so that a command fails immediately if the service is unavailable."""
    from cilcore.client.connection import Connection

    return Connection(retry_timeout=0)


def build_path(experiment_id: str, action: str = "") -> str:
    from cilcore.client.connection import build_experiment_path

    return build_experiment_path(experiment_id, action)


def poll_experiment(connection: Connection, experiment_id: str) -> Iterator[dict[str, Any]]:
    """Yield the experiment's states. Retries are enabled after the first response, to survive a service restart."""
    for state in connection.poll_experiment(experiment_id):
        connection.retry_timeout = RETRY_TIMEOUT_SECONDS
        yield state


def wait_for_experiment(connection: Connection, experiment_id: str) -> dict[str, Any]:
    """Show progress until the experiment ends, and return its final state."""
    return get_final_state(with_progress(poll_experiment(connection, experiment_id)))


def fetch_results(connection: Connection, experiment_id: str) -> dict[str, Any]:
    """Return the summary, the paired test and Tukey's test."""
    return connection.get_json(build_path(experiment_id, "report"))


def _is_experiment_id(name: str) -> bool:
    """A run directory may be named like an ID, for example by a timestamp."""
    return bool(EXPERIMENT_ID.fullmatch(name)) and not Path(name, "study.json").exists()


def open_sources(names: Sequence[str]) -> dict[str, ResultsSource]:
    """Open each experiment ID, run directory or bundle. The directories of one study's shards become one source."""
    from cilcore.client.sources import ServiceSource

    paths = {name: Path(name).expanduser() for name in names if not _is_experiment_id(name)}
    sources: dict[str, ResultsSource] = {
        name: ServiceSource(open_connection(), name) for name in names if name not in paths
    }
    if paths:
        from cilcore.client.local_source import open_local_sources

        sources |= open_local_sources(paths)
    return {name: sources[name] for name in names if name in sources}
