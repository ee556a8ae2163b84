"""Routes that return summary statistics and hypothesis tests."""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query

from cilcore.garbage_collection import disable_garbage_collection
from cilcore.spec import limits
from cilcore.spec.fields import parse_model
from cilcore.stats.compare import CompareRequest, compare_observations
from cilcore.stats.cross_experiment import compare_experiments
from cilcore.stats.inference.paired import MAX_LISTED_DIFFERENCES
from cilcore.stats.inference.units import DEFAULT_ALPHA
from cilcore.stats.queries import StatisticsQuery
from cilcore.stats.responses import Comparison, Curves, Effects, Paired, Report, Summary, Tukey
from cilcore.stats.tuning_reports import SearchReport
from cilcore.storage.sql.results.reading import SqlResultsReader
from cilcore_api.requests import build_json_body_dependency, describe_request_body
from cilcore_api.service import Service, ServiceDep

router = APIRouter(tags=["statistics"])
MAX_COMPARE_BYTES = 320 * limits.MAX_RUNS  # Allows for indentation and long names.
MAX_EXPERIMENTS = 20

Alpha = Annotated[float, Query(gt=0, lt=1, description="Family-wise significance level.")]
OptionalAlpha = Annotated[
    float | None,
    Query(gt=0, lt=1, description="Family-wise significance level. Defaults to the stopping rule's, or 0.05."),
]
Arms = Annotated[list[str] | None, Query(description="Name of an arm to include. May be repeated.")]
Levels = Annotated[
    list[str] | None,
    Query(description="Grid level that arms must match, such as `selector=herding`. May be repeated."),
]
Conditions = Annotated[list[str] | None, Query(description="Name of a condition to include. May be repeated.")]
Reference = Annotated[
    str | None, Query(description="Control arm of the paired tests, which is always included. `*` tests every pair.")
]
Hidden = Annotated[list[str] | None, Query(description="Row that exported figures omit. May be repeated.")]
ClassOrder = Annotated[str | None, Query(description="Run Tukey's HSD on this order's seeds, not on order means.")]
COMPARE_REQUEST_BODY = describe_request_body(
    CompareRequest,
    two_arms_on_three_class_orders={
        "observations": [
            {"arm": arm, "class_order": order, "seed": 0, "value": value}
            for arm, values in {"random": (0.61, 0.64, 0.59), "herding": (0.63, 0.665, 0.612)}.items()
            for order, value in enumerate(values, start=1)
        ]
    },
    error_rates_against_a_reference={
        "observations": [
            {"arm": arm, "seed": seed, "value": value}
            for arm, values in {"baseline": (41.2, 43.0), "replay": (22.5, 24.1), "ours": (20.9, 21.4)}.items()
            for seed, value in enumerate(values)
        ],
        "reference": "baseline",
        "lower_is_better": True,
    },
)


async def _parse_arm_query(
    arms: Arms = None, level: Levels = None, condition: Conditions = None, reference: Reference = None
) -> StatisticsQuery:
    return StatisticsQuery(arms=arms or (), level=level or (), condition=condition or (), reference=reference)


ArmQueryDep = Annotated[StatisticsQuery, Depends(_parse_arm_query)]


async def _parse_multi_metric_query(
    arm_query: ArmQueryDep, alpha: OptionalAlpha = None, class_order: ClassOrder = None, hide: Hidden = None
) -> StatisticsQuery:
    return arm_query.with_fields(alpha=alpha, class_order=class_order, hide=hide)


MultiMetricQueryDep = Annotated[StatisticsQuery, Depends(_parse_multi_metric_query)]


async def _parse_statistics_query(query: MultiMetricQueryDep, metric: str | None = None) -> StatisticsQuery:
    return query.with_fields(metric=metric)


StatisticsQueryDep = Annotated[StatisticsQuery, Depends(_parse_statistics_query)]


def _run_query[Answer](
    service: Service,
    experiment_id: str,
    compute_response: Callable[[SqlResultsReader, StatisticsQuery], Answer],
    query: StatisticsQuery,
) -> Answer:
    """Call `compute_response` in a read transaction. A dependency would hold the connection while awaiting a thread."""
    with service.database.read() as connection:
        return compute_response(SqlResultsReader(connection, experiment_id), query)


@router.get("/experiments/{experiment_id}/summary")
def get_summary(service: ServiceDep, experiment_id: str, query: StatisticsQueryDep) -> Summary:
    """Return each arm's costs and the n, mean, SD and confidence interval of each metric, per condition."""
    return _run_query(service, experiment_id, SqlResultsReader.get_summary, query)


@router.get("/experiments/{experiment_id}/curves")
def get_curves(service: ServiceDep, experiment_id: str, query: StatisticsQueryDep) -> Curves:
    """Return the n, mean, SD and confidence interval of each arm's accuracy after each task, per condition.

    If `metric` is one of the spec's `metrics`, it replaces the accuracy.
    """
    return _run_query(service, experiment_id, SqlResultsReader.get_curves, query)


@router.get("/experiments/{experiment_id}/tukey")
def get_tukey(service: ServiceDep, experiment_id: str, query: StatisticsQueryDep) -> Tukey:
    """Run Tukey's HSD, one-way ANOVA and Shapiro-Wilk tests within each condition."""
    return _run_query(service, experiment_id, SqlResultsReader.get_tukey, query)


@router.get("/experiments/{experiment_id}/paired")
def get_paired(service: ServiceDep, experiment_id: str, query: StatisticsQueryDep) -> Paired:
    """Return the verdict, from Bonferroni-corrected paired t-tests by class order within each condition."""
    return _run_query(service, experiment_id, SqlResultsReader.get_paired, query)


@router.get("/experiments/{experiment_id}/effects")
def get_effects(service: ServiceDep, experiment_id: str, query: StatisticsQueryDep) -> Effects:
    """Test the main effects and interactions of the axes of a full factorial grid."""
    return _run_query(service, experiment_id, SqlResultsReader.get_effects, query)


@router.get("/experiments/{experiment_id}/trials")
def get_trials(service: ServiceDep, experiment_id: str, query: ArmQueryDep) -> SearchReport:
    """Return the search space, trials and best trial of each arm that has a hyperparameter search."""
    return _run_query(service, experiment_id, SqlResultsReader.get_trials, query)


@router.get("/experiments/{experiment_id}/report")
def get_report(service: ServiceDep, experiment_id: str, query: StatisticsQueryDep) -> Report:
    """Return the summary, paired t-tests and Tukey's HSD from one snapshot, which is faster than three requests."""
    return _run_query(service, experiment_id, SqlResultsReader.get_report, query)


@router.get("/compare", name="compare_experiments")
def get_comparison(
    service: ServiceDep,
    experiments: Annotated[list[str], Query(max_length=MAX_EXPERIMENTS, description="Id. Repeat for each.")],
    query: StatisticsQueryDep,
) -> Report:
    """Compare the arms of several experiments on the class orders and seeds that all of them have.

    An arm name that occurs in several experiments is qualified as `NAME@ID`. If their datasets or scenarios differ, the
    response has status 422 and names the field.
    """
    with service.database.read() as connection:
        return compare_experiments(
            {experiment_id: SqlResultsReader(connection, experiment_id) for experiment_id in experiments}, query
        )


@router.post("/compare", name="compare_observations", openapi_extra=COMPARE_REQUEST_BODY)
def post_comparison(
    document: Annotated[Any, build_json_body_dependency(MAX_COMPARE_BYTES)],
    alpha: Alpha = DEFAULT_ALPHA,
    reference: Reference = None,
    arms: Arms = None,
    condition: Conditions = None,
) -> Comparison:
    """Run paired t-tests and Tukey's HSD on posted results, without storing them. Body fields override the query."""
    query = {"alpha": alpha, "reference": reference, "arms": arms, "condition": condition}
    with disable_garbage_collection():
        request = parse_model(CompareRequest, query | document if isinstance(document, dict) else document)
        return compare_observations(**dict(request), max_differences=MAX_LISTED_DIFFERENCES)
