"""The trials that a search proposes, and its choice among the finalists."""

import math

import pytest

from cilcore.results.tuning_state import Search
from cilcore.scheduling.search import ScoreRequest, advance_search
from cilcore.spec.study import SearchRange, Tuning

SPACE = {
    "lr": SearchRange(low=1e-3, high=0.3, log=True, whole=False),
    "epochs": SearchRange(low=1, high=50, whole=True),
    "momentum": SearchRange(low=0, high=0.9, whole=False),
    "temperature": [1, 2, 4],
}


def list_proposals(space, budget, score=lambda request: 0.5, start=None):
    search = Search(rungs=[2, 3, 5])
    assert advance_search(search, space, start or {}, Tuning(trials=budget), score) == []
    assert search.winner is not None
    return [tuple(trial.values.values()) for trial in search.trials]


def score_values(request):
    values = request.values
    if values["lr"] > 0.2:
        return "diverged"
    return 1 / (1 + abs(math.log(values["lr"] / 0.03)) + values["epochs"] / 50 + values["temperature"] / 4)


def test_proposals_are_those_of_release_0_3_0_with_optuna_4():
    proposals = list_proposals(SPACE, 40, score_values, {"lr": 0.02, "epochs": 10, "momentum": 0.9, "temperature": 2})
    assert proposals[::3] == [
        (0.02, 10, 0.9, 2),
        (0.0255, 47, 0.0639, 4),
        (0.00452, 39, 0.411, 4),
        (0.00604, 19, 0.513, 2),
        (0.243, 22, 0.305, 1),
        (0.0035, 25, 0.195, 2),
        (0.14, 50, 0.022, 4),
        (0.0142, 16, 0.791, 1),
        (0.146, 6, 0.423, 1),
        (0.0147, 41, 0.47, 4),
        (0.0292, 35, 0.57, 1),
        (0.0223, 42, 0.682, 1),
        (0.00999, 33, 0.56, 1),
        (0.0998, 45, 0.612, 2),
    ]


@pytest.mark.parametrize(
    ("space", "budget", "expected_count"),
    [
        ({"a": list("abcdefg")}, 10, 7),
        ({"a": list("abcdefg"), "b": [{"kind": "x"}, None, 1]}, 20, 20),
        ({"a": [1, 2, 2], "b": SearchRange(low=1, high=12, whole=True, log=True)}, 40, 24),
        ({"a": SearchRange(low=1, high=1.1, whole=False)}, 20, 11),
    ],
)
def test_no_point_is_repeated_and_an_exhausted_space_ends_the_search(space, budget, expected_count):
    proposals = list_proposals(space, budget)
    assert len(proposals) == len(set(map(repr, proposals))) == expected_count


TRIAL_SCORES = {"own": 0.1, "best": 0.9, "second": 0.8, "third": 0.7, "fourth": 0.6, "fifth": 0.5}


def advance_with_finalist_scores(search, finalist_scores, **tuning):
    def get_score(request):
        return (finalist_scores if request.is_finalist else TRIAL_SCORES).get(request.values["a"])

    return advance_search(search, {"a": list(TRIAL_SCORES)}, {"a": "own"}, Tuning(**tuning), get_score)


@pytest.mark.parametrize(
    ("finalist_scores", "expected_winner"),
    [
        ({"own": 0.6, "best": 0.5, "second": 0.5}, "own"),
        ({"own": 0.5, "best": 0.5, "second": 0.5}, "own"),
        ({"own": 0.5, "best": 0.6, "second": 0.7}, "second"),
        ({"own": 0.1, "best": "diverged", "second": 0.0}, "own"),
        ({"own": "diverged", "best": "diverged", "second": "diverged"}, "third"),
    ],
)
def test_own_values_win_unless_another_finalist_scores_higher(finalist_scores, expected_winner):
    search = Search(rungs=[2, 3, 5])
    pending = advance_with_finalist_scores(search, finalist_scores | {"own": None})
    assert (pending, search.winner) == ([ScoreRequest({"a": "own"}, 5, True)], None)
    assert search.trials[0].scores == [0.1] * 3, "the first trial was pruned, and must be resumed"

    search = Search.model_validate_json(search.model_dump_json())
    assert advance_with_finalist_scores(search, finalist_scores) == []
    assert search.trials[search.winner].values == {"a": expected_winner}
    finalists = [search.trials[index] for index in search.finalists]
    assert {trial.values["a"]: trial.error or trial.finalist_score for trial in finalists} == finalist_scores


def test_without_finalist_class_orders_the_best_trial_wins():
    search = Search(rungs=[2, 3, 5])
    assert advance_with_finalist_scores(search, {}, finalist_class_orders=0) == []
    assert (search.trials[search.winner].values, search.trials[0].state) == ({"a": "best"}, "pruned")
    assert search.finalists == []
