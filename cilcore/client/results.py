"""Base classes of `Experiment`, `LocalResults` and `Comparison`, which return results as pandas frames."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

import pandas as pd

from cilcore.client import frames, models
from cilcore.client.sources import ResultsSource, Statistic
from cilcore.client.specs import PathLike, to_path
from cilcore.client.state_stream import iter_trial_rows
from cilcore.export.formats import Columns, Figure, Format, Tracker
from cilcore.jsontypes import Json


class Scope(TypedDict, total=False):
    """Keyword arguments of every statistic and export. Equal values select the same arms in each."""

    alpha: float
    """The family-wise significance level. The default is 0.05."""
    arms: str | Sequence[str]
    """Include only these arms."""
    level: str | Sequence[str]
    """Include only the arms at these grid levels, each written as "selector=herding"."""
    condition: str | Sequence[str]
    """Include only these conditions."""
    reference: str
    """Pair every arm with this arm only."""
    class_order: int | str
    """Run Tukey's test over the seeds of this class order. The other statistics ignore it."""


def _build_query(scope: Mapping[str, Any], **extra_parameters: Any) -> Json:
    """Return the query parameters. Raise `TypeError` for an unknown option, which the service would ignore."""
    if unknown_options := sorted(scope.keys() - Scope.__optional_keys__):
        raise TypeError(
            f"unknown option {unknown_options[0]!r}; choose from {', '.join(sorted(Scope.__optional_keys__))}"
        )
    lists = {name: _to_list(scope[name]) for name in ("arms", "level", "condition") if scope.get(name) is not None}
    return {name: value for name, value in {**scope, **lists, **extra_parameters}.items() if value is not None}


def _to_list(value: str | Iterable[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)


class Statistics(ABC):
    """Statistics over arms.

    Every method raises `TypeError` for a keyword that is not in `Scope`, and `InvalidInput` for an invalid `metric` or
    `Scope` value. Every frame has the columns `unit` and `provisional`, and has the other fields of the response, such
    as `verdict`, `caveats` and `left_out`, in `attrs`.
    """

    @abstractmethod
    def _get_statistic(self, statistic: Statistic, query: Json) -> Json: ...

    def summary(self, **scope: Unpack[Scope]) -> pd.DataFrame:
        """Summarize every metric of every arm.

        Args:
            **scope: See `Scope`.

        Returns:
            One row per arm and metric, with `n`, `mean`, `sd`, the confidence interval `lower` to `upper`, and the
            arm's costs.
        """
        return frames.build_summary_frame(self._get_statistic("summary", _build_query(scope)))

    def headline(self, metric: str | None = None, **scope: Unpack[Scope]) -> str:
        """Summarize the paired test in a few words.

        Args:
            metric: The metric to test. The default is average_incremental_accuracy.
            **scope: See `Scope`.

        Returns:
            One short sentence.
        """
        return str(self._get_paired_test(metric, scope)["headline"])

    def verdict(self, metric: str | None = None, **scope: Unpack[Scope]) -> str:
        """Describe the result of the paired test.

        Args:
            metric: The metric to test. The default is average_incremental_accuracy.
            **scope: See `Scope`.

        Returns:
            The verdict, followed by its caveats.
        """
        response = self._get_paired_test(metric, scope)
        return " ".join([response["verdict"], *response["caveats"]])

    def ranking(self, metric: str | None = None, **scope: Unpack[Scope]) -> pd.DataFrame:
        """Rank the arms within each condition.

        Args:
            metric: The metric to rank by. The default is average_incremental_accuracy.
            **scope: See `Scope`.

        Returns:
            One row per arm, best first, with `mean`, `sd`, `rank`, `among_best` and the costs. Arms that are bounds are
            in `attrs["bounds"]`.
        """
        return frames.build_ranking_frame(self._get_paired_test(metric, scope))

    def mean_ranks(self, metric: str | None = None, **scope: Unpack[Scope]) -> pd.DataFrame:
        """Average each arm's rank over the conditions.

        Args:
            metric: The metric to rank by. The default is average_incremental_accuracy.
            **scope: See `Scope`.

        Returns:
            One row per arm that has results in every condition, with `mean_rank`. Friedman's test is in
            `attrs["friedman"]`.
        """
        return frames.build_mean_ranks_frame(self._get_paired_test(metric, scope))

    def paired(self, metric: str | None = None, **scope: Unpack[Scope]) -> pd.DataFrame:
        """Run paired t-tests with the Bonferroni correction.

        Args:
            metric: The metric to test. The default is average_incremental_accuracy.
            **scope: See `Scope`.

        Returns:
            One row per pair of arms, with `meandiff`, `lower`, `upper`, `p_adj`, `reject`, `effect_size` and
            `more_needed`.
        """
        return frames.build_paired_frame(self._get_paired_test(metric, scope))

    def differences(self, metric: str | None = None, **scope: Unpack[Scope]) -> pd.DataFrame:
        """List the differences that the paired tests use.

        Args:
            metric: The metric to compare. The default is average_incremental_accuracy.
            **scope: See `Scope`.

        Returns:
            One row per pair of arms and class order, with the difference in `meandiff`.

        Raises:
            InvalidInput: There are too many differences to list. Pass `arms` or `reference`.
        """
        return frames.build_differences_frame(self._get_paired_test(metric, scope))

    def tukey(self, metric: str | None = None, **scope: Unpack[Scope]) -> pd.DataFrame:
        """Run Tukey's HSD test.

        Args:
            metric: The metric to test. The default is average_incremental_accuracy.
            **scope: See `Scope`.

        Returns:
            One row per pair of arms, with `meandiff`, `lower`, `upper`, `p_adj` and `reject`. The ANOVA is in
            `attrs["anova"]`.
        """
        return frames.build_tukey_frame(self._get_statistic("tukey", _build_query(scope, metric=metric)))

    def groups(self, metric: str | None = None, **scope: Unpack[Scope]) -> pd.DataFrame:
        """Describe the groups of Tukey's test.

        Args:
            metric: The metric to test. The default is average_incremental_accuracy.
            **scope: See `Scope`.

        Returns:
            One row per arm, with `n`, `mean`, `sd` and the Shapiro-Wilk p-value `shapiro_p`.
        """
        return frames.build_groups_frame(self._get_statistic("tukey", _build_query(scope, metric=metric)))

    def _get_paired_test(self, metric: str | None, scope: Scope) -> Json:
        return self._get_statistic("paired", _build_query(scope, metric=metric))


class Results(Statistics):
    """The results of one study."""

    def __init__(self, source: ResultsSource) -> None:
        self._source = source

    def _get_statistic(self, statistic: Statistic, query: Json) -> Json:
        return self._source.get_statistic(statistic, **query)

    @property
    def spec(self) -> Json:
        """The resolved spec, with every default filled in."""
        return self._source.get_spec()

    def runs(self) -> pd.DataFrame:
        """List the runs.

        Returns:
            One row per run, of any status, with its metrics, its costs and its level on each grid axis.
        """
        return frames.build_runs_frame(self._source.iter_runs(), self.spec)

    def tasks(self) -> pd.DataFrame:
        """List the evaluated tasks.

        Returns:
            One row per evaluated task of each run, with `task`, `classes`, `accuracy` and `train_seconds`.
        """
        with self._source.open_export("tasks-csv") as (_, file):
            return frames.read_tasks_frame(file)

    def scalars(self) -> pd.DataFrame:
        """List the values that the methods logged with `log_scalar`.

        Returns:
            One row per value, with its run, `task`, `epoch`, `name` and `value`. `epoch` counts from 1 over all phases
            of the task, and is missing for a value of `task.log_scalar`.
        """
        return frames.build_scalars_frame(self._source.iter_runs(scalars=True))

    def curves(self, metric: str | None = None, **scope: Unpack[Scope]) -> pd.DataFrame:
        """Summarize the accuracy, or another metric, after each task.

        Args:
            metric: One of the spec's `metrics`. The default is the accuracy.
            **scope: See `Scope`.

        Returns:
            One row per arm and task, with `n`, `mean`, `sd` and the confidence interval `lower` to `upper`.
        """
        return frames.build_curves_frame(self._get_statistic("curves", _build_query(scope, metric=metric)))

    def effects(self, metric: str | None = None, **scope: Unpack[Scope]) -> pd.DataFrame:
        """Test the main effects and interactions of a full grid.

        Args:
            metric: The metric to test. The default is average_incremental_accuracy.
            **scope: See `Scope`.

        Returns:
            One row per effect, with `f`, `epsilon`, `p_adj` and `reject`. The mean of each level is in
            `attrs["means"]`.
        """
        return frames.build_effects_frame(self._get_statistic("effects", _build_query(scope, metric=metric)))

    def trials(self, **scope: Unpack[Scope]) -> pd.DataFrame:
        """List the trials of the hyperparameter searches.

        Args:
            **scope: See `Scope`.

        Returns:
            One row per trial, with `state`, the validation `score` after `tasks` tasks, a finalist's mean
            `finalist_score`, and one column per searched field. It has no `unit`, `provisional` or `attrs`.
        """
        return pd.DataFrame(list(iter_trial_rows(self._get_statistic("trials", _build_query(scope)))))

    def export(
        self,
        path: PathLike = ".",
        format: Format | Tracker | None = None,
        *,
        metric: str | Sequence[str] = (),
        figure: Figure = "curves",
        columns: Columns = 1,
        **scope: Unpack[Scope],
    ) -> Path:
        """Write the results as a table, a figure or a bundle, or add the runs to a tracker's directory.

        Args:
            path: The output file, or an existing directory in which to create one. For a tracker, its directory.
            format: A format of `cil export`, such as "csv", "latex", "pdf", "bundle" or "tensorboard". The default
                follows from the suffix of `path`, or is "csv".
            metric: The metrics of a table's columns, or the metric of a figure.
            figure: The plot for "svg" and "pdf", such as "curves", "intervals" or "tukey".
            columns: The number of text columns of the paper that a table or figure is for: 1 or 2.
            **scope: See `Scope`.

        Returns:
            The path of the written file or directory.

        Raises:
            InvalidInput: An argument is invalid.
            CilError: The format requires an extra that is not installed.
            OSError: `path` cannot be written.
        """
        query = _build_query(scope, metric=_to_list(metric), figure=figure, columns=columns)
        return Path(self._source.save_export(to_path(path), format, **query)["file"])

    def save_model(
        self,
        path: PathLike = "model.safetensors",
        run: str | None = None,
        *,
        arm: str | None = None,
        condition: str | None = None,
        resumable: bool = False,
        plugins: Iterable[PathLike] = (),
    ) -> Path:
        """Save the model of one run.

        Args:
            path: The output file. The format is ONNX if the suffix is .onnx, and otherwise safetensors.
            run: The run's ID. The default is the first finished run of `arm`.
            arm: Required without `run` if several arms have a finished run.
            condition: Required without `run` if the arm runs in several conditions.
            resumable: Include the exemplars, which are training images that `Model.learn` needs.
            plugins: The run's plug-in files. Only ONNX needs them.

        Returns:
            The path of the written file.

        Raises:
            InvalidInput: `arm` or `condition` is required, `resumable` is combined with ONNX, `path` must not be
                overwritten, or `cilcore.run` was called without `out`.
            NotFound: No finished run matches.
            Conflict: The run's weights were not retained, or the model cannot be made resumable.
        """
        fetch_model = self._source.get_model_fetcher(
            run or models.find_finished_run(self._source.iter_runs(), arm, condition)
        )
        models.save_model(fetch_model, to_path(path), resumable, list(map(to_path, plugins)))
        return to_path(path)
