"""The checkpoints that each value of `keep` retains. Both job stores and the plan's disk estimate use this table."""

from typing import Literal

from cilcore.spec.planning.stages import StageKind
from cilcore.spec.study import Keep

RetentionRule = Literal["every", "last", "none"]
RETENTION_RULES: dict[Keep, dict[StageKind, RetentionRule]] = {
    # A generator's earlier checkpoints serve only to resume it, and a base is no run's final network.
    "all": {"base": "every", "generator": "last", "trajectory": "every"},
    "final": {"base": "none", "generator": "last", "trajectory": "last"},
    "none": {"base": "none", "generator": "none", "trajectory": "none"},
}


def count_retained_checkpoints(keep: Keep, kind: StageKind, checkpoint_count: int) -> int:
    """Return how many of a finished stage's last checkpoints are retained."""
    return {"every": checkpoint_count, "last": min(1, checkpoint_count), "none": 0}[RETENTION_RULES[keep][kind]]
