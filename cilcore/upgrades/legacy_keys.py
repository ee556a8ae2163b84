"""Recompute the stage keys of releases 0.1.0 and 0.2.0, whose run directories do not store them.

This module reproduces the planner of those releases on their JSON. It must not follow changes to the current planner.
"""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from cilcore.jsontypes import Json
from cilcore.upgrades.study_conditions import is_noop_noise

_PHASE = {"epochs": 70, "lr": 0.1, "schedule": "cosine", "weight_decay": 0.0005}
_DEFAULTS: Json = {
    "network": "convnet",
    "head": "linear",
    "scenario": {"base_classes": None, "increment": 10, "base": "keep", "clean_base": False, "tasks": None},
    "training": {
        "batch_size": 128,
        "last_batch": "fill",
        "augment": "none",
        "normalize": None,
        "momentum": 0.9,
        "mask_unseen": True,
        "base": _PHASE,
        "incremental": _PHASE | {"divide_lr_by_task": False, "restart": False},
    },
    "noise": None,
    "label_noise": 0.0,
    "memory": {"per_class": 20},
    "selector": "none",
    "replay": {"kind": "exemplars", "per_class": None, "balanced": False},
    "generator": None,
    "loss": "cross_entropy",
    "rebalance": None,
    "corrector": "none",
}


def compute_legacy_run_keys(spec: Json, provenance: Json) -> Iterator[tuple[int, int, int, str, str, str, int]]:
    """Yield the fields of `RunKeys` for each run, in the study's order."""
    arms = [_LegacyArmPlanner(arm, spec, provenance) for arm in spec["arms"]]
    for order_index, order in enumerate(spec["class_orders"]):
        classes = _resolve_class_order(order, provenance["dataset"])
        for seed in spec["seeds"]:
            for arm_index, arm in enumerate(arms):
                yield arm_index, order_index, seed, *arm.compute_keys(classes, seed)


def _resolve_class_order(order: Any, dataset: Json) -> list[int]:
    if isinstance(order, int):
        return np.random.RandomState(order).permutation(len(dataset["labels"])).tolist()
    index_by_name = {
        str(name): index for names in ("class_names", "labels") for index, name in enumerate(dataset[names] or [])
    }
    return [index_by_name[str(label)] for label in order]


def _compute_digest(*parts: Any) -> str:
    return hashlib.blake2b(json.dumps(parts, sort_keys=True).encode(), digest_size=16).hexdigest()


class _LegacyArmPlanner:
    def __init__(self, arm: Json, spec: Json, provenance: Json) -> None:
        self._arm = arm
        self._spec = spec
        self._provenance = provenance
        recipe = {field: arm[field] for field in _DEFAULTS} | {"corrector": "none"}
        if arm["noise"] and is_noop_noise(arm["noise"]) and provenance["engine"] != "engine@1":
            recipe["noise"] = None
        self._base_key, self._trajectory_key = (
            self._compute_config_key("base", self._build_base_recipe(recipe)),
            self._compute_config_key("trajectory", recipe),
        )
        self._generator_key = self._compute_config_key(
            "generator", _DEFAULTS | {field: recipe[field] for field in ("generator", "noise")}
        )
        self._corrector_key = _compute_digest(arm["corrector"], self._get_tag("corrector", arm["corrector"]))[:16]

    def compute_keys(self, classes: list[int], seed: int) -> tuple[str, str, str, int]:
        scenario = self._arm["scenario"]
        replay = self._arm["replay"]
        starts = [0, *range(scenario["base_classes"], len(classes), scenario["increment"]), len(classes)]
        first_scored_task = int(scenario["base"] == "pretrain")
        starts = starts[: scenario["tasks"] and first_scored_task + scenario["tasks"] + 1]
        scored_tasks = [
            classes[start:stop]
            for start, stop in zip(starts[first_scored_task:], starts[first_scored_task + 1 :], strict=False)
        ]
        generators: list[str] = []
        if self._arm["generator"]:
            groups = scored_tasks if replay["balanced"] else scored_tasks[:-1]
            is_dgr = replay["kind"] == "dgr"
            if not (is_dgr or self._get_entry("generator", self._arm["generator"]).get("per_task")):
                groups = [[class_index] for group in groups for class_index in group]
            for group in groups:
                generators.append(_compute_digest(self._generator_key, sorted(group), generators if is_dgr else [], ""))
        base = _compute_digest(_compute_digest(self._base_key, classes[: starts[1]], ""), seed)
        trajectory = _compute_digest(_compute_digest(self._trajectory_key, classes[: starts[-1]], generators), base)
        return base, trajectory, f"{trajectory}-{self._corrector_key}", len(scored_tasks)

    def _build_base_recipe(self, recipe: Json) -> Json:
        scenario = recipe["scenario"]
        replay = recipe["replay"]
        retained_fields = ["network", "head", *([] if scenario["clean_base"] else ["noise", "label_noise"])]
        retained_fields += [] if self._get_entry("loss", recipe["loss"]).get("skips_first_task") else ["loss"]
        training = recipe["training"] | {"incremental": _DEFAULTS["training"]["incremental"]}
        replays_all = replay["kind"] == "memory_only" or (replay["kind"] == "gens" and replay["balanced"])
        if scenario["base"] == "keep" and replays_all:
            training["base"] = training["base"] | {"epochs": 0}
        first_task = _DEFAULTS["scenario"] | {"base_classes": scenario["base_classes"]}
        return (
            _DEFAULTS
            | {field: recipe[field] for field in retained_fields}
            | {"scenario": first_task, "training": training}
        )

    def _compute_config_key(self, kind: str, recipe: Json) -> str:
        compute = self._spec["compute"]
        phases = (recipe["training"][phase] for phase in ("base", "incremental"))
        components = [(role, recipe[role]) for role in ("network", "selector", "loss", "corrector", "generator")]
        components += [("schedule", phase["schedule"]) for phase in phases]
        device_tags = f"device:{compute['device']}", f"precision:{compute['device']}-{compute['precision']}"
        tags = {self._provenance["engine"], *device_tags, *(self._get_tag(*pair) for pair in components if pair[1])}
        config = {field: self._spec[field] for field in ("dataset_hash", "evaluate_on", "compute")}
        shape = self._provenance["dataset"]["shape"]
        return _compute_digest(config | {"kind": kind, "shape": shape, "recipe": recipe, "requires": sorted(tags)})

    def _get_entry(self, role: str, component: str | Json) -> Json:
        kind = component if isinstance(component, str) else component["kind"]
        return next(entry for entry in self._provenance["components"] if (entry["role"], entry["kind"]) == (role, kind))

    def _get_tag(self, role: str, component: str | Json) -> str:
        return "{role}:{kind}@{version}".format(**self._get_entry(role, component))
