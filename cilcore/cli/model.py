"""`cil model`, `cil predict`, `cil learn` and `cil card`."""

import csv
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from rich.console import Console

from cilcore.cli.output import AsJson, print_output, print_table
from cilcore.cli.read_options import add_read_options
from cilcore.cli.remote import build_path, open_connection
from cilcore.cli.serve import DeviceName, Plugins
from cilcore.client.progress import open_progress_bar
from cilcore.client.terminal import print_message
from cilcore.errors import CilError, InvalidInput
from cilcore.extras import require_extra
from cilcore.jsontypes import Json
from cilcore.stats.formatting import MISSING, escape_unprintable

if TYPE_CHECKING:
    from cilcore.client.models import ModelFetcher
    from cilcore.learn.model import Model

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="A .safetensors file of `cil model` or `cil learn`.")]
AllowChanged = Annotated[
    bool, typer.Option("--allow-changed", help="Accept a plug-in that was edited after the model was trained.")
]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="FILE")]


@require_extra("train")
def export_model(
    run: Annotated[
        str | None,
        typer.Argument(
            metavar="RUN", help="A run, as `cil results ID --runs` shows it; with --arm, an ID; or a model to convert."
        ),
    ] = None,
    output: Output = Path("model.safetensors"),
    arm: Annotated[str | None, typer.Option(metavar="NAME", help="Use this arm's first finished run.")] = None,
    condition: Annotated[str | None, typer.Option(metavar="NAME", help="Required if the arm has several.")] = None,
    directory: Annotated[
        Path | None, typer.Option("--from", metavar="DIR", help="A `cil run --out` directory.")
    ] = None,
    resumable: Annotated[
        bool, typer.Option("--resumable", help="Include the exemplars, which are training images, for `cil learn`.")
    ] = False,
    plugin: Plugins = None,
    allow_changed: AllowChanged = False,
    as_json: AsJson = False,
) -> None:
    """Save a finished run's model, as .safetensors or .onnx."""
    from cilcore.client.models import save_model

    fetch_model = _get_model_fetcher(run, arm, condition, directory, output)
    card = save_model(fetch_model, output, resumable, plugin or (), allow_changed)
    message = f"Saved {output}." + (f" It holds {card.exemplars:,} training images." if card.exemplars else "")
    print_output({"file": str(output)}, as_json, lambda console, _: print_message(console, message))


def _get_model_fetcher(
    run: str | None, arm: str | None, condition: str | None, directory: Path | None, output: Path
) -> ModelFetcher:
    from cilcore.client import models
    from cilcore.client.local_source import open_local_source

    if condition and run and not arm:
        raise InvalidInput("--condition", "requires --arm, because a run ID already determines the condition")
    if directory and not (run and arm):
        run = run or models.find_finished_run(open_local_source([directory]).iter_runs(), arm, condition)
        return models.from_directory(directory, run)
    if directory or not run:
        raise InvalidInput("RUN", "pass a run ID, an experiment ID with --arm, or --from with a run ID or --arm")
    if not arm and (Path(run).suffix or Path(run).is_file()):
        return models.from_file(Path(run), output)
    connection = open_connection()
    if arm:
        run = models.find_finished_run(connection.iter_items(build_path(run, "runs"), tasks=False), arm, condition)
    return models.from_service(connection, run)


@require_extra("train")
def predict_images(
    file: ModelPath,
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Images, or directories to search.")],
    top: Annotated[int, typer.Option(min=1, metavar="K", help="The number of classes per image.")] = 3,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV instead of a table.")] = False,
    device: DeviceName = "auto",
    plugin: Plugins = None,
    allow_changed: AllowChanged = False,
    as_json: AsJson = False,
) -> None:
    """Predict the most probable classes of images."""
    if as_csv and as_json:
        raise InvalidInput("--csv", "cannot be combined with --json")
    images = [image for input_path in paths for image in _find_images(input_path)]
    errors = dict[int, InvalidInput]()

    from cilcore.data.samples import format_truncated_list

    top_predictions = _load_model(file, plugin, allow_changed, device).top(images, top, errors)
    items = [
        {"path": image, **predictions[0]._asdict(), "top": [prediction._asdict() for prediction in predictions]}
        for image, predictions in zip(images, top_predictions, strict=True)
        if predictions
    ]
    if as_csv:
        _print_csv(items)
    else:
        print_output({"items": items}, as_json, _print_predictions)
    if errors:
        first, *others = sorted(errors)
        suffix = f"; also unusable: {format_truncated_list(images[index] for index in others)}" if others else ""
        raise CilError(f"{errors[first]}{suffix}")


def _load_model(file: Path, plugins: list[Path] | None, allow_changed: bool, device: str) -> Model:
    from cilcore.learn.model import Model
    from cilcore.learn.runtime.allocator import enable_memory_retention

    enable_memory_retention()  # A process-wide setting, so `Model` does not change it.
    return Model(file, plugins or (), allow_changed=allow_changed, device=device)


def _find_images(input_path: Path) -> list[str]:
    from cilcore.data.readers.encoded_images import is_image
    from cilcore.data.readers.tree import build_directory_tree, check_readable

    check_readable(input_path)
    if not input_path.is_dir():
        return [str(input_path)]
    # The tree's keys are Unicode-normalized and may not exist on disk, so use the paths bound to its readers.
    readers = cast(dict[str, partial[bytes]], build_directory_tree(input_path).files)
    if not (images := sorted(read.args[0] for name, read in readers.items() if is_image(name))):
        raise InvalidInput(str(input_path), "has no images")
    return images


def _print_csv(items: list[Json]) -> None:
    from cilcore.stats.tables.cells import sanitize_formula

    fields = ("label", "name", "probability")
    ranks = range(1, 1 + max((len(item["top"]) for item in items), default=1))
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["path", *(field if rank == 1 else f"{field}_{rank}" for rank in ranks for field in fields)])
    for item in items:
        cells = [item["path"], *(prediction[field] for prediction in item["top"] for field in fields)]
        writer.writerow(sanitize_formula(escape_unprintable(cell)) if isinstance(cell, str) else cell for cell in cells)


def _print_predictions(console: Console, result: Json) -> None:
    """Pad the columns directly, since rich takes seconds to lay out thousands of rows."""
    rows = []
    for item in result["items"]:
        cells = (f"{escape_unprintable(entry['name'])} {entry['probability']:6.1%}" for entry in item["top"])
        rows.append([escape_unprintable(item["path"]), *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for path_cell, *prediction_cells in rows:
        line = "   ".join([path_cell.ljust(widths[0]), *map(str.rjust, prediction_cells, widths[1:])])
        print(line.encode(console.encoding, "backslashreplace").decode(console.encoding))


@require_extra("train")
@add_read_options(excluded_names=["size"])
def learn_classes(
    file: ModelPath,
    data: Annotated[Path, typer.Argument(help="One directory per class, or any source of `cil dataset add`.")],
    output: Output,
    test: Annotated[Path | None, typer.Option(metavar="PATH", help="Test images of the old classes.")] = None,
    device: DeviceName = "auto",
    plugin: Plugins = None,
    allow_changed: AllowChanged = False,
    as_json: AsJson = False,
    **read_options: Any,
) -> None:
    """Train a model on new classes, without its previous training images."""
    old_model = _load_model(file, plugin, allow_changed, device)
    with open_progress_bar() as update:
        new_model = old_model.learn(data, output, test=test, progress=update, **read_options)
    report = new_model.card.model_dump(mode="json", include={"accuracy", "steps"})
    print_output({"file": str(output), **report}, as_json, _print_step)


def _print_step(console: Console, result: Json) -> None:
    _print_steps(console, result["steps"])
    if excluded_count := result["steps"][-1]["excluded_test_images"]:
        print_message(
            console, f"Test images that were not scored, since the model has trained on them: {excluded_count:,}."
        )
    if result["steps"][-1]["old"] is None:
        print_message(console, "To measure forgetting, pass test images of the old classes with --test.")
    print_message(console, f"Saved {result['file']}.")


@require_extra("train")
def show_card(file: ModelPath, as_json: AsJson = False) -> None:
    """Show a model's description and its learning steps."""
    from cilcore.results.model_file import read_card

    model_card = read_card(file)

    def print_card(console: Console, document: Json) -> None:
        (height, width, _) = model_card.shape
        reason = model_card.get_resume_obstacle()
        print_message(
            console,
            f"{model_card.arm} of {model_card.experiment}: {model_card.network.kind}, on images of {width} x {height}.",
        )
        if model_card.steps:
            _print_steps(console, document["steps"])
        print_message(console, f"It holds {model_card.exemplars or 'no'} training images.")
        print_message(console, f"It cannot continue learning: {reason}." if reason else "It can continue learning.")

    print_output(model_card.model_dump(mode="json"), as_json, print_card)


def _print_steps(console: Console, steps: list[Json]) -> None:
    from cilcore.data.samples import format_truncated_list

    def format_row(number: int, step: Json) -> list[object]:
        prefixes = {"added": "", "more_of": "more of "}
        classes = [prefix + format_truncated_list(step[field]) for field, prefix in prefixes.items() if step[field]]
        measurements = [(step["new"], "after"), (step["old"], "before"), (step["old"], "after")]
        accuracies = (
            f"{accuracy[field]:.1%} of {accuracy['images']:,}" if accuracy else MISSING
            for accuracy, field in measurements
        )
        return [f"{number}. {step['source']}", "; ".join(classes), f"{step['images']:,}", *accuracies]

    rows = (format_row(number, step) for number, step in enumerate(steps, 1))
    print_table(console, ["Step", "Classes"], ["Images", "New classes", "Old, before", "Old, after"], rows)
