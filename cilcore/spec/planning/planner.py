"""Expand a study into runs and a graph of shared stages, and compute each stage key."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from cilcore.errors import InvalidInput
from cilcore.spec import limits, protocol
from cilcore.spec.byte_budget import VALUE_BYTES, count_corrector_bytes, estimate_extra_values
from cilcore.spec.catalog import Catalog
from cilcore.spec.dataset_info import DatasetInfo, Label
from cilcore.spec.planning.costs import FeatureSet, StageCostEstimator, TrainingCost
from cilcore.spec.planning.keys import compute_config_cache_key, compute_digest, compute_scoring_cache_key
from cilcore.spec.planning.stages import (
    Stage,
    StageConfig,
    StageKind,
    build_base_recipe,
    build_generator_recipe,
    build_trajectory_recipe,
    estimate_image_flops,
    get_requirements,
)
from cilcore.spec.recipe import Recipe, Scenario
from cilcore.spec.scenario import Order, ScenarioPlan, expand_order, get_class_names, resolve_order, split_tasks
from cilcore.spec.study import ResolvedArm, Study

MIN_MULTITHREADED_STEP_FLOPS = 1e10  # Smaller steps are faster with one slot per core.


class PlannedStage(NamedTuple):
    key: str
    setup: StageConfig
    order: Order
    seed: int
    parents: tuple[str, ...]
    """Keys of the stages that it depends on. A trajectory's first parent is its base."""
    images: int
    """Number of images in all of its training steps."""
    gigaflops: float
    checkpoints: int
    checkpoint_bytes: tuple[int, ...]
    """The size of each checkpoint, in order of task."""
    feature_sets: tuple[FeatureSet, ...] = ()
    """The frozen features that a trajectory and its base need. `gigaflops` excludes them, since stages share them."""

    def to_stage(self) -> Stage:
        return Stage(key=self.key, setup=self.setup, order=self.order, seed=self.seed)


class PlannedRun(NamedTuple):
    arm: int
    """Index into the study's `arms`. Likewise, `class_order` indexes its `class_orders`."""
    class_order: int
    seed: int
    stage: str
    score: str
    """Key of the run's results: the trajectory's key and the scoring key."""


@dataclass
class Plan:
    """Stages and runs in execution order: all arms of one class order precede the next class order."""

    stages: dict[str, PlannedStage] = field(default_factory=dict)
    runs: list[PlannedRun] = field(default_factory=list)
    requires: list[list[str]] = field(default_factory=list)
    """For each arm, the capabilities that a worker needs to train and score it."""
    corrector_bytes: list[int] = field(default_factory=list)
    """For each arm, the bytes that its corrector adds to a run's last checkpoint."""

    def get_required_stages(self, runs: Iterable[PlannedRun]) -> list[PlannedStage]:
        """Return the stages that `runs` depend on, in execution order."""
        trajectories = {run.stage for run in runs}
        required_keys = trajectories.union(*(self.stages[key].parents for key in trajectories))
        return [stage for key, stage in self.stages.items() if key in required_keys]


def make_plan(
    study: Study, datasets: Mapping[str, DatasetInfo], catalog: Catalog, salt: str = "", limit_factor: float = 1
) -> Plan:
    """Expand `study` into runs and stages.

    Args:
        study: A resolved spec.
        datasets: The study's datasets, by hash.
        catalog: Supplies the component versions that the keys include.
        salt: Added to every key, so that the study shares no stage with others.
        limit_factor: Multiplies the limits on the plan's size. It is infinite for a stored study.

    Raises:
        InvalidInput: The plan would exceed a limit.
    """
    planners = [_ArmPlanner(arm, study, datasets[arm.dataset_hash], catalog, salt) for arm in study.arms]
    # Arms that differ only in their scoring share one trajectory.
    trajectory_planners = {planner.trajectory_key: planner for planner in planners}
    _check_dependency_count(study, trajectory_planners.values(), limit_factor * limits.MAX_STAGE_DEPENDENCIES)
    class_count = sum(
        len(datasets[planner.trajectory_config.dataset_hash].labels) for planner in trajectory_planners.values()
    )
    if (total := class_count * len(study.class_orders)) > (limit := limit_factor * limits.MAX_ORDERED_CLASSES):
        message = f"distinct trainings x class orders x classes make {total:,}; the limit is {limit:,.0f}"
        raise InvalidInput("class_orders", message)
    plan = Plan(
        requires=[planner.requires for planner in planners],
        corrector_bytes=[planner.corrector_bytes for planner in planners],
    )
    for order_index, class_order in enumerate(study.class_orders):
        orders = {
            key: _resolve_order(class_order, datasets[key[0]], planner.scenario)
            for key, planner in {planner.order_key: planner for planner in planners}.items()
        }
        templates = {
            key: planner.build_stage_templates(*orders[planner.order_key])
            for key, planner in trajectory_planners.items()
        }
        for seed in study.seeds:
            is_first_seed = seed == study.seeds[0]  # Generators do not depend on it.
            stage_keys = {
                trajectory_key: _add_stages(plan, seed, *stages[: None if is_first_seed else 2])
                for trajectory_key, stages in templates.items()
            }
            for arm_index, planner in enumerate(planners):
                stage_key = stage_keys[planner.trajectory_key]
                plan.runs.append(
                    PlannedRun(arm_index, order_index, seed, stage_key, f"{stage_key}-{planner.scoring_key}")
                )
    return plan


def _resolve_order(class_order: int | list[Label], dataset: DatasetInfo, scenario: Scenario) -> tuple[Order, list[int]]:
    order = resolve_order(class_order, dataset, scenario)
    return order, expand_order(order, len(dataset.labels))


def _check_dependency_count(study: Study, trajectory_planners: Iterable[_ArmPlanner], limit: float) -> None:
    """Limit the number of generator dependencies, which can far exceed the number of runs or stages."""
    count_per_order = sum(planner.count_generator_dependencies(len(study.seeds)) for planner in trajectory_planners)
    if (count := len(study.class_orders) * count_per_order) > limit:
        message = f"the stages would depend on {count:,} generators; the limit is {limit:,.0f}"
        raise InvalidInput("replay", f"{message}; use fewer class orders, or fewer and larger tasks")


def _add_stages(plan: Plan, seed: int, base: PlannedStage, trajectory: PlannedStage, *generators: PlannedStage) -> str:
    base_key = compute_digest(base.key, seed)
    key = compute_digest(trajectory.key, base_key)
    if base_key not in plan.stages:
        plan.stages[base_key] = base._replace(key=base_key, seed=seed)
    for generator in generators:
        plan.stages.setdefault(generator.key, generator)
    plan.stages[key] = trajectory._replace(key=key, seed=seed, parents=(base_key, *trajectory.parents))
    return key


def _is_multithreaded(config: StageConfig, catalog: Catalog) -> bool:
    """Return whether a training step is large enough to benefit from several CPU threads."""
    generator = config.recipe.generator if config.kind == "generator" else None
    batch_size = generator.options["batch_size"] if generator else config.recipe.training.batch_size
    return (
        config.compute.device == "cpu"
        and estimate_image_flops(config, catalog) * batch_size > MIN_MULTITHREADED_STEP_FLOPS
    )


class _ArmPlanner:
    def __init__(self, arm: ResolvedArm, study: Study, dataset: DatasetInfo, catalog: Catalog, salt: str) -> None:
        def build_config(kind: StageKind, recipe: Recipe) -> StageConfig:
            config = StageConfig(
                kind=kind,
                dataset_hash=dataset.hash,
                shape=dataset.shape,
                evaluate_on=study.evaluate_on,
                compute=compute,
                recipe=recipe,
                requires=get_requirements(recipe, compute, catalog),
                class_names=get_class_names(dataset) if catalog.has_trait(recipe, "needs_class_names") else None,
            )
            # A single-threaded stage stores `auto`, which keeps its key equal to that of release 0.2.0.
            threads = compute.threads if _is_multithreaded(config, catalog) else "auto"
            return config.model_copy(update={"compute": compute.model_copy(update={"threads": threads})})

        self._arm = arm
        self.scenario = arm.scenario
        self._dataset = dataset
        self._salt = salt
        self._catalog = catalog
        compute = study.get_arm_compute(arm)
        effective_arm = arm.model_copy(update={"noise": None}) if arm.noise and arm.noise.is_noop else arm
        self._base_config = build_config("base", build_base_recipe(effective_arm, catalog))
        self._needs_task_count = catalog.has_trait(self._base_config.recipe, "needs_task_count")
        self._generator_config = (
            build_config("generator", build_generator_recipe(effective_arm)) if arm.generator else None
        )
        self.trajectory_config = build_config("trajectory", build_trajectory_recipe(effective_arm, catalog))
        self.requires = get_requirements(arm, compute, catalog)
        self.scoring_key = compute_scoring_cache_key(arm, catalog)
        configs = list(filter(None, (self._base_config, self.trajectory_config, self._generator_config)))
        keys = {config.kind: compute_config_cache_key(config, config.recipe, catalog) for config in configs}
        self._base_key = keys["base"]
        self._trajectory_digest = keys["trajectory"]
        self.order_key = dataset.hash, arm.scenario.kind == "domain", arm.scenario.label_order
        """Equal for arms that resolve the study's orders in the same way."""
        self.trajectory_key = keys["trajectory"], self.order_key
        self._generator_key = keys.get("generator")
        self._generator_flops = estimate_image_flops(self._generator_config, catalog) if self._generator_config else 0
        self._base_costs = StageCostEstimator(self._base_config, dataset, catalog)
        self._trajectory_costs = StageCostEstimator(self.trajectory_config, dataset, catalog)
        size = catalog.get_network_size(arm.network, dataset.shape)
        # A checkpoint omits a frozen transformer. Twenty tasks' adapters, or merged `qkv` weights, are a quarter of it.
        value_count = size.values // 4 if catalog.has_trait(arm, "needs_vit") else size.values
        self._network_values = value_count + (size.features + 1) * len(dataset.labels)
        self._get_checkpoint_bytes = cache(self._estimate_checkpoint_bytes)
        self.corrector_bytes = count_corrector_bytes(arm, catalog, size.features, len(dataset.labels))
        self._get_generator_stage = cache(self._make_generator_stage)

    def build_stage_templates(self, order: Order, indices: list[int]) -> list[PlannedStage]:
        """Return the base, trajectory and generators of `order`, which expands to `indices`, with unseeded keys."""
        plan = ScenarioPlan(self.scenario, self._dataset, indices, self.trajectory_config.evaluate_on)
        generators = self._build_generator_stages(plan)
        parents = tuple(generator.key for generator in generators)
        task_count = [len(plan.tasks)] if self._needs_task_count else []
        base_key = compute_digest(self._base_key, plan.get_prefix(0), self._salt, *task_count)
        key = compute_digest(self._trajectory_digest, plan.get_prefix(len(plan.tasks) - 1), parents)
        base_bytes, trajectory_bytes = self._get_checkpoint_bytes(plan.tasks)
        base_cost = self._base_costs.estimate_training(plan)
        cost = self._trajectory_costs.estimate_training(plan)
        feature_sets = self._trajectory_costs.list_feature_sets(plan.classes)
        trajectory = self._build_stage(key, self.trajectory_config, order, parents, cost, trajectory_bytes)
        return [
            self._build_stage(base_key, self._base_config, order, (), base_cost, base_bytes),
            trajectory._replace(feature_sets=feature_sets),
            *generators,
        ]

    def _estimate_checkpoint_bytes(self, tasks: tuple[range, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the sizes of the base's checkpoint and of the trajectory's checkpoints."""

        def estimate_bytes(recipe: Recipe, task_index: int) -> int:
            extra_values = estimate_extra_values(recipe, self._catalog, self._dataset, tasks, task_index)
            return VALUE_BYTES * (self._network_values + extra_values)

        scored_indices = range(self.scenario.first_scored_task, len(tasks))
        trajectory_bytes = tuple(estimate_bytes(self._arm, index) for index in scored_indices)
        return (estimate_bytes(self._base_config.recipe, 0),), trajectory_bytes

    def count_generator_dependencies(self, seed_count: int) -> int:
        """Return an upper bound on the generator parents of all stages of one class order."""
        class_count = len(self._dataset.labels)
        count = len(self._get_generator_groups(split_tasks(self.scenario, class_count, class_count)))
        return count * seed_count + (count * (count - 1) // 2 if self._arm.replay.kind == "dgr" else 0)

    def _get_generator_groups(self, tasks: Sequence[range]) -> list[range]:
        if (generator := self._arm.generator) is None:
            return []
        return protocol.get_generator_groups(self._arm, self._catalog.get_entry("generator", generator).per_task, tasks)

    def _build_generator_stages(self, plan: ScenarioPlan) -> list[PlannedStage]:
        stages: list[PlannedStage] = []
        for group in self._get_generator_groups(plan.tasks):
            parents = tuple(stage.key for stage in stages) if self._arm.replay.kind == "dgr" else ()
            stages.append(self._get_generator_stage(tuple(sorted(plan.classes[group.start : group.stop])), parents))
        return stages

    def _make_generator_stage(self, class_indices: tuple[int, ...], parents: tuple[str, ...]) -> PlannedStage:
        config = self._generator_config
        generator = self._arm.generator
        assert config and generator
        key = compute_digest(self._generator_key, class_indices, parents, self._salt)
        image_count = protocol.count_generator_images(generator)
        cost = TrainingCost(image_count, image_count * self._generator_flops / 1e9)
        size = VALUE_BYTES * self._catalog.estimate_generator_size(generator, config.shape).values
        return self._build_stage(key, config, list(class_indices), parents, cost, (size,))

    def _build_stage(
        self,
        key: str,
        config: StageConfig,
        order: Order,
        parents: tuple[str, ...],
        cost: TrainingCost,
        checkpoint_bytes: tuple[int, ...],
    ) -> PlannedStage:
        return PlannedStage(key, config, order, 0, parents, *cost, len(checkpoint_bytes), checkpoint_bytes)
