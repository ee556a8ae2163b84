"""Validate the arms, class orders, seeds and stopping rule of a whole study."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from cilcore.errors import InvalidInput
from cilcore.spec import limits
from cilcore.spec.dataset_info import DatasetInfo
from cilcore.spec.fields import suggest_name
from cilcore.spec.recipe import Scenario
from cilcore.spec.resolution.checks import check_recipe
from cilcore.spec.scenario import ScenarioPlan, list_unshuffled_order, resolve_order, split_tasks
from cilcore.spec.study import ResolvedArm, Study

DatasetsByHash = dict[str, DatasetInfo]


def check_study_size(study: Study, datasets: DatasetsByHash) -> None:
    """Raise `InvalidInput` if arms, class orders or seeds are duplicated or exceed a limit."""
    repeat_count = len(study.class_orders) * len(study.seeds)
    if (arm_count := max(Counter(arm.condition for arm in study.arms).values())) > limits.MAX_ARMS_PER_CONDITION:
        raise InvalidInput("arms", f"{arm_count} arms; the limit is {limits.MAX_ARMS_PER_CONDITION}")
    if len(study.arms) > limits.MAX_TOTAL_ARMS:
        raise InvalidInput(
            "arms", f"{len(study.arms):,} arms in all conditions; the limit is {limits.MAX_TOTAL_ARMS:,}"
        )
    if (run_count := len(study.arms) * repeat_count) > limits.MAX_RUNS:
        raise InvalidInput(
            "seeds", f"arms x class orders x seeds make {run_count:,} runs; the limit is {limits.MAX_RUNS:,}"
        )
    task_count = max(_count_tasks(arm.scenario, datasets[arm.dataset_hash]) for arm in study.arms)
    if run_count * task_count > limits.MAX_TASK_RESULTS:
        raise InvalidInput(
            "seeds", f"{run_count:,} runs of {task_count:,} tasks; the limit is {limits.MAX_TASK_RESULTS:,} in all"
        )
    for condition in {arm.condition for arm in study.arms}:
        _check_unique("arms", (arm.name for arm in study.arms if arm.condition == condition))
    _check_unique("seeds", study.seeds)
    arms = {
        (arm.dataset_hash, repr(arm.scenario) if arm.scenario.kind == "domain" or arm.scenario.shot_list else None): arm
        for arm in study.arms
    }
    for arm in arms.values():
        _check_orders(study, arm, datasets[arm.dataset_hash])


def _count_tasks(scenario: Scenario, dataset: DatasetInfo) -> int:
    return len(split_tasks(scenario, len(list_unshuffled_order(dataset, scenario)), len(dataset.labels)))


def _check_orders(study: Study, arm: ResolvedArm, dataset: DatasetInfo) -> None:
    scenario = arm.scenario
    if scenario.shot_list and any(isinstance(order, int) for order in study.class_orders):
        message = "should be `unshuffled` or list the classes, since scenario.shot_list has images of particular ones"
        raise InvalidInput("class_orders", message)
    orders = [resolve_order(order, dataset, scenario) for order in study.class_orders]
    if scenario.kind == "domain":
        plans = [ScenarioPlan(scenario, dataset, order) for order in orders]
        order_by_domains: dict[tuple[int, ...], Any] = {}
        for order, plan in zip(study.class_orders, plans, strict=True):
            if (earlier := order_by_domains.get(domains := tuple(plan.domains))) is not None:
                message = f"{earlier!r:.100} and {order!r:.100} are the same order of {len(domains)} domains"
                raise InvalidInput("class_orders", f"{message}; use at most {len(order_by_domains)}, and more seeds")
            order_by_domains[domains] = order
        for domain in sorted({domain for plan in plans for domain in plan.domains}):
            for split in ("train", study.evaluate_on):
                plan = ScenarioPlan(Scenario(kind="domain"), dataset, [domain], split)
                if not (sum(plan.image_counts) if split == "train" else plan.count_evaluation_images()):
                    message = f"domain {plan.get_domain_name(0)!r:.100} of {arm.dataset} has no {split} images"
                    raise InvalidInput("class_orders", f"{message}; list the other domains")
    _check_unique("class_orders", (order if isinstance(order, int) else tuple(order) for order in orders))


def check_flat_class_order(orders: Any, datasets: DatasetsByHash) -> None:
    """Reject a flat permutation of the classes: other tools read it as one order, but here it is a list of seeds."""
    if not (isinstance(orders, list) and len(orders) > 2 and all(isinstance(order, int) for order in orders)):
        return
    for labels in (dataset.labels for dataset in datasets.values()):
        if orders != sorted(orders) and sorted(orders) in (labels, list(range(len(labels)))):
            start = ", ".join(map(str, orders[:3]))
            message = f"is this one order of the {len(labels)} classes? Then write [[{start}, ...]]"
            raise InvalidInput("class_orders", f"{message}. For {len(orders)} numbered orders, sort the list")


def _check_unique(field: str, values: Iterable[Hashable]) -> None:
    value, count = Counter(values).most_common(1)[0]
    if count > 1:
        raise InvalidInput(field, f"{value!r:.200} is given more than once")


def check_resolved_study(study: Study, datasets: DatasetsByHash) -> None:
    """Validate a study that `resolve_spec` did not just produce, such as an imported or extended one."""
    for dataset_hash in {study.dataset_hash, *(arm.dataset_hash for arm in study.arms)}:
        if not (
            (dataset := datasets.get(dataset_hash))
            and dataset.hash == dataset_hash
            and len(dataset.labels) == len(dataset.train_counts) > 0
        ):
            raise InvalidInput("provenance.datasets", "do not describe the spec's datasets")
    if {arm.condition for arm in study.arms} != ({condition.name for condition in study.conditions} or {None}):
        raise InvalidInput("spec.conditions", "are not those of the arms")
    check_study_size(study, datasets)
    check_stopping_rule(study)
    get_lengths = cache_order_lengths(study.class_orders)
    for arm in study.arms:
        check_recipe(arm, datasets[arm.dataset_hash], get_lengths(datasets[arm.dataset_hash], arm.scenario))


def cache_order_lengths(orders: list[Any]) -> Callable[[DatasetInfo, Scenario], set[int]]:
    """Return a cached function that validates `orders` for a dataset and a scenario, and returns their lengths."""
    lengths: dict[tuple[str, bool], set[int]] = {}

    def get_lengths(dataset: DatasetInfo, scenario: Scenario) -> set[int]:
        if (key := (dataset.hash, scenario.kind == "domain")) not in lengths:
            resolved_orders = (
                resolve_order(order, dataset, scenario, f"class_orders.{index}") for index, order in enumerate(orders)
            )
            lengths[key] = {len(dataset.labels if isinstance(order, int) else order) for order in resolved_orders}
        return lengths[key]

    return get_lengths


def check_validation_split(dataset: DatasetInfo, field: str) -> None:
    if min(dataset.train_counts) < 2:
        label = dataset.labels[dataset.train_counts.index(min(dataset.train_counts))]
        raise InvalidInput(field, f"class {label!r} has one training image, so none can be set aside")


def check_stopping_alpha(study: Study) -> None:
    if (rule := study.stopping) and not limits.MIN_ALPHA <= rule.alpha <= limits.MAX_ALPHA:
        message = f"should be from {limits.MIN_ALPHA:g} to {limits.MAX_ALPHA:g}, not {rule.alpha:g}"
        raise InvalidInput("class_orders.alpha", message)


def check_stopping_rule(study: Study) -> None:
    """Validate the rule's `metric` and `reference`, and that every condition has two arms to compare."""
    if (rule := study.stopping) is None:
        return
    kind = rule.metric.removeprefix("average_")
    for arm in study.arms if kind not in ("incremental_accuracy", "final_accuracy", "forgetting") else ():
        if kind not in (metric.kind for metric in arm.metrics):
            raise InvalidInput("class_orders.metric", f"arm {arm.name!r} does not compute it; add {kind} to `metrics`")
    for condition in dict.fromkeys(arm.condition for arm in study.arms):
        names = [arm.name for arm in study.arms if arm.condition == condition and not arm.bound]
        location = f" in {condition}" if condition else ""
        if len(names) < 2:
            raise InvalidInput("class_orders.until", f"needs two arms to compare{location}")
        if rule.reference not in (None, *names):
            message = f"there is no arm {rule.reference!r}{location}; {suggest_name(rule.reference, names)}"
            raise InvalidInput("class_orders.reference", message)
