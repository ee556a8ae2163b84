"""Plan the runs that score a trial's values."""

import itertools
import math
from functools import cached_property
from typing import NamedTuple

from cilcore.jsontypes import Json
from cilcore.results.bundle import Provenance
from cilcore.spec import limits
from cilcore.spec.dataset_info import DatasetInfo
from cilcore.spec.planning.planner import Plan, make_plan
from cilcore.spec.resolution import searches
from cilcore.spec.resolution.recipes import RecipeMerger
from cilcore.spec.scenario import expand_order
from cilcore.spec.study import ResolvedArm, Study, Tuning

FIRST_TRIAL_CLASS_ORDER = limits.MAX_INTEGER + 1
"""Number of the trials' first class order. It exceeds every class order that a spec can name."""


class TrialPlan(NamedTuple):
    arm: ResolvedArm
    plan: Plan
    """Has one run for each class order on which the trial is scored."""


class TrialPlanner:
    """Plans the trials of one study. All of them are scored on validation images."""

    def __init__(self, study: Study, provenance: Provenance, salt: str, merger: RecipeMerger | None = None) -> None:
        """Pass the `merger` that resolved `study`, if available, to avoid building another."""
        self._study = study
        self._origin = provenance.origin
        self._datasets = provenance.datasets
        self._salt = salt
        self.tuning = study.tuning or Tuning()
        self._catalog = provenance.build_catalog()
        self._merger = merger or RecipeMerger(
            self._catalog, self._find_dataset, self._origin.defaults, study.class_orders, study.evaluate_on
        )
        self._arms: dict[str, ResolvedArm] = {}
        self._plans: dict[str, TrialPlan] = {}

    def _find_dataset(self, name: str, pinned_hash: str | None) -> DatasetInfo:
        """Look up a dataset in the provenance, which has every dataset that was resolved at submission."""
        return self._datasets[pinned_hash or next(arm.dataset_hash for arm in self._study.arms if arm.dataset == name)]

    def resolve_arm(self, arm_index: int, values: Json) -> ResolvedArm:
        """Return the arm of the reported runs with `values` applied. Raise `InvalidInput` if they conflict."""
        if (cache_key := repr((arm_index, values))) not in self._arms:
            groups = self._origin.get_arm_groups(self._study, arm_index)
            self._arms[cache_key] = searches.apply_values(self._study.arms[arm_index], groups, values, self._merger)
        return self._arms[cache_key]

    def plan_trial(self, arm_index: int, values: Json, is_finalist: bool = False) -> TrialPlan:
        if (cache_key := repr((arm_index, values, is_finalist))) not in self._plans:
            arm = searches.to_trial_arm(self.resolve_arm(arm_index, values), self.tuning, self._datasets)
            orders = self._class_orders[: None if is_finalist else self.tuning.class_orders]
            changes = {"evaluate_on": "validation", "class_orders": orders, "seeds": self._study.seeds[:1]}
            trial = self._study.model_copy(update={"arms": [arm], **changes})
            self._plans[cache_key] = TrialPlan(arm, make_plan(trial, self._datasets, self._catalog, self._salt))
        return self._plans[cache_key]

    def count_tasks(self, arm_index: int) -> int:
        """Return the number of scored tasks in an unpruned trial."""
        plan = self.plan_trial(arm_index, {}).plan
        return plan.stages[plan.runs[0].stage].checkpoints

    @cached_property
    def _class_orders(self) -> list[int | list[int | str]]:
        """The trials' class orders, then the finalists'. They permute the study's first order if that is a list."""
        count = self.tuning.class_orders + self.tuning.finalist_class_orders
        numbers = itertools.count(FIRST_TRIAL_CLASS_ORDER)
        first = self._study.class_orders[0]
        if isinstance(first, int) or self.tuning.dataset:
            return list(itertools.islice(numbers, count))
        orders: list[int | list[int | str]] = []
        permutation_count = math.factorial(min(len(first), count))
        while len(orders) < count:
            order = [first[index] for index in expand_order(next(numbers), len(first))]
            # A short list, such as one of two domains, often draws the same permutation again.
            if order not in orders or not self.tuning.class_orders <= len(orders) < permutation_count:
                orders.append(order)
        return orders
