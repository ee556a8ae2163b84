"""`cil run`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from cilcore.cli.datasets import AsPreview, parse_read_options, show_preview
from cilcore.cli.experiments import SpecFile, read_spec
from cilcore.cli.output import AsJson, print_output
from cilcore.cli.read_options import add_read_options
from cilcore.cli.serve import DeviceName, Lanes, Plugins
from cilcore.cli.verdict import print_results
from cilcore.cli.views import print_failures
from cilcore.client.progress import open_progress_bar
from cilcore.client.terminal import print_message
from cilcore.errors import CilError, InvalidInput
from cilcore.extras import require_extra
from cilcore.jsontypes import Json
from cilcore.service.supervisor import limit_shutdown_time
from cilcore.stats.formatting import format_failures


@require_extra("train")
@add_read_options()
def run_spec(
    spec: SpecFile,
    data: Annotated[
        list[str] | None, typer.Option(metavar="NAME=PATH", help="Read dataset NAME from PATH. May be repeated.")
    ] = None,
    preview: AsPreview = False,
    device: DeviceName = "auto",
    lanes: Lanes = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Store results in DIR, and resume from it.")] = None,
    shard: Annotated[str, typer.Option(metavar="I/N", help="Run part I of N, counting from 0.")] = "0/1",
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace the study in --out if this spec lacks some of its runs.")
    ] = False,
    plugin: Plugins = None,
    as_json: AsJson = False,
    **read_options: Any,
) -> None:
    """Run a spec in this process, with no service."""
    document = read_spec(spec)
    sources = dict(map(_parse_data_source, data or []))
    shard_range = _parse_shard(shard)
    options = parse_read_options(**read_options)
    if preview:
        if len(sources) != 1:
            raise InvalidInput("--preview", "requires exactly one --data option")
        show_preview(next(iter(sources.values())), options=options, as_json=as_json)
        return

    from cilcore.runner.study import run_study

    with limit_shutdown_time(raise_on_sigterm=True), open_progress_bar() as update:
        outcome = run_study(
            document,
            data=sources,
            device=device,
            lanes=lanes,
            out=out,
            shard=shard_range,
            plugins=plugin or (),
            replace=replace,
            progress=update,
            **dict(options),
        )
    for note in outcome.notes:
        print_message(Console(stderr=True), note, "yellow")
    from cilcore.client.local_source import LocalSource

    source = LocalSource(outcome.stored, lambda: outcome.stored_runs)
    runs = list(source.reader.read_runs(range(len(outcome.study.arms))))
    report = source.get_statistic("report")
    print_output({"items": runs, "total": len(runs), "report": report}, as_json, _print_outcome)
    if failed := [run for run in outcome.runs if run.error]:
        raise CilError(format_failures(len(failed), failed[0].arm, failed[0].error))


def _print_outcome(console: Console, outcome: Json) -> None:
    if any(run["status"] == "succeeded" for run in outcome["items"]):
        print_results(console, outcome["report"])
    print_failures(console, outcome["items"])


def _parse_data_source(text: str) -> tuple[str, Path]:
    name, _, path = text.partition("=")
    if not (name and path):
        raise InvalidInput("--data", f"must be NAME=PATH, not {text!r}")
    return name, Path(path).expanduser()


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise InvalidInput("--shard", f"must be I/N with I from 0 to N-1, not {text!r}")
    return int(match[1]), int(match[2])
