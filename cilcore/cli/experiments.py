"""Commands for experiments on a running service."""

import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from cilcore.cli import remote, views
from cilcore.cli.output import AsJson, print_output
from cilcore.cli.remote import (
    Alpha,
    Arms,
    ClassOrder,
    Conditions,
    ExperimentId,
    Levels,
    Reference,
    build_path,
    fetch_results,
    open_connection,
    open_sources,
    wait_for_experiment,
)
from cilcore.cli.verdict import print_effects, print_results
from cilcore.client.state_stream import check_succeeded
from cilcore.client.terminal import print_message
from cilcore.errors import CilError, InvalidInput

if TYPE_CHECKING:
    from cilcore.client.connection import Connection

FIRST_PAGE_SIZE = 200
SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="A YAML or JSON file, or a bundle.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Train again, reusing nothing from other experiments.")]
Watch = Annotated[bool, typer.Option("--watch", help="Wait for the experiment to end, then show the results.")]


def read_spec(file: Path) -> dict[str, Any]:
    from cilcore.client.specs import to_document

    return to_document(file)


def plan_experiment(spec: SpecFile, fresh: Fresh = False, as_json: AsJson = False) -> None:
    """Estimate the cost of a spec without submitting it."""
    print_output(open_connection().post_json("/plan", read_spec(spec), fresh=fresh), as_json, views.print_plan)


def submit_experiment(spec: SpecFile, watch: Watch = False, fresh: Fresh = False, as_json: AsJson = False) -> None:
    """Submit a spec."""
    connection = open_connection()
    report_experiment(connection, connection.post_json("/experiments", read_spec(spec), fresh=fresh), watch, as_json)


def report_experiment(connection: Connection, experiment: dict[str, Any], watch: bool, as_json: bool) -> None:
    if not watch:
        return print_output(experiment, as_json, views.print_experiment)
    print_message(Console(stderr=True), f"Experiment {experiment['id']}")
    experiment = wait_for_experiment(connection, experiment["id"])
    print_output(experiment, as_json, views.print_experiment)
    if experiment["runs"]["succeeded"] and not as_json:
        print_results(Console(), fetch_results(connection, experiment["id"]))
    return check_succeeded(connection, experiment)


def list_experiments(limit: int = 20, offset: int = 0, as_json: AsJson = False) -> None:
    """List experiments, newest first."""
    print_output(
        open_connection().get_json("/experiments", limit=limit, offset=offset), as_json, views.print_experiments
    )


def show_status(experiment: ExperimentId, as_json: AsJson = False) -> None:
    """Show an experiment's progress, and why runs failed."""
    connection = open_connection()
    state = connection.get_json(build_path(experiment))
    print_output(state, as_json, views.print_experiment)
    if state["runs"]["failed"] and not as_json:
        views.print_failures(
            Console(), connection.iter_items(build_path(experiment, "runs"), status="failed", tasks=False)
        )


def watch_experiment(experiment: ExperimentId, as_json: AsJson = False) -> None:
    """Wait for an experiment to end, then show the results. The exit code is 1 unless it succeeds."""
    connection = open_connection()
    report_experiment(connection, connection.get_json(build_path(experiment)), watch=True, as_json=as_json)


def show_logs(
    experiment: ExperimentId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Print new lines until the experiment ends.")] = False,
    level: Annotated[str, typer.Option(help="The minimum level: info, warning or error.")] = "info",
    as_json: AsJson = False,
) -> None:
    """Show an experiment's log."""
    events = _iter_events(open_connection(), experiment, follow, level)
    if as_json:
        return views.print_items(events)
    console = Console()
    for event in events:
        views.print_event(console, event)
    return None


def _iter_events(connection: Connection, experiment: str, follow: bool, level: str) -> Iterator[dict[str, Any]]:
    from cilcore.client.transfer import iter_log_events

    # A long log takes seconds to fetch, so the first page is requested separately.
    yield from (
        first_page := connection.get_json(build_path(experiment, "logs"), limit=FIRST_PAGE_SIZE, level=level)["items"]
    )
    sys.stdout.flush()
    event_count = len(first_page)
    for _ in remote.poll_experiment(connection, experiment) if follow else [None]:
        for event in iter_log_events(connection, experiment, offset=event_count, level=level):
            event_count += 1
            yield event
        sys.stdout.flush()


def show_results(
    names: Annotated[
        list[str],
        typer.Argument(metavar="ID|DIR...", help="An experiment, a run directory or a bundle. Several are compared."),
    ],
    metric: Annotated[str | None, typer.Option(help="Default: average_incremental_accuracy.")] = None,
    alpha: Alpha = None,
    arm: Arms = None,
    level: Levels = None,
    condition: Conditions = None,
    reference: Reference = None,
    class_order: ClassOrder = None,
    runs: Annotated[bool, typer.Option("--runs", help="List the runs instead.")] = False,
    effects: Annotated[bool, typer.Option("--effects", help="Show the effect of each grid axis instead.")] = False,
    trials: Annotated[bool, typer.Option("--trials", help="List the searches' trials instead.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the verdict, and for one condition the summary, the pairs and Tukey's table."""
    from cilcore.client.sources import compare_sources

    sources = open_sources(names)
    source = next(iter(sources.values()))
    query: dict[str, Any] = {"arms": arm, "level": level, "condition": condition}
    query |= {"reference": reference, "class_order": class_order}
    if (effects or trials) and (runs + effects + trials > 1 or len(sources) > 1):
        raise InvalidInput(
            "--effects" if effects else "--trials",
            "requires exactly one study, and only one of --runs, --effects and --trials",
        )
    test_query = query | {"metric": metric, "alpha": alpha}
    if runs:
        items = chain.from_iterable(source.iter_runs(tasks=as_json, **query) for source in sources.values())
        if as_json:
            views.print_items(items)
        else:
            views.print_runs(Console(), items)
    elif trials:
        print_output(source.get_statistic("trials", **query), as_json, views.print_trials)
    elif effects:
        print_output(source.get_statistic("effects", **test_query), as_json, print_effects)
    elif len(sources) > 1:
        print_output(compare_sources(sources, **test_query), as_json, print_results)
    else:
        print_output(source.get_statistic("report", **test_query), as_json, print_results)


def cancel_experiment(experiment: ExperimentId, as_json: AsJson = False) -> None:
    """Cancel an experiment. Finished runs are retained."""
    print_output(open_connection().post_json(build_path(experiment, "cancel")), as_json, views.print_experiment)


def retry_experiment(experiment: ExperimentId, watch: Watch = False, as_json: AsJson = False) -> None:
    """Resume the runs that failed or were cancelled."""
    connection = open_connection()
    report_experiment(connection, connection.post_json(build_path(experiment, "retry")), watch, as_json)


def extend_experiment(
    experiment: ExperimentId,
    file: Annotated[Path | None, typer.Argument(help="YAML or JSON with arms, grid, class_orders or seeds.")] = None,
    class_orders: Annotated[int | None, typer.Option(metavar="N", help="Extend to class orders 1..N.")] = None,
    seeds: Annotated[int | None, typer.Option(metavar="N", help="Extend to seeds 0..N-1.")] = None,
    arm: Annotated[
        list[str] | None, typer.Option(metavar="YAML", help="An arm, such as 'selector: random, corrector: il2m'.")
    ] = None,
    watch: Watch = False,
    as_json: AsJson = False,
) -> None:
    """Add arms, class orders or seeds. Only the new runs are trained.

    An arm is added to every condition, unless it has `condition: NAME`.
    """
    from cilcore.spec.files import parse_document

    arms = [parse_document(text if text.startswith("{") else f"{{{text}}}", "--arm") for text in arm or []]
    document = read_spec(file) if file else {}
    options = {"class_orders": class_orders, "seeds": seeds, "arms": arms or None}
    for field in (field for field, value in options.items() if value is not None):
        if field in document:
            raise InvalidInput(field, f"is set both in {file} and by an option; remove one")
        document[field] = options[field]
    if not document:
        raise CilError("cil extend requires at least one of FILE, --arm, --class-orders or --seeds")
    connection = open_connection()
    report_experiment(connection, connection.post_json(build_path(experiment, "extend"), document), watch, as_json)


def delete_experiment(experiment: ExperimentId, as_json: AsJson = False) -> None:
    """Delete an experiment, and the results and checkpoints that no other experiment uses."""
    open_connection().delete_resource(build_path(experiment))
    print_output({"deleted": experiment}, as_json, lambda console, _: print_message(console, f"Deleted {experiment}."))
