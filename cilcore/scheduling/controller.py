"""Decide from the recorded results which trials and class orders a tuned study runs next.

Decisions consume results in a fixed order, so they do not depend on when the results arrived. Only speculative work
(run-ahead) depends on timing and on the number of execution slots.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import NamedTuple, Protocol

from cilcore.errors import InvalidInput, UntrainableValues
from cilcore.results.bundle import Provenance
from cilcore.results.records import SKIPPED_PREFIX
from cilcore.results.tuning_state import Search, TuningState
from cilcore.scheduling import search as searching
from cilcore.scheduling import stopping
from cilcore.scheduling.search import ScoreRequest
from cilcore.scheduling.trials import TrialPlan, TrialPlanner
from cilcore.spec.planning.planner import PlannedRun
from cilcore.spec.recipe import Scoring
from cilcore.spec.resolution import searches
from cilcore.spec.resolution.layers import format_level_names
from cilcore.spec.study import StoppingRule, Study
from cilcore.stats.inference import anytime


class RecordedResults(Protocol):
    """A consistent snapshot of a study's results."""

    def get_curve(self, score: str) -> Sequence[float]:
        """Return the accuracy after each recorded task of the run with score key `score`."""

    def get_error(self, score: str) -> str | None:
        """Return the error of the trial run with score key `score`, or None if it has not failed."""

    def get_ended_runs(self, metric: str) -> Mapping[tuple[int, int, int], float | None]:
        """Return `metric` of each ended reported run by (arm, class order, seed), or None if it has no value."""


class TrialRun(NamedTuple):
    trial: TrialPlan
    run: PlannedRun
    task_limit: int
    """Number of scored tasks after which the run pauses."""


@dataclass
class ControllerDecision:
    study: Study
    """The study, with each search's winning values applied to its arm."""
    tuning_state: TuningState
    """All decisions so far, to be stored and passed to the next `make_decision`."""
    trials: dict[str, TrialRun] = field(default_factory=dict)
    """The trial runs that should be running, by score key."""
    class_order_limits: list[int] = field(default_factory=list)
    """For each arm, the number of class orders whose runs may start."""
    blocked_reasons: dict[int, str] = field(default_factory=dict)
    """Why an arm cannot go beyond its class order limit, by arm index."""

    def format_new_events(self, previous_state: TuningState) -> list[str]:
        """Return a log message for each winner and each stopped arm that is not in `previous_state`."""
        labels = [arm.name + (f" in {arm.condition}" if arm.condition else "") for arm in self.study.arms]
        already_decided = [
            arm_index
            for arm_index, search in enumerate(previous_state.searches)
            if search and search.winner is not None
        ]
        winner_events = [
            f"Chose {', '.join(format_level_names(search.trials[search.winner].values))} for {labels[arm_index]}."
            for arm_index, search in enumerate(self.tuning_state.searches)
            if search and search.winner is not None and arm_index not in already_decided
        ]
        stopped = sorted(self.tuning_state.class_orders.items() - previous_state.class_orders.items())
        return winner_events + [
            f"Stopped {labels[arm_index]} after {count} class orders." for arm_index, count in stopped
        ]


class Controller:
    """Decides for one study. It caches only trial plans, so a new instance makes the same decisions."""

    def __init__(self, study: Study, provenance: Provenance, salt: str = "") -> None:
        self._study = study
        self._trial_planner = TrialPlanner(study, provenance, salt)

    def make_decision(
        self, previous_state: TuningState, results: RecordedResults, slot_count: int
    ) -> ControllerDecision:
        """Make every decision that `results` allow.

        Args:
            previous_state: The decisions already made. It is not modified.
            results: The results recorded so far.
            slot_count: Number of execution slots to keep busy with speculative work.

        Returns:
            The new tuning state, and the trials and class orders that should run.
        """
        study = self._study
        decision = ControllerDecision(
            study.model_copy(update={"arms": list(study.arms)}), previous_state.model_copy(deep=True)
        )
        decision.tuning_state.searches += [None] * (len(study.arms) - len(decision.tuning_state.searches))
        _advance_searches(decision, self._trial_planner, results, slot_count)
        is_ready = [search is None or search.winner is not None for search in decision.tuning_state.searches]
        limits = _apply_stopping_rule(decision, study.stopping, results, slot_count) if study.stopping else {}
        decision.class_order_limits = [
            ready * limits.get(arm_index, len(study.class_orders)) for arm_index, ready in enumerate(is_ready)
        ]
        return decision


def _advance_searches(
    decision: ControllerDecision, trial_planner: TrialPlanner, results: RecordedResults, slot_count: int
) -> None:
    speculative_trials: list[tuple[int, ScoreRequest]] = []

    def request_trial(arm_index: int, request: ScoreRequest) -> None:
        trial = trial_planner.plan_trial(arm_index, request.values, request.is_finalist)
        for run in trial.plan.runs:
            covered_tasks = (
                decision.trials[run.score].task_limit
                if run.score in decision.trials
                else len(results.get_curve(run.score))
            )
            if request.task_count > covered_tasks:
                decision.trials[run.score] = TrialRun(trial, run, request.task_count)

    for arm_index, arm in enumerate(decision.study.arms):
        if not arm.search:
            continue
        search = decision.tuning_state.searches[arm_index] or Search(
            rungs=compute_arm_rungs(decision.study, trial_planner, arm_index)
        )
        decision.tuning_state.searches[arm_index] = search
        get_score = partial(_get_trial_score, trial_planner, results, arm_index)
        start_values = searches.get_searched_values(trial_planner.resolve_arm(arm_index, {}))
        waiting = searching.advance_search(search, arm.search, start_values, trial_planner.tuning, get_score)
        if failure := _find_failure(trial_planner, results, arm_index, waiting):
            decision.blocked_reasons[arm_index] = (
                f"the search has no winner until a retry, since a trial failed: {failure}"
            )
            continue
        for request in waiting:
            request_trial(arm_index, request)
        speculative_trials += [(arm_index, request) for request in searching.list_speculative_trials(search, get_score)]
        if search.winner is not None:
            winner = trial_planner.resolve_arm(arm_index, search.trials[search.winner].values)
            decision.study.arms[arm_index] = winner.model_copy(update={"search_start": start_values})
        elif not waiting:
            decision.blocked_reasons[arm_index] = f"every trial failed, the first because {search.trials[0].error}"
    for speculative_trial in speculative_trials[
        : max(0, slot_count - len({trial_run.run.stage for trial_run in decision.trials.values()}))
    ]:
        request_trial(*speculative_trial)


def compute_arm_rungs(study: Study, trial_planner: TrialPlanner, arm_index: int) -> list[int]:
    """Return the rungs of an arm's search. Trials that vary only scoring share a trajectory, and are not pruned."""
    trains = any(field.partition(".")[0] not in Scoring.model_fields for field in study.arms[arm_index].search or ())
    return searching.compute_rungs(trial_planner.count_tasks(arm_index), trial_planner.tuning.prune and trains)


def _get_trial_score(
    trial_planner: TrialPlanner, results: RecordedResults, arm_index: int, request: ScoreRequest
) -> float | str | None:
    values, tasks, is_finalist = request
    try:
        runs = trial_planner.plan_trial(arm_index, values, is_finalist).plan.runs
    except InvalidInput as error:
        return str(error)
    curves = [results.get_curve(run.score)[:tasks] for run in runs]
    if errors := [results.get_error(run.score) for run, curve in zip(runs, curves, strict=True) if len(curve) < tasks]:
        return errors[0] if UntrainableValues.MARKER in (errors[0] or "") else None
    return fmean(curve[-1] if trial_planner.tuning.metric == "final_accuracy" else fmean(curve) for curve in curves)


def _find_failure(
    trial_planner: TrialPlanner, results: RecordedResults, arm_index: int, waiting: list[ScoreRequest]
) -> str | None:
    """Return the first error of the `waiting` trials that their values did not cause. Such an error is no score."""
    runs = (
        (run.score, tasks)
        for values, tasks, is_finalist in waiting
        for run in trial_planner.plan_trial(arm_index, values, is_finalist).plan.runs
    )
    errors = ((results.get_error(score), score, tasks) for score, tasks in runs)
    messages = (error for error, score, tasks in errors if error and len(results.get_curve(score)) < tasks)
    return next((message for message in messages if UntrainableValues.MARKER not in message), None)


def list_tested_pairs(study: Study, rule: StoppingRule) -> dict[str | None, list[tuple[int, int]]]:
    """Return the pairs of arm indices that `rule` tests, by condition."""
    members: dict[str | None, list[int]] = defaultdict(list)
    for arm_index, arm in enumerate(study.arms):
        members[arm.condition] += [] if arm.bound else [arm_index]
    names = [arm.name for arm in study.arms]
    return {condition: stopping.list_pairs(names, arms, rule.reference) for condition, arms in members.items()}


def _apply_stopping_rule(
    decision: ControllerDecision, rule: StoppingRule, results: RecordedResults, slot_count: int
) -> dict[int, int]:
    """Record newly settled pairs and stopped arms in `decision`. Return each arm's class order limit."""
    study = decision.study
    tuning_state = decision.tuning_state
    max_orders = len(decision.study.class_orders)
    values, failures = _compute_class_order_means(study, results.get_ended_runs(rule.metric))
    failures = decision.blocked_reasons | failures
    settled = {(pair.first, pair.second): pair for pair in tuning_state.settled}
    running_arms = max(1, len(study.arms) - len(tuning_state.class_orders))
    run_ahead_orders = math.ceil(slot_count / (running_arms * len(study.seeds)))
    limits = dict[int, int]()
    for condition, pairs in list_tested_pairs(study, rule).items():
        min_orders = anytime.compute_min_units(rule.alpha / len(pairs))
        pair_limits: dict[tuple[int, int], int] = {}
        blocked_pairs: dict[tuple[int, int], str] = {}
        for pair in pairs:
            if settled_pair := settled.get(pair) or stopping.decide_pair(
                pair, values[pair[0]], values[pair[1]], rule, len(pairs)
            ):
                settled[pair] = settled_pair
                pair_limits[pair] = settled_pair.class_orders
                continue
            count = min(len(values[arm]) for arm in pair)
            pair_limits[pair] = min(max_orders, max(min_orders, count + run_ahead_orders))
            if message := next((failures[arm] for arm in pair if arm in failures and len(values[arm]) == count), None):
                blocked_pairs[pair] = message
        for arm_index in (arm_index for arm_index, arm in enumerate(study.arms) if arm.condition == condition):
            # An arm with `bound: true` is in no pair, and runs until all other arms have stopped.
            arm_pairs = [pair for pair in pairs if arm_index in pair] or pairs
            limits[arm_index] = max(pair_limits[pair] for pair in arm_pairs)
            if not (open_pairs := [pair for pair in arm_pairs if pair not in settled]):
                tuning_state.class_orders[arm_index] = limits[arm_index]
            elif all(pair in blocked_pairs for pair in open_pairs):
                decision.blocked_reasons.setdefault(arm_index, f"{SKIPPED_PREFIX}{blocked_pairs[open_pairs[0]]}")
    tuning_state.settled = [settled[pair] for pair in sorted(settled)]
    return limits


def _compute_class_order_means(
    study: Study, ended_runs: Mapping[tuple[int, int, int], float | None]
) -> tuple[list[list[float]], dict[int, str]]:
    """Return each arm's means over seeds up to its first incomplete class order, and the failures there, by arm."""
    values = [list[float]() for _ in study.arms]
    failures = {}
    for arm_index, arm in enumerate(study.arms):
        for order in range(len(study.class_orders)):
            runs = [(arm_index, order, seed) for seed in study.seeds]
            seed_values = [value for run in runs if (value := ended_runs.get(run)) is not None]
            if len(seed_values) < len(runs):
                if any(run in ended_runs and ended_runs[run] is None for run in runs):
                    failures[arm_index] = f"{arm.name} has no result on class order {study.class_orders[order]}"
                break
            values[arm_index].append(fmean(seed_values))
    return values, failures
