"""`cil export` and `cil import`."""

import shutil
import sys
from pathlib import Path
from typing import Annotated, get_args

import typer
from rich.console import Console

from cilcore.cli import views
from cilcore.cli.output import AsJson, print_output
from cilcore.cli.remote import Alpha, Arms, ClassOrder, Conditions, Levels, Reference, open_connection, open_sources
from cilcore.client.terminal import print_message
from cilcore.errors import InvalidInput
from cilcore.export.formats import FILE_TYPES, TRACKERS, Figure, choose_format
from cilcore.jsontypes import Json
from cilcore.stats.formatting import format_count

FORMAT_HELP = f"{', '.join([*FILE_TYPES, *TRACKERS])}. Default: FILE's suffix, or csv."


def export_results(
    names: Annotated[
        list[str],
        typer.Argument(metavar="ID|DIR...", help="An experiment, a bundle, or the run directories of one study."),
    ],
    file_format: Annotated[str | None, typer.Option("--format", "-f", metavar="F", help=FORMAT_HELP)] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="A file or directory. Default: stdout.")
    ] = None,
    metric: Annotated[list[str] | None, typer.Option(help="Repeat it for each column of a table.")] = None,
    figure: Annotated[str, typer.Option(help=f"For svg and pdf: {', '.join(get_args(Figure))}.")] = "curves",
    columns: Annotated[int, typer.Option(min=1, max=2, help="The number of text columns of the paper.")] = 1,
    alpha: Alpha = None,
    arm: Arms = None,
    level: Levels = None,
    condition: Conditions = None,
    reference: Reference = None,
    class_order: ClassOrder = None,
    as_json: AsJson = False,
) -> None:
    """Export results as a table, a figure or a bundle, or to an experiment tracker."""
    is_stdout = output is None or str(output) == "-"
    if file_format in TRACKERS:
        if is_stdout:
            raise InvalidInput("--output", f"must name the directory to write for the format {file_format}")
    else:
        file_format = choose_format(file_format or ("json" if as_json and output is None else None), output)
        # Output that does not suit stdout (binary data on a terminal, non-JSON with --json) goes to a file.
        needs_file = file_format != "json" if as_json else sys.stdout.isatty() and not FILE_TYPES[file_format].is_text
        is_stdout &= not (output is None and needs_file)
    (first_name, source), *others = open_sources(names).items()
    if others:
        raise InvalidInput(others[0][0], f"is not a shard of the study in {first_name}; export one study at a time")
    options: Json = {"metric": metric, "figure": figure, "columns": columns, "alpha": alpha, "arms": arm}
    options |= {"level": level, "condition": condition, "reference": reference, "class_order": class_order}
    if is_stdout:
        with source.open_export(choose_format(file_format, None), **options) as (_, file):
            return shutil.copyfileobj(file, sys.stdout.buffer)
    return print_output(source.save_export(output or Path(), file_format, **options), as_json, _print_saved)


def _print_saved(console: Console, saved: Json) -> None:
    if saved["format"] not in TRACKERS:
        return print_message(console, f"Wrote {saved['file']}.")
    existing = f", which already had {saved['existing_runs']:,} of the runs" * bool(saved["existing_runs"])
    return print_message(console, f"Added {format_count(saved['added_runs'], 'run')} to {saved['file']}{existing}.")


def import_results(
    sources: Annotated[list[Path], typer.Argument(metavar="DIR...", help="`cil run --out` directories, or a bundle.")],
    as_json: AsJson = False,
) -> None:
    """Import a bundle, or the output of `cil run`, into the service."""
    from cilcore.client import transfer

    print_output(transfer.upload_results(open_connection(), sources), as_json, views.print_experiment)
