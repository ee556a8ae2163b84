"""The spec: a recipe, the arms that vary it, and the class orders and seeds that repeat them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictInt, StrictStr, model_validator

from cilcore.spec import limits
from cilcore.spec.fields import Count, Flag, Index, Name, Real, Section
from cilcore.spec.recipe import Recipe

ClassOrder = Index | Annotated[list[StrictInt | StrictStr], Field(min_length=1)]
ClassOrders = (
    Annotated[Count, Field(le=limits.MAX_CLASS_ORDERS)]
    | Annotated[list[ClassOrder], Field(min_length=1, max_length=limits.MAX_CLASS_ORDERS)]
)
Seeds = (
    Annotated[Count, Field(le=limits.MAX_SEEDS)]
    | Annotated[list[Index], Field(min_length=1, max_length=limits.MAX_SEEDS)]
)
DatasetReference = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._ -]*$", max_length=100)]
DatasetHash = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
Keep = Literal["none", "final", "all"]
SCHEMA_KEY = "$schema"
"""The key with which a JSON file declares its schema to an editor."""


class Compute(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    compile: Flag | Literal["auto"] = "auto"
    """Whether to use `torch.compile`. `auto` compiles the stages that are long enough to amortize it."""
    threads: Annotated[Count, Field(le=256)] | Literal["auto"] = "auto"
    """Number of CPU threads for a stage that is large enough to benefit. `auto`: the workers' cores, up to 8."""


class SearchRange(Section):
    low: Real
    high: Real
    log: Flag = False
    """Whether values are sampled on a logarithmic scale, as suits a learning rate or a loss weight."""
    whole: Flag | None = None
    """Whether only integers are sampled. Default: true if the field accepts only integers."""

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if not self.low < self.high or (self.log and self.low <= 0):
            raise ValueError(f"low ({self.low:g}) should be below high ({self.high:g}), and above 0 on a log scale")
        return self


SearchSpace = dict[str, SearchRange | Annotated[list[Any], Field(min_length=2, max_length=limits.MAX_CHOICES)]]
"""A range or a list of values for each dotted field."""


class Tuning(Section):
    trials: Annotated[Count, Field(ge=2, le=limits.MAX_TRIALS)] = 10
    """Number of trials for each arm that has a `search`, in each condition."""
    dataset: DatasetReference | None = None
    """The dataset whose validation images score the trials. Default: each condition's dataset."""
    dataset_hash: DatasetHash | None = None
    class_orders: Annotated[Count, Field(le=10)] = 1
    """Number of class orders on which a trial is scored. They differ from the reported class orders."""
    finalist_class_orders: Annotated[Index, Field(le=10)] = 1
    """Number of additional class orders for the finalists: the first trial and the two best others. 0 disables it."""
    metric: Literal["average_incremental_accuracy", "final_accuracy"] = "average_incremental_accuracy"
    prune: Flag = True
    """Whether low-scoring trials are stopped early."""


class ResolvedTuning(Tuning):
    finalist_class_orders: Annotated[Index, Field(le=10)] = 0
    """Absent from the studies of release 0.3.0, whose searches have no finalists."""


StoppingMetric = Literal[
    "average_incremental_accuracy", "final_accuracy", "forgetting",
    "task_aware_accuracy", "base_accuracy", "novel_accuracy", "harmonic_accuracy",
    "average_task_aware_accuracy", "average_base_accuracy", "average_novel_accuracy", "average_harmonic_accuracy",
]  # fmt: skip


class StoppingRule(Section):
    until: Literal["settled"]
    max: Annotated[Count, Field(le=limits.MAX_CLASS_ORDERS)] = 30
    margin: Annotated[Real, Field(ge=0, le=1)] = 0.005
    """Equivalence margin: two arms count as equal once their difference is shown to be smaller."""
    reference: Name | None = None
    """If set, only the pairs that include this arm are tested."""
    metric: StoppingMetric = "average_incremental_accuracy"
    alpha: Annotated[Real, Field(gt=0, lt=1)] = 0.05


class Overrides(Recipe):
    """The fields that the top level, a condition and an arm may each set."""

    name: Name | None = None
    dataset: DatasetReference | None = None
    dataset_hash: DatasetHash | None = None
    """Pins the dataset's content. Default: the hash that `dataset` refers to at submission."""

    @classmethod
    def _get_unknown_field_hint(cls, field: object) -> str:
        if field in ("search", "bound") and field not in cls.model_fields:
            return "it belongs to an arm, under `arms:`"
        return (
            "it is set for the whole experiment"
            if field in Spec.model_fields
            else super()._get_unknown_field_hint(field)
        )


class Condition(Overrides):
    """One problem setting, within which arms are compared."""

    levels: dict[Name, Any] = {}
    """The values of the grid axes that produced this condition."""


class Arm(Overrides):
    """One method with its settings. By default it runs in every condition."""

    condition: Name | None = None
    """The only condition in which the arm runs. Default: all conditions."""
    bound: Flag = False
    """Whether the arm is an upper or lower bound, which is reported but neither ranked nor tested."""
    grid: dict[str, Any] = Field({}, exclude=True)
    """Grid axes that apply to this arm only."""
    search: (
        Literal["default"] | Annotated[SearchSpace, Field(min_length=1, max_length=limits.MAX_SEARCHED_FIELDS)] | None
    ) = None
    """Ranges or lists of values to tune on validation images, by dotted field. `default` uses the method's."""
    search_start: dict[str, Any] | None = Field(None, exclude_if=lambda values: values is None)
    """The first trial's values. Default: the arm's values, which move here when the best trial's replace them."""
    levels: dict[Name, Any] = {}
    """The values of the grid axes that produced this arm."""
    precision: Literal["fp32", "bf16"] | None = Field(None, exclude_if=lambda precision: precision is None)
    """Overrides `compute.precision`. `auto` sets it if the study's datasets call for different precisions."""


Arms = Annotated[list[Arm], Field(max_length=limits.MAX_TOTAL_ARMS)]


class Spec(Overrides):
    """An experiment as a user writes it. An omitted field comes from the preset or from the dataset's defaults."""

    description: Annotated[str, Field(max_length=10_000)] = ""
    preset: str | None = None
    conditions: Annotated[list[Condition], Field(max_length=limits.MAX_CONDITIONS)] = []
    """The problem settings in which arms are compared. Each overrides top-level fields."""
    arms: Arms = []
    """The methods to compare. Each overrides top-level fields."""
    grid: dict[str, Any] = {}
    """Lists of values by field (`selector`, `noise.variance`). Every combination applies to each condition and arm."""
    tuning: Tuning | None = None
    class_orders: ClassOrders | StoppingRule | Literal["unshuffled"] = 1
    """A count n means 1..n, and k is a numbered permutation. A list of classes or domains is used as given."""
    stopping: StoppingRule | None = None
    """The stopping rule of a resolved spec, whose `class_orders` lists the class orders that the rule may use."""
    seeds: Seeds = 1
    """A count n means 0..n-1."""
    evaluate_on: Literal["test", "validation"] = "test"
    compute: Compute = Compute()
    keep: Keep = "all"
    """Which tasks' checkpoints are retained after a run."""


class Extension(Section):
    """Additions to an experiment. A count is the new total, and listed items are appended to the existing ones."""

    arms: Arms = []
    grid: dict[str, Any] = {}
    class_orders: ClassOrders | None = None
    seeds: Seeds | None = None


class ResolvedArm(Arm):
    """An arm in one condition, with every default filled in."""

    name: Name
    dataset: str
    dataset_hash: str
    search: SearchSpace | None = None


class Study(Spec):
    """A resolved spec: every default filled in and the grid expanded. Submitting it again gives the same study."""

    name: Name
    dataset: str
    dataset_hash: str
    conditions: Annotated[list[Condition], Field(max_length=limits.MAX_STORED_CONDITIONS)] = []
    arms: Annotated[list[ResolvedArm], Field(min_length=1)]  # type: ignore[assignment]
    tuning: ResolvedTuning | None = None
    class_orders: Annotated[list[ClassOrder], Field(min_length=1)]
    seeds: Annotated[list[Index], Field(min_length=1)]

    def get_arm_compute(self, arm: Arm) -> Compute:
        return self.compute.model_copy(update={"precision": arm.precision or self.compute.precision})

    @property
    def is_adaptive(self) -> bool:
        """Whether results determine which runs are scheduled, through a search or a stopping rule."""
        return self.stopping is not None or any(arm.search for arm in self.arms)

    @property
    def reported_datasets(self) -> dict[str, str]:
        """The names of the arms' datasets, by hash."""
        return {arm.dataset_hash: arm.dataset for arm in self.arms}
