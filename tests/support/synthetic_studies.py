"""Builders of synthetic results, which need no training."""

from dataclasses import replace
from typing import Any

import numpy as np

from cilcore.export.csv_tables import TASK_FIELDS
from cilcore.results.metrics import compute_run_metrics
from cilcore.spec.recipe import Recipe, Scenario
from cilcore.stats.observations import Observations
from cilcore.stats.queries import StatisticsQuery
from cilcore.stats.results_reader import LocalResultsReader


def build_observations(values, metric="value", status=None, **changes) -> Observations:
    """Convert an array of shape (arms a, b, ...; class orders from 1; seeds from 0). NaN is a missing value."""
    values = np.atleast_3d(np.asarray(values, dtype=float))
    arm, order, seed = (axis.ravel().tolist() for axis in np.indices(values.shape))
    observations = Observations.from_columns(
        arm=[chr(ord("a") + index) for index in arm],
        class_order=[index + 1 for index in order],
        seed=seed,
        values={metric: values.ravel().tolist()},
        status=status,
    )
    return replace(observations, **changes)


def replace_values(observations: Observations, values: np.ndarray) -> Observations:
    """Return a copy with new `values` of the same shape, which is faster than `build_observations` in simulations."""
    column = np.where(np.isnan(observations.value), np.nan, values.ravel())
    return replace(observations, values={observations.metric: column})


def generate_noisy_values(means, orders=6, seeds=3) -> np.ndarray:
    rng = np.random.default_rng(0)
    order_effect = rng.normal(0, 0.015, (1, orders, 1))
    return np.reshape(means, (-1, 1, 1)) + order_effect + rng.normal(0, 0.005, (len(means), orders, seeds))


def generate_runs(levels: dict[str, float], orders=5, seeds=2, tasks=3, condition=None) -> list[dict[str, Any]]:
    """Return succeeded runs in the API's format. `levels` is each arm's initial accuracy, which falls by task."""
    rng = np.random.default_rng([1, *(condition or "").encode()])
    runs = []
    for arm, level in levels.items():
        for order, seed in np.ndindex(orders, seeds):
            matrix = [(level - 0.05 * task + rng.normal(0, 0.01, task + 1)).tolist() for task in range(tasks)]
            accuracies = [sum(row) / len(row) for row in matrix]
            run = {"id": f"run{len(runs)}", "arm": arm, "class_order": order + 1, "seed": seed, "error": None}
            run["tasks"] = [
                {"task": task + 1, "classes": [task, "cat"], "accuracy": accuracies[task], "accuracy_per_task": row}
                | dict.fromkeys(TASK_FIELDS[4:])
                for task, row in enumerate(matrix)
            ]
            run |= {"condition": condition, "memory_bytes": 6_200_000, "parameters": 464_154, "train_seconds": 750.0}
            runs.append(run | {"status": "succeeded", "metrics": compute_run_metrics(accuracies, matrix)})
    return runs


def generate_condition_runs(levels: dict[str, dict[str, float]], **sizes) -> list[dict[str, Any]]:
    return [run for name, arm_levels in levels.items() for run in generate_runs(arm_levels, condition=name, **sizes)]


def build_reader(runs, fields=None, repeats_added=False, **changes) -> LocalResultsReader:
    """Return a reader with a synthetic spec for `runs`. `fields` overrides arm fields, by arm or condition name."""
    fields = fields or {}
    defaults = Recipe(scenario=Scenario(base_classes=4, increment=3)).model_dump(mode="json")
    defaults |= {"dataset": "digits", "dataset_hash": "digits", "bound": False, "method": None}
    arms = []
    for condition, name in dict.fromkeys((run["condition"], run["arm"]) for run in runs):
        condition_fields = fields.get(condition, {})
        arm_fields = fields.get(name, {})
        levels = condition_fields.get("levels", {}) | arm_fields.get("levels", {})
        arms.append(defaults | condition_fields | arm_fields | {"name": name, "condition": condition, "levels": levels})
    names = [name for name in dict.fromkeys(arm["condition"] for arm in arms) if name]
    spec = {
        "arms": arms,
        "conditions": [{"name": name, "levels": fields.get(name, {}).get("levels", {})} for name in names],
        "class_orders": sorted({run["class_order"] for run in runs}),
        "evaluate_on": "test",
    }
    datasets = {arm["dataset_hash"]: {"labels": list(range(10))} for arm in arms}
    runs = [run | {"metrics": run["metrics"] or {}} for run in runs]
    return LocalResultsReader(spec | changes, enumerate(runs), {"datasets": datasets, "repeats_added": repeats_added})


def read_observations(runs) -> Observations:
    return build_reader(runs).read_observations(StatisticsQuery())


def compute_run_curves(runs):
    return build_reader(runs).get_curves(StatisticsQuery())


def build_thesis_grid(orders=10):
    """Return a reader for 3 selectors x 3 correctors and a bound, at 2 noise levels with different best selectors."""
    correctors = {"none": 0.0, "il2m": 0.04, "bic_an": 0.1}
    selectors = {"variance=0": (0.5, 0.55, 0.52), "variance=0.5": (0.3, 0.26, 0.35)}
    fields = {name: {"levels": {"noise.variance": value}} for name, value in zip(selectors, (0, 0.5), strict=True)}
    fields["joint"] = {"bound": True}
    levels = {name: {"joint": 0.8} for name in selectors}
    for condition, means in selectors.items():
        for selector, mean in zip(("random", "herding", "core_high"), means, strict=True):
            for corrector, gain in correctors.items():
                levels[condition][f"{selector}+{corrector}"] = mean + gain
                fields[f"{selector}+{corrector}"] = {"levels": {"selector": selector, "corrector": corrector}}
    return build_reader(generate_condition_runs(levels, orders=orders), fields)
