"""Handles to one experiment on a service, and to a comparison of several."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import pandas as pd

from cilcore.client import frames, state_stream, transfer
from cilcore.client.connection import Connection, build_experiment_path
from cilcore.client.results import Results, Statistics
from cilcore.client.sources import ServiceSource, Statistic
from cilcore.client.specs import to_document
from cilcore.jsontypes import Json
from cilcore.results.records import Status
from cilcore.spec.study import Keep


class Experiment(Results):
    """An experiment on a service, returned by `Client`.

    Every call sends a new request, so results can be read while the experiment runs. Besides the exceptions listed in
    `Client`, every method raises `NotFound` if the experiment has been deleted.

    Attributes:
        id: The experiment's ID.
        name: The name in its spec.
    """

    def __init__(self, connection: Connection, state: Json) -> None:
        super().__init__(ServiceSource(connection, state["id"]))
        self._connection = connection
        self.id: str = state["id"]
        self.name: str = state["name"]

    def __repr__(self) -> str:
        return f"<Experiment {self.id} {self.name!r}>"

    def state(self) -> dict[str, Any]:
        """Fetch the current state.

        Returns:
            A dict that includes `status`, `progress`, `eta_seconds`, the run counts in `runs` and the resolved `spec`.
        """
        return self._connection.get_json(self._build_path())

    @property
    def status(self) -> Status:
        """The current status: "queued", "running", "succeeded", "failed" or "cancelled"."""
        return self.state()["status"]

    def wait(self, timeout: float | None = None, *, progress: bool = True, check: bool = True) -> Self:
        """Block until the experiment ends. Neither a timeout nor an interrupt stops the experiment.

        Args:
            timeout: Maximum number of seconds to wait. None waits indefinitely.
            progress: Show a progress bar.
            check: Raise an exception unless the experiment succeeds.

        Returns:
            This experiment.

        Raises:
            TimeoutError: The experiment has not ended after `timeout` seconds.
            CilError: `check` is true, and the experiment failed or was cancelled.
        """
        states = self._connection.poll_experiment(self.id, timeout)
        state = state_stream.get_final_state(state_stream.with_progress(states) if progress else states)
        if check:
            state_stream.check_succeeded(self._connection, state)
        return self

    def cancel(self) -> Self:
        """Cancel the unfinished runs. Finished runs are retained.

        Returns:
            This experiment.
        """
        self._connection.post_json(self._build_path("cancel"))
        return self

    def retry(self) -> Self:
        """Resume the runs that failed or were cancelled.

        Returns:
            This experiment.
        """
        self._connection.post_json(self._build_path("retry"))
        return self

    def extend(
        self,
        *,
        arms: Sequence[Mapping[str, Any]] | None = None,
        grid: Mapping[str, Any] | None = None,
        class_orders: int | Iterable[Any] | None = None,
        seeds: int | Iterable[int] | None = None,
    ) -> Self:
        """Add runs to the experiment. Only the new runs are trained.

        Args:
            arms: Arms to add. An arm is added to every condition, unless its `condition` field names one.
            grid: A grid whose combinations are added.
            class_orders: The new total count, or the class orders to add.
            seeds: The new total count, or the seeds to add.

        Returns:
            This experiment.

        Raises:
            InvalidInput: An argument is invalid for this experiment.
        """
        fields = {"arms": arms, "grid": grid, "class_orders": class_orders, "seeds": seeds}
        document = to_document({field: value for field, value in fields.items() if value is not None})
        self._connection.post_json(self._build_path("extend"), document)
        return self

    def prune(self, keep: Keep = "none") -> int:
        """Delete checkpoints. Results are retained.

        Args:
            keep: Which tasks' weights to retain: "all", "final" or "none".

        Returns:
            The number of bytes freed.

        Raises:
            InvalidInput: `keep` has another value.
        """
        return self._connection.post_json(self._build_path("prune"), keep=keep)["freed_bytes"]

    def delete(self) -> None:
        """Delete the experiment, and the results and checkpoints that no other experiment uses."""
        self._connection.delete_resource(self._build_path())

    def logs(self) -> pd.DataFrame:
        """Fetch the experiment's log.

        Returns:
            One row per event, oldest first, with the columns `at`, `level` and `message`.
        """
        return frames.build_frame(transfer.iter_log_events(self._connection, self.id), ("at", "level", "message"))

    def _build_path(self, action: str = "") -> str:
        return build_experiment_path(self.id, action)


class Comparison(Statistics):
    """Statistics over the arms of several experiments. An arm name that is not unique is written as NAME@ID.

    Its methods also raise `InvalidInput`, naming the field, if the selected arms differ in data or scenario.

    Attributes:
        ids: The experiments' IDs.
    """

    def __init__(self, connection: Connection, ids: Sequence[str]) -> None:
        self._connection = connection
        self.ids = list(ids)

    def __repr__(self) -> str:
        return f"<Comparison of {', '.join(self.ids)}>"

    def _get_statistic(self, statistic: Statistic, query: dict[str, Any]) -> Json:
        return self._connection.get_json("/compare", experiments=self.ids, **query)[statistic]
