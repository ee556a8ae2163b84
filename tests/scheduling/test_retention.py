import pytest

from cilcore.scheduling.retention import (
    StageUsage,
    decide_retention,
    has_required_checkpoints,
    select_expired_checkpoints,
)

ACTIVE_CHILD = {"has_active_child": True, "has_unfinished_child": True}


@pytest.mark.parametrize(
    ("stage", "expected", "expected_including_unfinished"),
    [
        (StageUsage("trajectory", "done", []), "none", "none"),
        (StageUsage("trajectory", "done", ["none", "final"]), "last", "last"),
        (StageUsage("trajectory", "done", ["all", "final"]), "every", "every"),
        (StageUsage("trajectory", "done", ["none"], is_tuning=True), "none", "none"),
        (StageUsage("trajectory", "running", ["none"]), "every", "every"),
        (StageUsage("trajectory", "idle", ["none"]), "every", "none"),
        (StageUsage("trajectory", "failed", ["final"]), "every", "last"),
        (StageUsage("base", "done", ["final"]), "none", "none"),
        (StageUsage("base", "done", ["none"], **ACTIVE_CHILD), "every", "every"),
        (StageUsage("base", "done", ["none"], has_unfinished_child=True), "every", "none"),
        (StageUsage("base", "done", ["none"], is_tuning=True), "every", "every"),
        (StageUsage("generator", "done", ["none"], **ACTIVE_CHILD), "last", "last"),
        (StageUsage("generator", "idle", ["none"], is_tuning=True), "every", "every"),
    ],
)
def test_decide_retention_covers_studies_dependents_and_retries(stage, expected, expected_including_unfinished):
    assert decide_retention(stage) == expected
    assert decide_retention(stage, include_unfinished=True) == expected_including_unfinished


def test_select_expired_checkpoints_retains_only_the_last_recorded_task_as_last():
    checkpoints = {2: "c", 0: "a", 1: None}
    assert select_expired_checkpoints(checkpoints, "every") == {}
    assert select_expired_checkpoints(checkpoints, "last") == {0: "a"}
    assert select_expired_checkpoints(checkpoints, "none") == {0: "a", 2: "c"}
    assert select_expired_checkpoints({0: "a", 1: None}, "last") == {0: "a"}


def test_has_required_checkpoints_follows_keep():
    assert [has_required_checkpoints({0: None, 1: "b"}, keep) for keep in ("none", "final", "all")] == [
        True,
        True,
        False,
    ]
    assert not has_required_checkpoints({0: "a", 1: None}, "final")
