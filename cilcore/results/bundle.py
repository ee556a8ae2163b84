"""A bundle: an experiment without its weights, for transfer between services or from a run directory."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator

from cilcore import __version__
from cilcore.errors import InvalidInput
from cilcore.results.records import TaskRecord, TaskScore
from cilcore.results.tuning_state import TuningState
from cilcore.spec.catalog import Catalog, CatalogEntry
from cilcore.spec.dataset_info import DatasetInfo
from cilcore.spec.recipe import Recipe
from cilcore.spec.resolution.resolve import ResolvedStudy, SpecOrigin
from cilcore.spec.study import Study


class Provenance(BaseModel):
    """The versions, datasets and decisions that, with the resolved spec, determine a study's plan."""

    cilcore: str
    engine: str
    precision_versions: dict[str, int] = {}
    components: list[CatalogEntry]
    datasets: dict[str, DatasetInfo]
    """The study's datasets, by hash."""
    origin: SpecOrigin
    steering: TuningState = TuningState()
    repeats_added: bool = False
    """Whether class orders or seeds were added after results existed, which requires a different statistical test."""

    @classmethod
    def from_resolved(cls, resolved: ResolvedStudy, catalog: Catalog) -> Provenance:
        # A base stage resets its unused fields, so the default components are required too.
        components = catalog.get_used_entries([*resolved.study.arms, *resolved.search_probes, Recipe()])
        return cls(
            cilcore=__version__,
            engine=catalog.engine,
            precision_versions=catalog.precision_versions,
            components=components,
            datasets=resolved.datasets,
            origin=resolved.origin,
        )

    def get_version_tags(self, study: Study) -> set[str]:
        """Return the tags of the engine, precisions and components that `study` was planned with."""
        catalog = self.build_catalog()
        precisions = {study.get_arm_compute(arm).precision for arm in study.arms}
        precision_tags = (catalog.get_precision_tag(study.compute.device, precision) for precision in precisions)
        return {self.engine, *precision_tags, *(entry.tag for entry in self.components)}

    def build_catalog(self) -> Catalog:
        return Catalog(self.components, self.engine, self.precision_versions)


class RunCoordinates(BaseModel):
    arm: int
    """Index into the spec's `arms`. Likewise, `class_order` indexes its `class_orders`."""
    class_order: int
    seed: int


class FailedRun(RunCoordinates):
    error: str


class SucceededRun(RunCoordinates):
    base: str
    trajectory: str
    """A stage key, like `base`."""


class BundledStudy(BaseModel):
    """A bundle without its results."""

    model_config = ConfigDict(extra="forbid")

    format: Literal[2] = 2
    spec: Study
    provenance: Provenance
    extended: bool = False
    failed: list[FailedRun] = []

    @model_validator(mode="after")
    def _validate_components(self) -> Self:
        try:
            self.provenance.build_catalog().get_used_entries([*self.spec.arms, Recipe()])
        except InvalidInput as error:
            raise InvalidInput("provenance.components", f"lacks a {error.field} that the spec uses") from None
        return self


class BundledStage(BaseModel):
    key: str
    tasks: list[TaskRecord]


class BundledScores(BaseModel):
    tasks: list[TaskScore]


class BundledRun(SucceededRun):
    scores: list[TaskScore]


class Bundle(BundledStudy):
    """A whole bundle in memory."""

    stages: dict[str, list[TaskRecord]] = {}
    runs: list[BundledRun] = []
