"""Save a run's model. Steps that need torch run on the client, because the API process does not import it."""

from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, TYPE_CHECKING
from urllib.parse import quote

from cilcore.data.samples import format_truncated_list
from cilcore.errors import InvalidInput, NotFound
from cilcore.extras import require_extra
from cilcore.jsontypes import Json
from cilcore.results.model_file import ModelCard, ModelFile, check_distinct_paths, is_onnx
from cilcore.results.model_output import write_model
from cilcore.spec.fields import suggest_name

if TYPE_CHECKING:
    from cilcore.client.connection import Connection

ModelFetcher = Callable[[IO[bytes], bool], object]
"""Writes a model to an open file. The second argument is `resumable`."""


def from_service(connection: Connection, run_id: str) -> ModelFetcher:
    path = f"/runs/{quote(run_id, safe='')}/model"
    return lambda file, resumable: connection.send_request(
        "GET", path, output_file=file, params={"resumable": resumable}
    )


def from_directory(directory: Path, run_id: str) -> ModelFetcher:
    from cilcore.storage.files.run_directory import export_model

    return lambda file, resumable: file.write(export_model(directory, run_id, resumable))


def from_file(model: Path, output: Path) -> ModelFetcher:
    check_distinct_paths(model, output)

    def fetch_model(file: IO[bytes], resumable: bool) -> None:
        stored = ModelFile.from_path(model)
        if resumable and (reason := stored.card.get_resume_obstacle()):
            raise InvalidInput(str(model), f"cannot continue learning: {reason}")
        file.write((stored if resumable else stored.strip_exemplars()).to_bytes())

    return fetch_model


def find_finished_run(runs: Iterable[Json], arm: str | None, condition: str | None) -> str:
    """Return the ID of the first succeeded run of `arm`, which may be None if only one arm has such a run.

    Choosing the best run instead would bias the accuracy on the model's card.
    """
    run_ids_by_arm: dict[str, dict[str | None, str | None]] = {}
    for run in runs:
        run_id_by_condition = run_ids_by_arm.setdefault(run["arm"], {})
        run_id_by_condition[run["condition"]] = run_id_by_condition.get(run["condition"]) or (
            run["id"] if run["status"] == "succeeded" else None
        )
    finished_arms = [name for name, run_id_by_condition in run_ids_by_arm.items() if any(run_id_by_condition.values())]
    if arm is None and len(finished_arms) != 1:
        raise InvalidInput(
            "arm", f"is required; arms with a finished run: {format_truncated_list(finished_arms, 20) or 'none'}"
        )
    if (arm := finished_arms[0] if arm is None else arm) not in finished_arms:
        raise NotFound(f"there is no finished run of an arm {arm!r}; {suggest_name(arm, finished_arms)}")
    run_id_by_condition = run_ids_by_arm[arm]
    if condition is None and len(run_id_by_condition) > 1:
        raise InvalidInput(
            "condition", f"is required, since {arm} has several: {format_truncated_list(run_id_by_condition, 20)}"
        )
    if not (run_id := run_id_by_condition.get(next(iter(run_id_by_condition)) if condition is None else condition)):
        finished_conditions = [name for name, run in run_id_by_condition.items() if name and run]
        raise NotFound(
            f"{arm} has no finished run in a condition {condition!r}; {suggest_name(condition, finished_conditions)}"
        )
    return run_id


@require_extra("train")
def save_model(
    fetch_model: ModelFetcher,
    output: Path,
    resumable: bool = False,
    plugins: Iterable[Path] = (),
    allow_changed: bool = False,
) -> ModelCard:
    """Fetch a model and write it to `output`: as ONNX if the suffix is .onnx, and otherwise as safetensors.

    Only ONNX uses `plugins` and `allow_changed`. Returns the model's card.
    """
    if resumable and is_onnx(output):
        raise InvalidInput(str(output), "ONNX cannot continue learning; save a resumable model as .safetensors")
    with TemporaryDirectory(prefix="cilcore-") as temp_directory:
        with (temp_path := Path(temp_directory) / "model").open("w+b") as file:
            fetch_model(file, resumable)
        model = ModelFile.from_path(temp_path)
    if model.lacks_backbone:
        from cilcore.learn.inference.requirements import ensure_backbone

        model = ensure_backbone(model)
    if is_onnx(output):
        from cilcore.learn.inference.onnx_export import to_onnx
        from cilcore.learn.inference.requirements import check_components
        from cilcore.learn.plugins.loading import load_plugins

        load_plugins(plugins)
        check_components(model.card.requires, str(output), allow_changed)
        write_model(output, to_onnx(model), model.card)
    else:
        write_model(output, model.to_bytes(), model.card)
    return model.card
