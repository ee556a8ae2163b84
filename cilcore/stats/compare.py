"""Paired t-tests and Tukey's HSD on external results, which have no spec."""

from collections.abc import Sequence
from math import isfinite
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictFloat, StrictInt

from cilcore.errors import InvalidInput
from cilcore.spec import limits
from cilcore.spec.fields import Real, Section
from cilcore.stats.inference.paired import MAX_DIFFERENCES, run_paired_t_tests
from cilcore.stats.inference.tukey import run_tukey_hsd
from cilcore.stats.inference.units import DEFAULT_ALPHA
from cilcore.stats.observations import Observations
from cilcore.stats.queries import StatisticsQuery
from cilcore.stats.responses import Comparison

Text = Annotated[str, Field(min_length=1, max_length=10_000)]


class Observation(BaseModel):
    model_config = ConfigDict(extra="forbid")

    arm: Annotated[str, Field(min_length=1, max_length=limits.MAX_NAME_LENGTH)]
    condition: Annotated[str, Field(min_length=1, max_length=limits.MAX_NAME_LENGTH)] | None = Field(
        None, description="Arms are compared within each condition."
    )
    class_order: StrictInt | Text = 1
    seed: StrictInt | Text = 0
    value: StrictFloat | None = Field(description="Metric value of the run. Null if the run has no result.")


class CompareRequest(Section):
    observations: Annotated[list[Observation], Field(max_length=limits.MAX_RUNS, fail_fast=True)]
    alpha: Real = DEFAULT_ALPHA
    reference: Text | None = None
    """Name of the control arm. If set, only pairs that include it are tested."""
    arms: list[Text] | None = None
    condition: list[Text] | None = None
    lower_is_better: StrictBool = False


def compare_observations(
    observations: Sequence[Observation] | Observations,
    alpha: float = DEFAULT_ALPHA,
    reference: str | None = None,
    arms: Sequence[str] | None = None,
    lower_is_better: bool | None = None,
    condition: Sequence[str] | None = None,
    max_differences: int = MAX_DIFFERENCES,
) -> Comparison:
    """Run paired t-tests and Tukey's HSD within each condition.

    Args:
        observations: One value per run.
        alpha: Family-wise significance level within each condition.
        reference: Name of the control arm of the paired tests. By default all pairs are tested.
        arms: Names of the arms to compare. Defaults to all.
        lower_is_better: Direction of the metric. By default it is inferred from the metric's name.
        condition: Names of the conditions to include. Defaults to all.
        max_differences: Limit on the number of paired differences to compute.

    Returns:
        The results of both tests on the same runs.

    Raises:
        InvalidInput: `observations` is empty, has a duplicate run or a non-finite value, or exceeds a size limit;
            `alpha` is out of range; or a name is unknown.
    """
    columns = observations if isinstance(observations, Observations) else _build_observations(observations)
    query = StatisticsQuery(alpha=alpha, arms=arms or (), condition=condition or (), reference=reference)
    columns = columns.select_arms(query.select_arms(columns.identities)).with_metric(columns.metric, lower_is_better)
    return Comparison(
        paired=run_paired_t_tests(columns, alpha, query.reference, max_differences), tukey=run_tukey_hsd(columns, alpha)
    )


def _build_observations(rows: Sequence[Observation]) -> Observations:
    if not rows:
        raise InvalidInput("observations", "is empty")
    for index, row in enumerate(rows):
        if row.value is not None and not isfinite(row.value):
            raise InvalidInput(f"observations.{index}.value", f"{row.value} is not finite; use null for a missing run")
    return Observations.from_columns(
        arm=[row.arm for row in rows],
        condition=[row.condition for row in rows],
        class_order=[row.class_order for row in rows],
        seed=[row.seed for row in rows],
        values={"value": [row.value for row in rows]},
    )
