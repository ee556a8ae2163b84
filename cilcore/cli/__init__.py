"""The `cil` command. Each subcommand imports its libraries lazily, to keep start-up fast."""

import os
import sys
from collections.abc import Callable
from typing import Any

import typer

from cilcore import __version__
from cilcore.cli import (
    administration,
    bench,
    check,
    compare,
    datasets,
    experiments,
    export,
    methods,
    model,
    run_command,
    serve,
    tokens,
    weights,
)
from cilcore.cli.help_format import HelpFormatGroup
from cilcore.errors import CilError, InvalidInput
from cilcore.extras import require_extra
from cilcore.learn.runtime.allocator import use_single_arena
from cilcore.stats.formatting import escape_unprintable

PANELS: dict[str, dict[str, Callable[..., None]]] = {
    "Start": {"demo": serve.run_demo, "up": serve.run_service},
    "Studies": {
        "plan": experiments.plan_experiment,
        "submit": experiments.submit_experiment,
        "list": experiments.list_experiments,
        "status": experiments.show_status,
        "watch": experiments.watch_experiment,
        "logs": experiments.show_logs,
        "results": experiments.show_results,
        "cancel": experiments.cancel_experiment,
        "retry": experiments.retry_experiment,
        "extend": experiments.extend_experiment,
        "delete": experiments.delete_experiment,
        "export": export.export_results,
        "import": export.import_results,
    },
    "Models": {
        "model": model.export_model,
        "predict": model.predict_images,
        "learn": model.learn_classes,
        "card": model.show_card,
    },
    "Without a service": {
        "run": run_command.run_spec,
        "methods": methods.list_methods,
        "check": check.check_plugin_file,
        "compare": compare.compare_table,
        "bench": require_extra("all")(bench.run_benchmarks),
    },
    "Operate": {
        "api": serve.serve_api,
        "worker": serve.run_worker,
        "migrate": serve.migrate_database,
        "workers": administration.list_workers,
        "disk": administration.show_disk_usage,
        "prune": administration.prune_experiment,
        "link": administration.print_link,
    },
}

app = typer.Typer(cls=HelpFormatGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for panel, commands in PANELS.items():
    for name, command in commands.items():
        app.command(name, rich_help_panel=panel)(command)
app.add_typer(datasets.app, name="dataset", rich_help_panel="Studies")
app.add_typer(weights.app, name="weights", rich_help_panel="Studies")
app.add_typer(tokens.app, name="token", rich_help_panel="Operate")


@app.callback(invoke_without_command=True)
def handle_global_options(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
    """Class-incremental studies, from spec to verdict."""
    if version:
        print(__version__)
        raise typer.Exit


def main() -> None:
    use_single_arena()
    try:
        exit_code = app(prog_name="cil", standalone_mode=False)
        sys.stdout.flush()
        sys.exit(exit_code)
    except BrokenPipeError:  # As in `cil ... | head`. The redirection prevents a second error in the flush at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except typer.TyperException as error:
        _exit_with_usage_error(error)
    except InvalidInput as error:
        _exit_with_error(_format_input_errors([error, *error.others]))
    except (CilError, OSError) as error:
        has_filename = isinstance(error, OSError) and error.filename
        _exit_with_error(
            f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and has_filename else str(error)
        )


def _format_input_errors(errors: list[InvalidInput]) -> str:
    fields_by_message: dict[str, list[str]] = {}
    for error in errors:
        fields_by_message.setdefault(error.cause.partition("\n")[0], []).append(error.field)
    return "; also ".join(
        str(InvalidInput(", ".join(filter(None, fields)), message)) for message, fields in fields_by_message.items()
    )


def _exit_with_usage_error(error: Any) -> None:
    """Exit with code 2. `cil` without arguments has already printed its help, and its error has no message."""
    if not (message := error.format_message()):
        sys.exit(2)
    context = getattr(error, "ctx", None)
    _exit_with_error(" ".join(message.split()) + (f" See `{context.command_path} --help`." if context else ""), 2)


def _exit_with_error(message: str, exit_code: int = 1) -> None:
    print("error:", escape_unprintable(message.partition("\n")[0]), file=sys.stderr)
    sys.exit(exit_code)
