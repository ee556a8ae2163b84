"""Lower and upper bounds on the cost of a tuned study, before it runs."""

import math
from collections import Counter

from pydantic import BaseModel

from cilcore.errors import InvalidInput
from cilcore.results.bundle import Provenance
from cilcore.scheduling import search
from cilcore.scheduling.controller import compute_arm_rungs, list_tested_pairs
from cilcore.scheduling.trials import TrialPlanner
from cilcore.spec.planning.planner import Plan, PlannedRun
from cilcore.spec.resolution import searches
from cilcore.spec.resolution.recipes import RecipeMerger
from cilcore.spec.study import Study
from cilcore.stats.inference import anytime


class CostBounds(BaseModel):
    """Images are counted over all training steps, assuming that nothing is reused from other experiments."""

    trials: int
    least_runs: int
    least_images: int
    most_images: int


def estimate_cost_bounds(
    study: Study, provenance: Provenance, plan: Plan, merger: RecipeMerger | None = None
) -> CostBounds:
    """Bound the cost of `study`. A searching arm is costed at the extremes of each of its ranges in turn.

    Raises:
        InvalidInput: The stopping rule cannot settle a pair within `class_orders.max`.
    """
    min_orders = _compute_min_class_orders(study)
    mandatory_runs = [run for run in plan.runs if run.class_order < min_orders[study.arms[run.arm].condition]]
    min_images = sum(stage.images for stage in plan.get_required_stages(mandatory_runs)) * 1.0
    max_images = sum(stage.images for stage in plan.stages.values()) * 1.0
    trial_planner = TrialPlanner(study, provenance, "", merger)
    trial_count = 0
    reported_images, mandatory_images = (_sum_images_by_arm(plan, runs) for runs in (plan.runs, mandatory_runs))
    for arm_index, arm in ((arm_index, arm) for arm_index, arm in enumerate(study.arms) if arm.search):
        probes = [{}, *searches.iter_probes(arm)]
        plans = [trial_planner.plan_trial(arm_index, values, is_finalist=True).plan for values in probes]
        order_count = trial_planner.tuning.class_orders
        shared_images, trial_images = _split_shared_images(plans, slice(order_count))
        finalist_shared_images, finalist_images = _split_shared_images(plans, slice(order_count, None))
        budget = search.count_trials(arm.search or {}, trial_planner.tuning.trials)
        rungs = compute_arm_rungs(study, trial_planner, arm_index)
        min_images += shared_images + min(trial_images) * _estimate_min_full_trials(budget, rungs)
        max_images += shared_images + max(trial_images) * budget
        # Only the upper bound has finalists, since a search with a single complete trial needs none.
        max_images += finalist_shared_images + max(finalist_images) * min(budget, search.FINALIST_COUNT)
        if default_images := trial_images[0]:
            reported = reported_images[arm_index]
            mandatory_image_count = mandatory_images[arm_index]
            min_images = min_images - mandatory_image_count * (1 - min(trial_images) / default_images)
            max_images = max_images + reported * (max(trial_images) / default_images - 1)
        trial_count += budget
    return CostBounds(
        trials=trial_count,
        least_runs=len(mandatory_runs),
        least_images=int(min_images),
        most_images=math.ceil(max_images),
    )


def _split_shared_images(plans: list[Plan], class_orders: slice) -> tuple[int, list[int]]:
    """Return the images of the stages that all trial `plans` share on `class_orders`, and of each plan's others."""
    stage_images = [
        {stage.key: stage.images for stage in plan.get_required_stages(plan.runs[class_orders])} for plan in plans
    ]
    shared_keys = set(stage_images[0]).intersection(*stage_images)
    shared_images = sum(stage_images[0][key] for key in shared_keys)
    return shared_images, [sum(images.values()) - shared_images for images in stage_images]


def _sum_images_by_arm(plan: Plan, runs: list[PlannedRun]) -> Counter[int]:
    images = Counter[int]()
    for run in runs:
        images[run.arm] += plan.stages[run.stage].images
    return images


def _compute_min_class_orders(study: Study) -> dict[str | None, int]:
    """Return the minimum number of class orders by condition. Raise `InvalidInput` if one exceeds the rule's `max`."""
    if (rule := study.stopping) is None:
        return {arm.condition: len(study.class_orders) for arm in study.arms}
    min_orders = {
        name: anytime.compute_min_units(rule.alpha / len(pairs))
        for name, pairs in list_tested_pairs(study, rule).items()
    }
    if max(min_orders.values()) > rule.max:
        raise InvalidInput(
            "class_orders.max", f"no pair can be settled with fewer than {max(min_orders.values())} class orders"
        )
    return min_orders


def _estimate_min_full_trials(budget: int, rungs: list[int]) -> float:
    """Return the minimum cost of `budget` pruned trials, in full trials.

    The bound assumes that each task costs at least half the mean task cost.
    """
    total = 0.0
    trained_fractions = [(rung - 1) / max(1, rungs[-1] - 1) for rung in rungs[:-1]] + [1.0]
    for start in range(0, budget, search.ROUND_SIZE):
        trial_count = min(search.ROUND_SIZE, budget - start)
        for rung, (previous_fraction, fraction) in enumerate(
            zip([0.0, *trained_fractions], trained_fractions, strict=False)
        ):
            trial_count = search.count_survivors(trial_count, rung - 1) if rung else trial_count
            total += trial_count * (fraction - previous_fraction) / 2
    return total
