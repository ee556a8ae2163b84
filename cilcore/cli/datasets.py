"""`cil dataset`."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.filesize import decimal

from cilcore.cli import output
from cilcore.cli.output import AsJson, print_output
from cilcore.cli.read_options import add_read_options
from cilcore.cli.remote import open_connection
from cilcore.client.progress import open_progress_bar
from cilcore.client.terminal import print_message
from cilcore.errors import InvalidInput
from cilcore.extras import require_extra

if TYPE_CHECKING:
    from cilcore.data.options import ReadOptions


AsPreview = Annotated[bool, typer.Option("--preview", help="Show how the dataset would be read, and store nothing.")]

app = typer.Typer(no_args_is_help=True, help="Add, list and delete datasets.")


def parse_read_options(**options: Any) -> ReadOptions:
    from cilcore.data.options import ReadOptions
    from cilcore.spec.fields import parse_model

    return parse_model(ReadOptions, options)


def show_preview(
    source: Path, options: ReadOptions, as_json: bool, manifest_path: Path | None = None, converter: Path | None = None
) -> None:
    from cilcore.client import transfer

    with open_progress_bar() as update:
        preview = transfer.preview_dataset(source, options, update, manifest_path, converter)
    print_output(preview, as_json, _print_preview)


@app.command("add")
@add_read_options()
def add_dataset(
    name: str,
    path: Annotated[Path, typer.Argument(help="A directory, a zip or tar, an image table, an .npz, Parquet or Arrow.")],
    preview: AsPreview = False,
    save_manifest: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With --preview, save the rows to FILE, named *.manifest.csv.")
    ] = None,
    converter: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Read PATH with this converter plug-in, on this machine.")
    ] = None,
    replace: Annotated[bool, typer.Option(help="Replace the content that NAME already has.")] = True,
    continuum: Annotated[
        str | None, typer.Option(metavar="CLASS", help="Read this continuum dataset, whose files are in PATH.")
    ] = None,
    as_json: AsJson = False,
    **read_options: Any,
) -> None:
    """Upload a dataset, or preview how it would be read."""
    from cilcore.client import transfer
    from cilcore.data.dataset_store import validate_dataset_name

    options = parse_read_options(**read_options)
    validate_dataset_name(name)
    if save_manifest and not preview:
        raise InvalidInput("--save-manifest", "requires --preview")
    if not preview:
        transfer.check_upload(connection := open_connection(), name)
    with tempfile.TemporaryDirectory() as temp_directory:
        source = Path(temp_directory) / "bridged.npz" if continuum else path
        if continuum:
            with require_extra("continuum"):
                from cilcore.learn.data.downloads import convert_continuum_to_npz

            convert_continuum_to_npz(continuum, path, source, size=options.size)
        if preview:
            show_preview(source, options, as_json, save_manifest, converter)
            return
        with open_progress_bar() as update:
            added = transfer.upload_dataset(connection, name, source, options, update, replace, converter)
    print_output(added, as_json, _print_added)


@app.command("delete")
def delete_dataset(
    name: Annotated[str, typer.Argument(help="A dataset's name, or the hash of unnamed content.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would be deleted.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete a dataset's images. Finished experiments retain their results."""
    from cilcore.client import transfer

    def print_deletion(console: Console, deleted: dict[str, Any]) -> None:
        verb = "Would delete" if dry_run else "Deleted"
        print_message(
            console, f"{verb} {deleted['name']}, freeing {decimal(deleted['freed_bytes'])}. {deleted['note']}"
        )

    print_output(transfer.delete_dataset(open_connection(), name, dry_run), as_json, print_deletion)


@app.command("list")
def list_datasets(as_json: AsJson = False) -> None:
    """List the datasets, and stored content that has no name."""
    datasets = list(open_connection().iter_items("/datasets", include_unnamed=True))
    items = [item for item in datasets if item["name"] != item["hash"]]
    unnamed = [item for item in datasets if item["name"] == item["hash"]]
    print_output({"items": items, "total": len(items), "unnamed": unnamed}, as_json, _print_datasets)


def _print_datasets(console: Console, page: dict[str, Any]) -> None:
    rows = (
        [
            item["name"],
            len(item["labels"]),
            len(item.get("domains") or ()) or "",
            f"{sum(item['train_counts']):,}",
            f"{sum(item['test_counts']):,}",
            "x".join(map(str, item["shape"])),
            "built in" if item["built_in"] else item["hash"][:8],
        ]
        for item in page["items"]
    )
    output.print_table(console, ["name"], ["classes", "domains", "train", "test", "image", "content"], rows)
    for item in page.get("unnamed", []):
        origin = f"Former content of {', '.join(item['former_names'])}" if item["former_names"] else "Unnamed content"
        image_count = sum(item["train_counts"]) + sum(item["test_counts"])
        print_message(console, f"{origin}, {image_count:,} images; free it with `cil dataset delete {item['hash']}`.")


def _print_preview(console: Console, preview: dict[str, Any]) -> None:
    labels = preview["labels"]
    train = preview["train_counts"]
    test = preview["test_counts"]
    rows = zip(labels, preview["class_names"] or [""] * len(labels), train, test, strict=True)
    output.print_table(console, ["label", "name"], ["train", "test"], rows)
    size = "x".join(map(str, preview["shape"]))
    print_message(
        console, f"{len(labels):,} classes, with {sum(train):,} training and {sum(test):,} test images of {size}."
    )
    print_message(
        console, f"The labels come from {preview['labels_from']}, and the split from {preview['split_from']}."
    )
    _print_details(console, preview)


def _print_added(console: Console, dataset: dict[str, Any]) -> None:
    _print_datasets(console, {"items": [dataset]})
    _print_details(console, dataset)


def _print_details(console: Console, dataset: dict[str, Any]) -> None:
    if domains := dataset.get("domains"):
        totals = (map(sum, dataset[f"{split}_domain_counts"]) for split in ("train", "test"))
        output.print_table(console, ["domain"], ["train", "test"], zip(domains, *totals, strict=True))
    for note in dataset["notes"]:
        print_message(console, note, "yellow")
