"""`cilcore.run`, the Python equivalent of `cil run`, and `cilcore.open_results`."""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from cilcore.client.local_source import LocalSource, open_local_source
from cilcore.client.progress import open_progress_bar
from cilcore.client.results import Results
from cilcore.client.specs import PathLike, SpecLike, to_document, to_path
from cilcore.errors import CilError, InvalidInput
from cilcore.extras import require_extra
from cilcore.stats.formatting import format_failures

if TYPE_CHECKING:
    from cilcore.runner.study import StudyResult


class LocalResults(Results):
    """A snapshot of the results of `run`, a run directory or a bundle.

    Attributes:
        name: The name in the spec.
        out: The run directory, or None. Models can be exported only if it is set.
    """

    def __init__(self, source: LocalSource) -> None:
        super().__init__(source)
        self.name: str = source.reader.spec["name"]  # This takes the snapshot.
        self.out = source.directories[0] if source.directories else None

    def __repr__(self) -> str:
        statuses = [run["status"] for run in self._source.iter_runs()]
        return f"<LocalResults {self.name!r}: {statuses.count('succeeded'):,} of {len(statuses):,} runs succeeded>"


def open_results(path: PathLike, *shards: PathLike) -> LocalResults:
    """Read stored results, without a service, a dataset, plug-ins or torch. Nothing is written to `path`.

    Args:
        path: An `out` directory of `run`, which may still be running, or a bundle.
        *shards: The `out` directories of the study's other shards.

    Returns:
        The results as they are now.

    Raises:
        InvalidInput: A path is not a valid output directory or bundle, or `shards` have another study.
        NotFound: A path does not exist.
    """
    return LocalResults(open_local_source([to_path(source).absolute() for source in (path, *shards)]))


def run(
    spec: SpecLike,
    *,
    data: Mapping[str, PathLike] | PathLike | None = None,
    out: PathLike | None = None,
    device: str = "auto",
    lanes: int | None = None,
    shard: tuple[int, int] = (0, 1),
    plugins: Iterable[PathLike] = (),
    replace: bool = False,
    progress: bool = True,
    **options: Any,
) -> LocalResults:
    """Run a study in this process, without a service.

    Args:
        spec: A dict, or the path of a YAML file, a JSON file or a bundle.
        data: The path of the spec's dataset, or a mapping from dataset names to paths.
        out: Directory for results and checkpoints. A later call with the same directory resumes from it.
        device: "auto", "cpu", "cuda" or "cuda:N".
        lanes: Number of stages to train concurrently. The default depends on the device.
        shard: `(i, n)` runs part i of n, counting from 0.
        plugins: Python files that register components.
        replace: Replace the study in `out` if `spec` lacks some of its runs.
        progress: Show a progress bar.
        **options: How `data` is read, as in `Client.add_dataset`.

    Returns:
        The results, including failed runs. If some runs fail, a `UserWarning` is emitted.

    Raises:
        InvalidInput: The spec, the data or an argument is invalid.
        CilError: Every run failed, `out` has an incompatible study, or the `train` extra is not installed.
    """
    document = to_document(spec)
    output_directory = None if out is None else to_path(out).resolve()
    if not 0 <= shard[0] < shard[1]:
        raise InvalidInput("shard", f"must be (i, n) with i from 0 to n - 1, not {shard}")
    if lanes is not None and lanes < 1:
        raise InvalidInput("lanes", f"must be at least 1, not {lanes}")
    if data is not None and not isinstance(data, Mapping):
        data = {document.setdefault("dataset", "data"): data}

    with require_extra("train"):
        from cilcore.runner.study import run_study

    with open_progress_bar() if progress else nullcontext(lambda *_: None) as update:
        outcome = run_study(
            document,
            data={name: to_path(path) for name, path in (data or {}).items()},
            device=device,
            lanes=lanes,
            out=output_directory,
            shard=shard,
            plugins=[to_path(plugin) for plugin in plugins],
            replace=replace,
            progress=update,
            **options,
        )
    _emit_warnings(outcome)
    directories = [output_directory] if output_directory else []
    return LocalResults(LocalSource(outcome.stored, lambda: outcome.stored_runs, directories))


def _emit_warnings(outcome: StudyResult) -> None:
    """Warn about notes and failed runs. Raise only if all runs failed, since an exception discards the results."""
    notes = list(outcome.notes)
    if failed := [run for run in outcome.runs if run.error]:
        notes.append(format_failures(len(failed), failed[0].arm, failed[0].error))
        if len(failed) == len(outcome.runs):
            raise CilError(notes[-1])
    for note in notes:
        warnings.warn(note, stacklevel=3)
