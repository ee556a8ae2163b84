"""Hyperparameter search for one arm: Optuna proposes a round of trials, and successive halving prunes it at each
rung. The finalists are then rescored on additional class orders.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cilcore.jsontypes import Json
from cilcore.results.tuning_state import Search, Trial
from cilcore.spec.study import SearchRange, SearchSpace, Tuning

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

ROUND_SIZE = 10
RUNGS = ((0.3, 0.4), (0.6, 0.5))
"""For each early rung: the fraction of the tasks that precede it, and the fraction of its trials that survive."""
FINALIST_COUNT = 3
"""Maximum number of finalists, including the first trial."""
TPE_SETTINGS: Json = {
    "n_startup_trials": ROUND_SIZE,
    "n_ei_candidates": 24,
    "multivariate": False,
    "group": False,
    "constant_liar": True,
}
"""Every setting that proposals depend on and that Optuna has not deprecated. Its defaults change between releases."""
RANGE_POINTS = 4096
"""Number of evenly spaced points that cover every value of any range small enough for a search to exhaust."""


class ScoreRequest(NamedTuple):
    values: Json
    task_count: int
    is_finalist: bool = False
    """Whether the score includes the `tuning.finalist_class_orders`."""


ScoreGetter = Callable[[ScoreRequest], float | str | None]
"""Returns the score, an error if the values cannot train, or None if the score is pending."""


def compute_rungs(task_count: int, prune: bool) -> list[int]:
    """Return the task counts at which trials are compared. None is pruned after one task, which shows no forgetting."""
    early = {max(2, round(fraction * task_count)) for fraction, _ in RUNGS} if prune else set()
    return [*sorted(rung for rung in early if rung < task_count), task_count]


def count_survivors(count: int, rung: int) -> int:
    return math.ceil(count * RUNGS[rung][1])


def advance_search(
    search: Search, space: SearchSpace, start_values: Json, tuning: Tuning, get_score: ScoreGetter
) -> list[ScoreRequest]:
    """Update `search` with every decision that the scores allow. Return the requests whose scores are pending.

    A rung is decided only when all its trials have a score, so the order in which scores arrive has no effect.
    """
    while search.winner is None:
        running = [trial for trial in search.trials if trial.state == "running"]
        finalists = [index for index in search.finalists if search.trials[index].state == "complete"]
        requests = [ScoreRequest(trial.values, search.rungs[len(trial.scores)]) for trial in running]
        requests += [ScoreRequest(search.trials[index].values, search.rungs[-1], True) for index in finalists]
        if None in (scores := list(map(get_score, requests))):
            return [request for request, score in zip(requests, scores, strict=True) if score is None]
        if running:
            _decide_rung(search, running, scores)
        elif finalists:
            _decide_finalists(search, dict(zip(finalists, scores, strict=True)))
        elif (remaining := tuning.trials - len(search.trials)) > 0 and (
            proposed := _propose_trials(search, space, start_values, min(ROUND_SIZE, remaining))
        ):
            search.trials += proposed
        elif tuning.finalist_class_orders and search.trials[0].state == "pruned":
            search.trials[0].state = "running"  # It has the arm's own values, so it is a finalist in any case.
        elif complete := [index for index, trial in enumerate(search.trials) if trial.state == "complete"]:
            complete.sort(key=lambda index: -search.trials[index].scores[-1])
            if tuning.finalist_class_orders and len(complete) > 1 and not search.finalists:
                search.finalists = sorted(sorted(complete, key=lambda index: index > 0)[:FINALIST_COUNT])
            else:
                search.winner = complete[0]
        elif pruned := [trial for trial in search.trials if trial.state == "pruned"]:
            # Every surviving trial has failed, so resume the best pruned one.
            max(pruned, key=lambda trial: (len(trial.scores), trial.scores[-1])).state = "running"
        else:
            break
    return []


def list_speculative_trials(search: Search, get_score: ScoreGetter) -> list[ScoreRequest]:
    """Return work for idle slots: the next rung of the trials that lead the undecided rung, best first."""
    running = [trial for trial in search.trials if trial.state == "running"]
    if not running or (rung := len(running[0].scores)) == len(search.rungs) - 1:
        return []
    observations = ((get_score(ScoreRequest(trial.values, search.rungs[rung])), trial) for trial in running)
    scored = sorted(
        ((score, trial) for score, trial in observations if isinstance(score, float)), key=lambda pair: -pair[0]
    )
    leaders = scored[: count_survivors(len(running), rung)]
    requests = (ScoreRequest(trial.values, search.rungs[rung + 1]) for _, trial in leaders)
    return [request for request in requests if get_score(request) is None]


def _decide_rung(search: Search, running: list[Trial], scores: list[Any]) -> None:
    rung = len(running[0].scores)
    for trial, score in zip(running, scores, strict=True):
        if isinstance(score, str):
            trial.state = "failed"
            trial.error = score
        else:
            trial.scores.append(score)
    ranked = sorted((trial for trial in running if trial.state == "running"), key=lambda trial: -trial.scores[-1])
    is_last = rung == len(search.rungs) - 1
    for trial in ranked[0 if is_last else count_survivors(len(running), rung) :]:
        trial.state = "complete" if is_last else "pruned"


def _decide_finalists(search: Search, scores: dict[int, Any]) -> None:
    """Record `scores`, by trial index, and choose the winner unless all are errors. The lowest index wins a tie."""
    for index, score in scores.items():
        trial = search.trials[index]
        if isinstance(score, str):
            trial.state = "failed"
            trial.error = score
        else:
            trial.finalist_score = score
    scored = (index for index in scores if search.trials[index].state != "failed")
    search.winner = max(scored, key=scores.__getitem__, default=None)


def _propose_trials(search: Search, space: SearchSpace, start_values: Json, count: int) -> list[Trial]:
    """Return up to `count` new trials. A search's first trial has the `start_values` that lie within `space`."""
    import optuna  # Slow to import, and the API never proposes trials.

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    distributions = {field: _build_distribution(values) for field, values in space.items()}
    sampler = optuna.samplers.TPESampler(seed=len(search.trials), **TPE_SETTINGS)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for trial in search.trials:
        # A trial that passed more rungs ranks higher, and a failed one ranks last. Scores lie in [0, 1].
        objective = -1.0 if trial.state == "failed" else len(trial.scores) + trial.scores[-1]
        parameters = _to_optuna_parameters(trial.values, space)
        study.add_trial(optuna.trial.create_trial(params=parameters, distributions=distributions, value=objective))
    if not search.trials:
        study.enqueue_trial(_to_optuna_parameters(start_values, space))
    suggestions = [study.ask(distributions).params for _ in range(count)]
    points = [
        {field: _from_optuna_parameter(suggestion[field], space[field]) for field in space}
        for suggestion in suggestions
    ]
    return [Trial(values=point) for point in _replace_repeats(points, [t.values for t in search.trials], space)]


def _replace_repeats(points: list[Json], tried: list[Json], space: SearchSpace) -> Iterator[Json]:
    """Replace each point that is in `tried` or repeated by a random untried one, or drop it if there is none."""
    generator = np.random.RandomState(len(tried))
    seen = list(tried)
    for point in points:
        candidates: Iterable[Json] = [point]
        if point in seen:
            axes = [_shuffle_values(allowed, generator) for allowed in space.values()]
            candidates = (dict(zip(space, values, strict=True)) for values in itertools.product(*axes))
        if untried := next(
            (
                candidate
                for candidate in candidates
                if candidate not in seen and (candidate is point or candidate not in points)
            ),
            None,
        ):
            seen.append(untried)
            yield untried


def _shuffle_values(allowed: SearchRange | list[Any], generator: np.random.RandomState) -> list[Any]:
    """Return the distinct values of `allowed` in random order."""
    if isinstance(allowed, list):
        return [allowed[i] for i in generator.permutation(len(allowed)) if allowed.index(allowed[i]) == i]
    bounds = allowed.low, allowed.high
    numbers = np.geomspace(*bounds, RANGE_POINTS) if allowed.log else np.linspace(*bounds, RANGE_POINTS)
    shuffled = generator.permutation(numbers).tolist()
    return list(
        dict.fromkeys(
            _from_optuna_parameter(round(number) if allowed.whole else number, allowed) for number in shuffled
        )
    )


def count_trials(space: SearchSpace, budget: int) -> int:
    """Return the number of trials of a search: `budget`, or the number of points of a smaller discrete `space`."""
    point_count = 1
    for allowed in space.values():
        if isinstance(allowed, list):
            point_count *= len(set(map(allowed.index, allowed)))
        else:
            point_count *= int(allowed.high - allowed.low) + 1 if allowed.whole else budget
    return min(budget, point_count)


def _build_distribution(values: SearchRange | list[Any]) -> BaseDistribution:
    from optuna import distributions

    if isinstance(values, list):
        return distributions.CategoricalDistribution(range(len(values)))
    if values.whole:
        return distributions.IntDistribution(int(values.low), int(values.high), log=values.log)
    return distributions.FloatDistribution(values.low, values.high, log=values.log)


def _to_optuna_parameters(values: Json, space: SearchSpace) -> Json:
    """Return the `values` that lie within `space`. A choice becomes its index, since Optuna accepts no mappings."""
    parameters: Json = {}
    for field, value in values.items():
        if isinstance(allowed := space[field], list):
            parameters |= {field: allowed.index(value)} if value in allowed else {}
        elif isinstance(value, int | float) and allowed.low <= value <= allowed.high:
            parameters |= {} if allowed.whole and value % 1 else {field: value}
    return parameters


def _from_optuna_parameter(parameter: Any, allowed: SearchRange | list[Any]) -> Any:
    """Return the field value for `parameter`. Floats get 3 significant digits, so a paper can state them exactly."""
    if isinstance(allowed, list):
        return allowed[parameter]
    return parameter if allowed.whole else min(max(float(f"{parameter:.3g}"), allowed.low), allowed.high)
