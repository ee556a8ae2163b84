"""The retention policy: which checkpoints of a stage expire."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from cilcore.scheduling.readiness import ACTIVE_STAGE_STATUSES, StageStatus
from cilcore.spec.planning.retention import RETENTION_RULES, RetentionRule
from cilcore.spec.planning.stages import StageKind
from cilcore.spec.study import Keep

Checkpoints = Mapping[int, str | None]
"""The checkpoint path of each recorded task of one stage, by task index. None if the task has no checkpoint."""
_RULES_BY_SIZE: tuple[RetentionRule, ...] = ("none", "last", "every")


class StageUsage(NamedTuple):
    """The state of a stage and of its dependents, as far as it affects retention."""

    kind: StageKind
    status: StageStatus
    keep_levels: Collection[Keep]
    """The `keep` of each study that requires the stage."""
    has_active_child: bool = False
    """Whether a stage that starts from this one is pending or running."""
    has_unfinished_child: bool = False
    """Whether such a stage has any status other than done."""
    is_tuning: bool = False
    """Whether a controller may still schedule runs in one of those studies."""


def decide_retention(stage: StageUsage, include_unfinished: bool = False) -> RetentionRule:
    """Decide which checkpoints of a stage must be retained.

    Args:
        stage: The stage's state.
        include_unfinished: Whether the checkpoints that only a retry would resume from may expire.

    Returns:
        The largest amount that a study or a dependent stage requires.
    """
    has_waiting_child = stage.has_active_child or (stage.has_unfinished_child and not include_unfinished)
    is_in_use = has_waiting_child or (stage.is_tuning and stage.kind != "trajectory")
    if stage.status != "done" and (is_in_use or stage.status in ACTIVE_STAGE_STATUSES or not include_unfinished):
        return "every"
    keep_levels: Collection[Keep] = ["all"] if is_in_use else stage.keep_levels
    return max((RETENTION_RULES[keep][stage.kind] for keep in keep_levels), key=_RULES_BY_SIZE.index, default="none")


def select_expired_checkpoints(checkpoints: Checkpoints, rule: RetentionRule) -> dict[int, str]:
    """Return the paths of the `checkpoints` that `rule` does not retain, by task index."""
    retained_tasks = _select_retained_tasks(checkpoints, rule)
    return {task: path for task, path in checkpoints.items() if path and task not in retained_tasks}


def has_required_checkpoints(checkpoints: Checkpoints, keep: Keep) -> bool:
    """Return whether a completed trajectory has every checkpoint that `keep` retains. If not, it is trained again."""
    return all(checkpoints[task] for task in _select_retained_tasks(checkpoints, RETENTION_RULES[keep]["trajectory"]))


def _select_retained_tasks(checkpoints: Checkpoints, rule: RetentionRule) -> set[int]:
    tasks = sorted(checkpoints)
    return set({"every": tasks, "last": tasks[-1:], "none": []}[rule])
