"""The client of a running service."""

from typing import Any, Self
from urllib.parse import quote

import pandas as pd

from cilcore.client import frames, transfer
from cilcore.client.connection import Connection, build_experiment_path
from cilcore.client.experiment import Comparison, Experiment
from cilcore.client.progress import open_progress_bar
from cilcore.client.specs import PathLike, SpecLike, to_document, to_path
from cilcore.errors import InvalidInput


class Client:
    """A connection to a service, used as in `Client().submit(spec).wait().summary()`. It is a context manager.

    Every method that sends a request raises `CilError` if the token is invalid or lacks permission, or if the service
    is unavailable for `patience` seconds. `InvalidInput`, `NotFound` and `Conflict` are its subclasses in
    `cilcore.errors`.
    """

    def __init__(self, url: str | None = None, token: str | None = None, *, patience: float = 60) -> None:
        """Configure the connection. No request is sent.

        Args:
            url: The service's URL. The default is `CIL_URL`, or else the URL of the service in `CIL_HOME`.
            token: The bearer token. The default is `CIL_TOKEN`, or else the token in `CIL_HOME`.
            patience: Number of seconds for which each request is retried while the service is unavailable.

        Raises:
            InvalidInput: `url` or `token` is malformed.
        """
        self._connection = Connection(url, token, patience)

    def __repr__(self) -> str:
        return f"<Client of {self._connection.url}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the HTTP connections."""
        self._connection.close()

    def plan(self, spec: SpecLike, *, fresh: bool = False) -> dict[str, Any]:
        """Estimate the cost of a spec without submitting it.

        Args:
            spec: A dict, or the path of a YAML file, a JSON file or a bundle.
            fresh: Assume that no results of other experiments are reused.

        Returns:
            A dict that includes `runs`, `stages`, `images`, `estimated_seconds`, `disk_bytes` and the resolved `spec`.

        Raises:
            InvalidInput: The spec is invalid.
        """
        return self._connection.post_json("/plan", to_document(spec), fresh=fresh)

    def submit(self, spec: SpecLike, *, fresh: bool = False, key: str | None = None) -> Experiment:
        """Submit a spec, without waiting for its results.

        Args:
            spec: A dict, or the path of a YAML file, a JSON file or a bundle.
            fresh: Reuse no results of other experiments.
            key: An idempotency key. A second submission with the same key returns the first experiment.

        Returns:
            The experiment.

        Raises:
            InvalidInput: The spec or `key` is invalid.
            Conflict: `key` was used for another spec.
        """
        state = self._connection.post_json("/experiments", to_document(spec), idempotency_key=key, fresh=fresh)
        return Experiment(self._connection, state)

    def experiment(self, experiment_id: str) -> Experiment:
        """Look up an experiment.

        Args:
            experiment_id: An ID, as listed by `experiments`.

        Returns:
            The experiment.

        Raises:
            NotFound: No experiment has this ID.
        """
        return Experiment(self._connection, self._connection.get_json(build_experiment_path(experiment_id)))

    def experiments(self) -> pd.DataFrame:
        """List the experiments.

        Returns:
            One row per experiment, newest first, with `id`, `name`, `status`, `progress` and the run counts.
        """
        items = self._connection.iter_items("/experiments")
        rows = (item | {f"runs_{status}": count for status, count in item["runs"].items()} for item in items)
        counts = "runs_total", "runs_succeeded", "runs_failed"
        return frames.build_frame(rows, ("id", "name", "status", "progress", "eta_seconds", *counts, "created_at"))

    def compare(self, *experiments: Experiment | str) -> Comparison:
        """Compare the arms of several experiments. They are validated when a statistic is requested.

        Args:
            *experiments: Experiments or their IDs.

        Returns:
            An object with the methods of `Statistics`.
        """
        return Comparison(
            self._connection,
            [experiment if isinstance(experiment, str) else experiment.id for experiment in experiments],
        )

    def run_details(self, run_id: str) -> dict[str, Any]:
        """Fetch one run in full.

        Args:
            run_id: An ID, as listed by `Experiment.runs`.

        Returns:
            A dict with the run's losses, timings, device, library versions and reused stages.

        Raises:
            NotFound: No run has this ID.
        """
        return self._connection.get_json(f"/runs/{quote(run_id, safe='')}")

    def import_results(self, source: PathLike, *shards: PathLike) -> Experiment:
        """Create an experiment from results that were computed elsewhere.

        Args:
            source: A bundle file, or an `out` directory of `run`.
            *shards: The `out` directories of the study's other shards.

        Returns:
            The new experiment.

        Raises:
            InvalidInput: A path is not a valid bundle or output directory.
            OSError: `source` cannot be read.
        """
        paths = [to_path(path) for path in (source, *shards)]
        return Experiment(self._connection, transfer.upload_results(self._connection, paths))

    def add_dataset(
        self,
        name: str,
        path: PathLike,
        *,
        preview: bool = False,
        replace: bool = True,
        save_manifest: PathLike | None = None,
        converter: PathLike | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """Upload a dataset.

        Args:
            name: The name by which specs refer to the dataset.
            path: A directory, an archive, a table of images, an .npz file or a Parquet file.
            preview: Return how `path` would be read, and upload nothing.
            replace: Allow `name` to be reassigned if it has other content.
            save_manifest: With `preview`, a new *.manifest.csv file that receives the rows.
            converter: Python file of a converter plug-in, which runs in this process.
            **options: Options of `cil dataset add`, such as `size`, `skip` and `label_column`.

        Returns:
            A dict that includes `labels`, `shape`, `train_counts`, `test_counts` and `notes`.

        Raises:
            InvalidInput: `name` or an option is invalid, or `path` cannot be read as a dataset.
            Conflict: `replace` is false, and `name` has other content.
        """
        from cilcore.data.dataset_store import validate_dataset_name
        from cilcore.data.options import ReadOptions
        from cilcore.spec.fields import parse_model

        read_options = parse_model(ReadOptions, options)
        validate_dataset_name(name)
        source = to_path(path)
        converter_file = to_path(converter) if converter else None
        manifest_path = to_path(save_manifest) if save_manifest else None
        if preview:
            with open_progress_bar() as update:
                return transfer.preview_dataset(source, read_options, update, manifest_path, converter_file)
        if manifest_path:
            raise InvalidInput("save_manifest", "requires preview=True")
        transfer.check_upload(self._connection, name)
        with open_progress_bar() as update:
            return transfer.upload_dataset(
                self._connection, name, source, read_options, update, replace, converter_file
            )

    def delete_dataset(self, name: str, *, dry_run: bool = False) -> dict[str, Any]:
        """Delete a dataset's images. Finished experiments retain their results.

        Args:
            name: A dataset's name, or the hash of unnamed content.
            dry_run: Report the effect, and delete nothing.

        Returns:
            A dict with `name`, `freed_bytes`, the affected `experiments` and a `note`.

        Raises:
            NotFound: No dataset has this name.
            Conflict: An unfinished experiment uses the dataset.
        """
        return transfer.delete_dataset(self._connection, name, dry_run)

    def datasets(self, *, include_unnamed: bool = False) -> pd.DataFrame:
        """List the datasets.

        Args:
            include_unnamed: Append stored content that has no name, with its hash as `name`.

        Returns:
            One row per dataset, with `name`, the counts `classes`, `train` and `test`, `shape`, `built_in`, `hash`,
            and the names of its `domains`, if it has any.
        """
        rows = (
            item
            | {"classes": len(item["labels"]), "train": sum(item["train_counts"]), "test": sum(item["test_counts"])}
            for item in self._connection.iter_items("/datasets", include_unnamed=include_unnamed)
        )
        return frames.build_frame(rows, ("name", "classes", "train", "test", "shape", "built_in", "hash", "domains"))

    def add_weights(self, name: str, path: PathLike) -> dict[str, Any]:
        """Upload the weights of a timm backbone.

        Args:
            name: The value of `network.weights` by which specs refer to them.
            path: A safetensors file.

        Returns:
            A dict with `name`, `hash` and `size_bytes`.

        Raises:
            InvalidInput: `name` is invalid, or `path` is not a safetensors file.
        """
        return transfer.upload_weights(self._connection, name, to_path(path))

    def delete_weights(self, name: str) -> None:
        """Delete backbone weights. Finished experiments retain their results and models.

        Args:
            name: Their name, or the hash of unnamed content.

        Raises:
            NotFound: No weights have this name.
            Conflict: An unfinished experiment uses them.
        """
        transfer.delete_weights(self._connection, name)

    def weights(self) -> pd.DataFrame:
        """List the backbone weights.

        Returns:
            One row per name, with `name`, `hash` and `size_bytes`.
        """
        return frames.build_frame(self._connection.iter_items("/weights"), ("name", "hash", "size_bytes"))

    def methods(self) -> pd.DataFrame:
        """List the methods and other components that the service can run.

        Returns:
            One row per component, with `name`, `role`, `summary`, `options` and `overrides`.
        """
        return frames.build_frame(
            self._connection.iter_items("/methods"), ("name", "role", "summary", "options", "overrides")
        )

    def presets(self) -> pd.DataFrame:
        """List the presets.

        Returns:
            One row per preset, with `name`, `description` and `spec`.
        """
        return frames.build_frame(self._connection.iter_items("/presets"), ("name", "description", "spec"))

    def workers(self) -> pd.DataFrame:
        """List the running workers.

        Returns:
            One row per worker, with `id`, `host`, `device`, `device_name`, `lanes` and its current `stages`.
        """
        columns = "id", "host", "device", "device_name", "lanes", "stages"
        return frames.build_frame(self._connection.iter_items("/workers"), columns)

    def disk(self) -> dict[str, Any]:
        """Report the service's disk usage.

        Returns:
            A dict with `checkpoint_bytes`, `dataset_bytes`, `derived_bytes`, `free_bytes` and the usage per experiment
            in `experiments`.
        """
        return self._connection.get_json("/disk")
