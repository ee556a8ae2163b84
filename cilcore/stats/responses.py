"""Response models of the statistics. An undefined number is null and has a `reason`; it is never NaN.

Lists are flat: every item has a `condition`, and the items of one condition are adjacent.
"""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, computed_field

from cilcore.spec.dataset_info import Label

OrderUnit = Literal["class_order", "domain_order"]
Unit = Literal[OrderUnit, "seed"]
ExclusionReason = Literal["failed", "cancelled", "skipped", "undefined", "unpaired", "incomplete", "unfinished"]
CurveAxis = Literal["classes", "domains", "tasks"]
PairOutcome = Literal["differs", "equal", "open", "untested"]
Finding = Literal["winner", "equal", "open", "too_early", "none"]
NoteKind = Literal[
    "provisional",
    "sample_size",
    "anytime_valid",
    "validation",
    "scoring",
    "metric_options",
    "generators",
    "versions",
    "tuning",
    "tuned_values",
    "tuning_warning",
    "stopping",
    "open_pairs",
    "saved_runs",
    "excluded",
    "one_order",
    "unbalanced",
    "experiments",
]


class ResponseModel(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, json_schema_serialization_defaults_required=True)


class ConditionScoped(ResponseModel):
    condition: str | None = Field(None, description="Condition name. Null if the study has only one condition.")


class ArmIdentity(ConditionScoped):
    """An arm in one condition, with the display properties that all interfaces use."""

    name: str
    row: str = Field(description="Name of the arm across conditions, which labels its table row.")
    bound: bool = Field(False, description="If true, the arm is displayed but neither ranked nor tested.")
    colour: int = Field(description="Palette index of the row, independent of the selected arms.")
    levels: dict[str, str] = Field({}, description="The row's level on each grid axis that does not define conditions.")


class Costs(ResponseModel):
    """Resource use of an arm. Each field is the mean over its succeeded runs."""

    memory_bytes: int | None = Field(description="Size of the retained state after the last task, without the network.")
    parameters: int | None = Field(description="Parameter count of the network after the last task.")
    trainable_parameters: int | None = Field(description="Number of parameters that training updates.")
    total_bytes: int | None = Field(description="Size of the weights and the retained state after the last task.")
    inference_flops: int | None = Field(description="Floating-point operations to classify one image.")
    train_seconds: float | None = Field(description="Training time of one run, including shared stages.")


class ExcludedRun(ConditionScoped):
    arm: str
    class_order: Label
    seed: Label
    why: ExclusionReason


class ExcludedRuns(ResponseModel):
    """Counts of the runs that are excluded from the statistics, by reason."""

    total: int
    failed: int
    cancelled: int
    skipped: int = Field(description="Not started by the stopping rule, because a compared arm has no result.")
    undefined: int = Field(description="Succeeded, but the metric has no value.")
    unpaired: int = Field(description="No compared arm has a result for the same class order and seed.")
    incomplete: int = Field(description="Succeeded, but other seeds of the same arm and class order are pending.")
    unfinished: int
    runs: list[ExcludedRun] = Field(description="The first 20 excluded runs, with failed runs first.")


class Note(ResponseModel):
    """A caveat. Interfaces select and position it by its `kind`."""

    kind: NoteKind
    text: str


class StatisticsResponse(ResponseModel):
    unit: Unit = Field(description="Independent unit that `n` counts. A class order's value is its mean over seeds.")
    alpha: float
    provisional: bool = Field(description="Some runs are queued, running or cancelled.")
    extended: bool = Field(description="The study was extended after results existed.")
    evaluate_on: Literal["test", "validation"] | None = Field(
        description="Evaluation split. Null for external results."
    )
    left_out: ExcludedRuns
    notes: list[Note]

    @computed_field(description="The `text` of each of `notes`.")  # type: ignore[prop-decorator]
    @property
    def caveats(self) -> list[str]:
        return [note.text for note in self.notes]


class Estimate(ResponseModel):
    """A mean over units, with its Student's t confidence interval at level 1 - alpha."""

    n: int
    runs: int = Field(description="Number of runs in the `n` units.")
    mean: float | None
    sd: float | None
    lower: float | None
    upper: float | None
    reason: str | None


class ArmSummary(Costs, ArmIdentity):
    n: int = Field(description="Units with a result.")
    runs: int = Field(description="Runs with a result.")
    runs_planned: int
    metrics: dict[str, Estimate]


class Summary(StatisticsResponse):
    arms: list[ArmSummary]


ACCURACY_CURVE = "accuracy"


class CurvePoint(Estimate):
    task: int
    classes: int = Field(description="Number of classes that are evaluated after the task.")
    seen: int = Field(description="Position on the curve's `axis`.")


class Curve(ArmIdentity):
    axis: CurveAxis = Field(description="What `seen` counts. It is `classes` only if every task adds classes.")
    tasks: list[CurvePoint]


class Curves(StatisticsResponse):
    metric: str = Field(ACCURACY_CURVE, description="`accuracy`, or one of the spec's `metrics`.")
    arms: list[Curve]


class Pair(ConditionScoped):
    group1: str
    group2: str
    meandiff: float | None = Field(description="group2 minus group1.")
    p_adj: float | None
    lower: float | None
    upper: float | None
    reject: bool = Field(description="True exactly when the interval excludes zero.")
    outcome: PairOutcome = Field(description="`equal`: identical or equivalent. `open`: tested and not significant.")
    effect_size: float | None = Field(description="`meandiff` in SDs: pooled (Tukey), or of the differences (paired).")
    reason: str | None


class PairedPair(Pair):
    within: float | None = None
    """Equivalence margin that contains the confidence interval of an `equal` pair. Null for identical results."""
    n: int
    more_needed: int | None = Field(
        description="Additional units for 80% power at the observed effect size. Null if settled or above 1,000 units."
    )
    differences: list[float | None] | None = Field(
        description="group2 minus group1, for each of `labels`. Null if the response would have over a million of them."
    )


class Rank(Costs, Estimate, ArmIdentity):
    rank: float | None = Field(description="Rank within the condition, from 1. Tied arms get their mean rank.")
    among_best: bool | None = Field(
        description="True if not significantly worse than the leader of its condition. Null if untested."
    )


class ConditionTest(ConditionScoped):
    n: int = Field(description="Units that enter the test. An arm or a pair may have fewer.")
    verdict: str
    reason: str | None = Field(description="Why nothing could be tested.")


class ConditionVerdict(ConditionTest):
    finding: Finding
    leader: str | None = Field(description="The arm that ranks first. It is the winner only if `finding` is `winner`.")
    headline: str


class MeanRank(ResponseModel):
    row: str
    colour: int
    mean_rank: float


class Friedman(ResponseModel):
    datasets: int
    statistic: float | None = None
    p: float | None = None
    reason: str | None = None


class Reversal(ResponseModel):
    """Two rows, each of which is significantly better than the other in at least one condition."""

    first: str
    second: str
    first_wins_in: list[str]
    second_wins_in: list[str]


class HypothesisTestResponse(StatisticsResponse):
    metric: str
    lower_is_better: bool
    test_name: str
    across: str | None = Field(description="If set, the conditions of this row are compared as if they were arms.")
    n: int = Field(description="Units that enter the test. A condition, an arm or a pair may have fewer.")
    verdict: str
    reason: str | None = Field(description="Why nothing could be tested.")


class Paired(HypothesisTestResponse):
    headline: str
    lines: list[str] = Field(description="The lines of `verdict`.")
    anytime_valid: bool = Field(description="True if the sample size was not fixed, so sequential tests were used.")
    reference: str | None
    labels: list[Label] = Field(description="The `n` class orders, or seeds.")
    conditions: list[ConditionVerdict] = Field(description="One item per condition, also if the study has only one.")
    ranking: list[Rank] = Field(description="Best first in each condition; arms with too few results last.")
    bounds: list[Rank]
    pairs: list[PairedPair]
    reversals: list[Reversal]
    mean_ranks: list[MeanRank] = Field(description="Best first, among the rows that have results in every condition.")
    friedman: Friedman | None = Field(description="Null with one condition.")


class Group(ArmIdentity):
    n: int
    mean: float | None
    sd: float | None
    shapiro_p: float | None
    reason: str | None


class Anova(ResponseModel):
    f: float | None
    p: float | None
    reason: str | None


class ConditionTukey(ConditionTest):
    anova: Anova


class Tukey(HypothesisTestResponse):
    class_order: Label | None
    conditions: list[ConditionTukey]
    groups: list[Group]
    anova: Anova = Field(description="One-way ANOVA. With several conditions, see `conditions` instead.")
    pairs: list[Pair]


class Comparison(ResponseModel):
    tukey: Tukey
    paired: Paired


class QueryChoices(ResponseModel):
    """Valid values of each query parameter for this study."""

    condition: list[str]
    arms: list[str]
    reference: list[str]
    level: list[str]
    class_order: list[Label]


class Report(Comparison):
    summary: Summary
    choices: QueryChoices


class Effect(ResponseModel):
    """The main effect of one axis, or the interaction of several."""

    dataset: str | None
    name: str
    axes: list[str]
    n: int = Field(description="Number of units on which every arm of the grid has a result.")
    df: int
    df_error: int
    f: float | None
    epsilon: float | None = Field(description="Greenhouse-Geisser correction factor of both degrees of freedom.")
    p: float | None = Field(description="Corrected by `epsilon`, or anytime-valid.")
    p_adj: float | None = Field(description="`p`, with Bonferroni's correction over the dataset's effects.")
    reject: bool
    partial_eta_squared: float | None
    reason: str | None


class LevelMean(ResponseModel):
    dataset: str | None
    axis: str
    level: str
    mean: float = Field(description="Marginal mean over all other axes.")


class Effects(StatisticsResponse):
    metric: str
    lower_is_better: bool
    test_name: str
    anytime_valid: bool = Field(description="If true, the p-values are derived from e-values instead of `f`.")
    verdict: str
    reason: str | None = Field(description="Why nothing could be tested.")
    effects: list[Effect]
    means: list[LevelMean]
