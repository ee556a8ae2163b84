"""Read the results in run directories or a bundle in this process, with the service's statistics and exports."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from cilcore.client import models
from cilcore.client.sources import OpenExport, ResultsSource, Statistic
from cilcore.errors import InvalidInput, NotFound
from cilcore.export.formats import Columns, Figure, Format, Tracker, build_file_name
from cilcore.extras import require_extra
from cilcore.jsontypes import Json
from cilcore.results.bundle import BundledStudy
from cilcore.results.bundle_file import BundleFile, name_bundle_errors
from cilcore.results.records import format_class_order
from cilcore.results.stored_runs import StoredRun, describe_run, iter_bundle_runs, stream_bundle
from cilcore.stats.arms import build_arm_identities
from cilcore.stats.observations import find_label_index
from cilcore.stats.queries import StatisticsQuery
from cilcore.stats.results_reader import LocalResultsReader
from cilcore.storage.files import run_directory


class LocalSource(ResultsSource):
    """A study whose runs are in files or in memory.

    Args:
        study: The spec and the provenance.
        read_stored_runs: Returns the runs, in any order. It is called again for each bundle or tracker export.
        directories: The study's run directories, if any, which have its checkpoints.
    """

    def __init__(
        self,
        study: BundledStudy,
        read_stored_runs: Callable[[], Iterable[StoredRun]],
        directories: Sequence[Path] = (),
    ) -> None:
        self._study = study
        self._read_stored_runs = read_stored_runs
        self.directories = directories

    @cached_property
    def reader(self) -> LocalResultsReader:
        """A snapshot of the runs, which is read on first use."""
        describe = partial(describe_run, self._study)
        runs = ((run.number, describe(run).model_dump(mode="json")) for run in self._read_stored_runs())
        study = self._study.model_dump(mode="json", include={"spec", "provenance"})
        reader = LocalResultsReader(study["spec"], runs, study["provenance"])
        reader.extended |= self._study.extended
        return reader

    def get_spec(self) -> Json:
        return self.reader.spec

    def get_statistic(self, statistic: Statistic, **query: Any) -> Json:
        response = getattr(self.reader, f"get_{statistic}")(StatisticsQuery().with_fields(**query))
        return response.model_dump(mode="json")

    def iter_runs(self, tasks: bool = False, scalars: bool = False, **query: Any) -> Iterable[Json]:
        runs = self.reader.read_runs(self.reader.select_arms(StatisticsQuery().with_fields(**query)), tasks, scalars)
        if (label := query.get("class_order")) is None:
            return runs
        orders = self._study.spec.class_orders
        order = orders[find_label_index("class_order", label, list(map(format_class_order, orders)))]
        return (run for run in runs if run["class_order"] == order)

    @contextmanager
    def open_export(
        self,
        file_format: Format,
        metric: Sequence[str] | None = None,
        figure: Figure = "curves",
        columns: Columns = 1,
        **query: Any,
    ) -> Iterator[OpenExport]:
        with tempfile.TemporaryFile() as file:
            with require_extra("figures"):
                from cilcore.export.files import export_results

                if file_format != "bundle":
                    statistics_query = StatisticsQuery().with_fields(**query)
                    chunks = export_results(self.reader, file_format, statistics_query, metric or (), figure, columns)
                elif self.directories:  # They may also have the runs of other shards.
                    chunks = run_directory.stream_directories(self.directories)
                else:
                    chunks = stream_bundle(self._study, self._read_stored_runs())
                file.writelines(chunks)
            file.seek(0)
            yield build_file_name(self._study.spec.name, file_format, figure), file

    def export_to_tracker(self, tracker: Tracker, directory: Path, **options: Any) -> dict[str, int]:
        """Add the succeeded runs of the arms that `options` select. Options for tests and figures are ignored."""
        from cilcore.export.trackers import export_runs

        spec = self._study.spec.model_dump(mode="json")
        selection = {field: options.get(field) for field in ("arms", "level", "condition", "reference")}
        arms = set(StatisticsQuery().with_fields(**selection).select_arms(build_arm_identities(spec), spec["arms"]))
        runs = (run for run in self._read_stored_runs() if run.status == "succeeded" and run.arm in arms)
        return export_runs(tracker, self._study, runs, directory)

    def open_local_copy(self) -> AbstractContextManager[LocalSource]:
        return nullcontext(self)

    def get_model_fetcher(self, run_id: str) -> models.ModelFetcher:
        if not self.directories:
            raise InvalidInput("out", "is required to export a model, since only a run directory has the weights")
        return models.from_directory(run_directory.find_run_directory(self.directories, run_id), run_id)


def open_local_source(paths: Sequence[Path]) -> LocalSource:
    """Open one bundle, or the run directories of one study. Nothing is written or locked."""
    for path in paths:
        if not path.exists():
            raise NotFound(f"there is no experiment, run directory or bundle {str(path)!r}")
    if len(paths) > 1 or paths[0].is_dir():
        study = run_directory.merge_shard_studies(paths)
        return LocalSource(study, partial(run_directory.iter_runs, study, paths), paths)

    def read_stored_runs() -> Iterator[StoredRun]:
        with _open_bundle(paths[0]) as bundle:
            yield from iter_bundle_runs(bundle)

    with _open_bundle(paths[0]) as bundle:
        return LocalSource(bundle.study, read_stored_runs)


@contextmanager
def _open_bundle(path: Path) -> Iterator[BundleFile]:
    with path.open("rb") as file, name_bundle_errors(path):
        yield BundleFile(file)


def open_local_sources(paths: Mapping[str, Path]) -> dict[str, LocalSource]:
    """Open each of `paths`. Directories with equal run keys are shards, and become one source under the first name."""
    shards_by_study: dict[object, list[str]] = {}
    for name, path in paths.items():
        is_shard = len(paths) > 1 and path.is_dir()
        shards_by_study.setdefault(tuple(run_directory.require_study(path).keys) if is_shard else name, []).append(name)
    return {names[0]: open_local_source([paths[name] for name in names]) for names in shards_by_study.values()}
