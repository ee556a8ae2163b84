"""Validate `scenario.shot_list` against its dataset and the class orders, before anything trains."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

from cilcore.errors import InvalidInput
from cilcore.spec.dataset_info import DatasetInfo
from cilcore.spec.recipe import Scenario
from cilcore.spec.scenario import Order, ScenarioPlan, resolve_order
from cilcore.spec.shot_lists import FIELD
from cilcore.spec.study import Study

IndexFinder = Callable[[str, Sequence[int | str]], list[int] | None]
"""Maps a dataset's hash and a list's entries to stored indices, or to None if the dataset is not decoded yet."""


def check_shot_lists(study: Study, datasets: Mapping[str, DatasetInfo], find_indices: IndexFinder) -> None:
    for arm in {(arm.dataset_hash, repr(arm.scenario)): arm for arm in study.arms if arm.scenario.shot_list}.values():
        dataset = datasets[arm.dataset_hash]
        indices = find_indices(dataset.hash, arm.scenario.shot_list or [])
        orders = [resolve_order(order, dataset, arm.scenario) for order in study.class_orders]
        check_shot_list(arm.scenario, dataset, orders, indices)


def check_shot_list(scenario: Scenario, dataset: DatasetInfo, orders: list[Order], indices: list[int] | None) -> None:
    """Raise `InvalidInput` unless the list has `shots` images of each class after task 0 of each of `orders`.

    `indices` has the stored index of each entry. If it is None, only the number of entries is checked.
    """
    assert scenario.shot_list and scenario.shots
    entry_count = len(set(map(str, scenario.shot_list)))
    class_stops = list(accumulate(dataset.train_counts))  # Images are stored in order of class.
    entries_by_class = defaultdict[int, list[int | str]](list)
    for index, entry in dict(zip(indices or [], scenario.shot_list, strict=False)).items():
        entries_by_class[bisect_right(class_stops, index)].append(entry)
    for plan in (ScenarioPlan(scenario, dataset, order) for order in orders):
        classes = plan.classes[plan.tasks[0].stop :]
        for class_index in classes:
            label = f"class {dataset.labels[class_index]!r:.100}"
            if (count := dataset.train_counts[class_index]) < scenario.shots:
                raise InvalidInput("scenario.shots", f"is {scenario.shots}, but {label} has {count} training images")
            if indices and len(entries := entries_by_class[class_index]) != scenario.shots:
                message = f"has {len(entries)} images of {label}, but `shots` is {scenario.shots}"
                hint = f"its entries are {entries!r:.500}" if entries else "check the class order and the source"
                raise InvalidInput(FIELD, f"{message}; {hint}")
        if entry_count < (expected_count := len(classes) * scenario.shots):
            message = f"has {entry_count:,} distinct entries, but the {len(classes):,} classes after task 0 need"
            raise InvalidInput(FIELD, f"{message} {expected_count:,} with `shots: {scenario.shots}`")
