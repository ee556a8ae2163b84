"""The unit of work: a training stage, identified by everything that affects its results."""

from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from cilcore.spec.catalog import Catalog, get_components
from cilcore.spec.fields import omit_from_key_if
from cilcore.spec.planning.keys import compute_digest
from cilcore.spec.protocol import is_first_task_in_trajectory
from cilcore.spec.recipe import Recipe, Scoring
from cilcore.spec.scenario import Order
from cilcore.spec.study import Compute

StageKind = Literal["base", "generator", "trajectory"]


class StageConfig(BaseModel):
    """The settings of a stage other than its class order and seed. The field names are hashed into stage keys."""

    model_config = ConfigDict(frozen=True)

    kind: StageKind
    dataset_hash: str
    shape: tuple[int, int, int]
    evaluate_on: Literal["test", "validation"]
    compute: Compute
    recipe: Recipe
    requires: list[str]
    """The version tags and the device that a worker must have."""
    class_names: Annotated[list[str] | None, omit_from_key_if(None), Field(exclude_if=lambda names: not names)] = None
    """The name of each of the dataset's labels, if a component is registered with `needs_class_names`."""

    @cached_property
    def workload(self) -> str:
        """A hash that is equal for stages with about the same training throughput."""
        recipe = self.recipe
        parts = recipe.network.model_dump(), recipe.loss.kind, recipe.training.batch_size, self.compute.model_dump()
        if self.kind == "generator":
            return compute_digest(self.shape, recipe.model_dump(include={"generator"}), self.compute.model_dump())
        method = [recipe.method.model_dump()] if recipe.method else []
        return compute_digest(self.shape, bool(recipe.noise), *parts, *method)

    @cached_property
    def feature_workload(self) -> str:
        """A hash that is equal for stages that compute frozen features at the same rate."""
        return compute_digest("features", self.recipe.network.model_dump(), self.compute.device, self.compute.precision)


class Stage(BaseModel):
    """A base, a trajectory or a generator.

    A base trains task 0. A trajectory starts from its base, trains the other tasks and scores the correctors. A
    generator learns to generate the classes that its `order` lists.
    """

    key: str
    setup: StageConfig
    order: Order
    seed: int

    def __str__(self) -> str:
        if self.setup.kind == "generator":
            return f"generator {self.key[:8]}"
        order = f"class order {self.order}" if isinstance(self.order, int) else "a given class order"
        selector = f", selector {self.setup.recipe.selector.kind}" if self.setup.kind == "trajectory" else ""
        return f"{self.setup.kind} {self.key[:8]} ({order}, seed {self.seed}{selector})"


def estimate_image_flops(config: StageConfig, catalog: Catalog) -> int:
    """Estimate the FLOPs of training on one image."""
    generator = config.recipe.generator if config.kind == "generator" else None
    size = (
        catalog.estimate_generator_size(generator, config.shape)
        if generator
        else catalog.get_network_size(config.recipe.network, config.shape)
    )
    return size.flops_per_pixel * config.shape[0] * config.shape[1]


def get_requirements(recipe: Recipe, compute: Compute, catalog: Catalog) -> list[str]:
    entries = (catalog.get_entry(role, component, field) for field, (role, component) in get_components(recipe).items())
    tags = {entry.tag for entry in entries if not entry.part_of_engine}
    return sorted(
        {
            catalog.engine,
            f"device:{compute.device}",
            catalog.get_precision_tag(compute.device, compute.precision),
            *tags,
        }
    )


def build_trajectory_recipe(arm: Recipe, catalog: Catalog) -> Recipe:
    """Return `arm` without the fields that cannot affect training. A composed method has already set its fields."""
    training = arm.training.model_copy(update={"mask_unseen": catalog.is_unseen_masked(arm)})
    memory = None if arm.selector.kind == "none" else arm.memory
    # A corrector's state takes the place of exemplars in a byte budget.
    is_corrector_in_budget = memory and memory.bytes and catalog.get_entry("corrector", arm.corrector).kept_values
    changes: dict[str, Any] = {"method": arm.method_class, "training": training, "memory": memory}
    changes |= {"corrector": arm.corrector if is_corrector_in_budget else "none", "metrics": [], "prediction": None}
    changes["scenario"] = arm.scenario.model_copy(update={"label_order": "natural"})  # The stage's order has it.
    return Recipe(**arm.get_recipe_fields() | changes)


def build_base_recipe(arm: Recipe, catalog: Catalog) -> Recipe:
    """Return `arm` with the fields that cannot affect task 0 reset. Any field not listed here stays in the key."""
    unused: dict[str, Any] = {
        **dict.fromkeys(Scoring.model_fields, True),
        "selector": True,
        "memory": True,
        "replay": True,
        "generator": True,
        "rebalance": True,
        "scenario": {"increment", "tasks", "base", "clean_base", "shots", "shot_list", "label_order"},
        "training": {"incremental"},
    }
    if arm.scenario.clean_base:
        unused |= {"noise": True, "label_noise": True}
    if catalog.get_entry("loss", arm.loss).skips_first_task:
        unused["loss"] = True
    if arm.method_class is None or catalog.get_entry("method", arm.method_class).skips_first_task:
        unused["method"] = True
    fields = arm.model_dump(include=set(Recipe.model_fields), exclude=unused)
    if arm.scenario.kind != "domain":
        fields["scenario"]["base_classes"] = arm.scenario.first_task_size
    if is_first_task_in_trajectory(arm):
        fields["training"]["base"]["epochs"] = 0
    base = Recipe.model_validate(fields | {"generator": None})
    if not catalog.has_trait(base, "needs_task_count"):
        return base
    tasks = arm.scenario.tasks and arm.scenario.tasks + arm.scenario.first_scored_task
    scenario = base.scenario.model_copy(
        update={"tasks": tasks, "base_classes": arm.scenario.base_classes, "increment": arm.scenario.increment}
    )
    return base.model_copy(update={"scenario": scenario})


def build_generator_recipe(arm: Recipe) -> Recipe:
    """Return the fields of `arm` that affect a generator, which is independent of the classifier."""
    return Recipe(generator=arm.generator, noise=arm.noise)
