"""Validate an arm's scenario against its dataset, its orders and its exemplar budget."""

from cilcore.errors import InvalidInput
from cilcore.spec import protocol
from cilcore.spec.dataset_info import DatasetInfo
from cilcore.spec.recipe import Recipe, Scenario
from cilcore.spec.scenario import split_tasks


def check_scenario(recipe: Recipe, dataset: DatasetInfo, order_lengths: set[int]) -> None:
    scenario = recipe.scenario
    if recipe.replay.uses_generators and (scenario.kind != "class" or scenario.shots or scenario.imbalance):
        message = "trains its generators on all images of a class, which include images that this scenario withholds"
        raise InvalidInput("replay", f"{recipe.replay.kind} {message}")
    for field in ("imbalance", "shot_list"):
        if getattr(scenario, field) and scenario.kind != "class":
            raise InvalidInput(f"scenario.{field}", f"needs `kind: class`, not {scenario.kind}")
    if scenario.shot_list and (scenario.imbalance or not scenario.shots):
        raise InvalidInput("scenario.shot_list", "needs `shots`, its number of images per class, and no `imbalance`")
    if scenario.kind == "domain" and scenario.base == "pretrain":
        raise InvalidInput("scenario.base", "should be keep: all domains have the same classes, which must be scored")
    for order_length in order_lengths:
        if scenario.kind != "domain":
            _check_class_split(scenario, order_length)
        scored_tasks = split_tasks(scenario, order_length, len(dataset.labels))[scenario.first_scored_task :]
        if not scored_tasks:
            raise InvalidInput(
                "scenario.base_classes", f"pretraining on all {order_length} classes leaves none to score"
            )
        if not scored_tasks[0]:
            raise InvalidInput("scenario.increment", "should give the first scored task at least 1 class, not 0")
        if scenario.tasks and scenario.tasks > len(scored_tasks):
            items = "domains" if scenario.kind == "domain" else "classes"
            raise InvalidInput("scenario.tasks", f"{order_length} {items} make only {len(scored_tasks)} scored tasks")
        if not recipe.max_bytes:
            _check_exemplar_budget(recipe, sum(map(len, scored_tasks)))


def _check_class_split(scenario: Scenario, class_count: int) -> None:
    first_task_size = scenario.first_task_size
    if (
        isinstance(scenario.increment, list)
        and (total := sum(scenario.increment, scenario.base_classes or 0)) > class_count
    ):
        raise InvalidInput(
            "scenario.increment", f"the tasks have {total} classes in all, but there are only {class_count}"
        )
    if not first_task_size:
        raise InvalidInput("scenario.increment", "should give task 0 at least 1 class, not 0")
    if first_task_size > class_count:
        field = "scenario.increment" if first_task_size == scenario.increment else "scenario.base_classes"
        raise InvalidInput(field, f"the first task has {first_task_size} classes, but there are only {class_count}")


def _check_exemplar_budget(recipe: Recipe, class_count: int) -> None:
    exemplars_per_class = protocol.get_exemplars_per_class(recipe.memory, class_count)
    if recipe.rebalance and recipe.rebalance.kind == "bic" and exemplars_per_class < 2:
        raise InvalidInput("memory", "bic needs two exemplars a class: one to train on and one to hold out")
    if recipe.memory and not exemplars_per_class:
        raise InvalidInput(
            "memory.total", f"{recipe.memory.total} exemplars leave some of {class_count} classes with none"
        )
