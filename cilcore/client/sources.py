"""One interface to the results of an experiment, a run directory or a bundle, for the CLI and the Python client."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Literal, cast

from cilcore.client import transfer
from cilcore.client.connection import Connection, build_experiment_path
from cilcore.export.formats import TRACKERS, Format, Tracker, choose_format
from cilcore.jsontypes import Json

if TYPE_CHECKING:
    from cilcore.client.local_source import LocalSource
    from cilcore.client.models import ModelFetcher

Statistic = Literal["report", "summary", "curves", "paired", "tukey", "effects", "trials"]
OpenExport = tuple[str, IO[bytes]]
"""The default file name of an export, and its content."""


class ResultsSource(ABC):
    """The results of one study. Keywords are the API's query parameters, and a value of None is ignored."""

    @abstractmethod
    def get_spec(self) -> Json: ...

    @abstractmethod
    def get_statistic(self, statistic: Statistic, **query: Any) -> Json: ...

    @abstractmethod
    def iter_runs(self, tasks: bool = False, scalars: bool = False, **query: Any) -> Iterable[Json]: ...

    @abstractmethod
    def open_export(self, file_format: Format, **options: Any) -> AbstractContextManager[OpenExport]: ...

    @abstractmethod
    def open_local_copy(self) -> AbstractContextManager[LocalSource]:
        """Open the stored records, which the trackers and a comparison with local results require."""

    @abstractmethod
    def get_model_fetcher(self, run_id: str) -> ModelFetcher: ...

    def save_export(self, target: Path, requested_format: str | None, **options: Any) -> Json:
        """Write an export to `target`. Return its `file` and `format`, and its `bytes` or a tracker's run counts."""
        if requested_format in TRACKERS:
            with self.open_local_copy() as source:
                run_counts = source.export_to_tracker(cast(Tracker, requested_format), target, **options)
            return {"file": str(target), "format": requested_format, **run_counts}
        file_format = choose_format(requested_format, target)
        with self.open_export(file_format, **options) as (name, file):
            return {"file": str(transfer.save_file(name, file, target)), "format": file_format, "bytes": file.tell()}


class ServiceSource(ResultsSource):
    """An experiment on a service. Every call sends a request."""

    def __init__(self, connection: Connection, experiment_id: str) -> None:
        self.connection = connection
        self._id = experiment_id

    def get_spec(self) -> Json:
        return self.connection.get_json(build_experiment_path(self._id))["spec"]

    def get_statistic(self, statistic: Statistic, **query: Any) -> Json:
        return self.connection.get_json(build_experiment_path(self._id, statistic), **query)

    def iter_runs(self, tasks: bool = False, scalars: bool = False, **query: Any) -> Iterable[Json]:
        path = build_experiment_path(self._id, "runs")
        return self.connection.iter_items(path, tasks=tasks, scalars=scalars, **query)

    def open_export(self, file_format: Format, **options: Any) -> AbstractContextManager[OpenExport]:
        return transfer.download_export(self.connection, self._id, format=file_format, **options)

    @contextmanager
    def open_local_copy(self) -> Iterator[LocalSource]:
        from cilcore.client.local_source import open_local_source

        with tempfile.TemporaryDirectory() as directory:
            yield open_local_source([Path(self.save_export(Path(directory), "bundle")["file"])])

    def get_model_fetcher(self, run_id: str) -> ModelFetcher:
        from cilcore.client import models

        return models.from_service(self.connection, run_id)


def compare_sources(sources: Mapping[str, ResultsSource], **query: Any) -> Json:
    """Return the joint report of the arms of `sources`, whose keys are experiment IDs or paths."""
    services = [source for source in sources.values() if isinstance(source, ServiceSource)]
    if len(services) == len(sources):
        return services[0].connection.get_json("/compare", experiments=list(sources), **query)

    from cilcore.stats.cross_experiment import compare_experiments
    from cilcore.stats.queries import StatisticsQuery

    readers = {}
    for name, source in sources.items():
        with source.open_local_copy() as local_source:
            readers[name] = local_source.reader
    return compare_experiments(readers, StatisticsQuery().with_fields(**query)).model_dump(mode="json")
