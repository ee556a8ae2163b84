"""The decisions of a study's searches and stopping rule. A stored decision never changes."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from cilcore.jsontypes import Json


class Decision(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, use_attribute_docstrings=True)


class Trial(Decision):
    values: Json
    """The searched values, by dotted field."""
    state: Literal["running", "pruned", "complete", "failed"] = "running"
    scores: list[float] = []
    """Validation score at each rung that the trial has reached."""
    finalist_score: float | None = None
    """A finalist's validation score after all tasks, as a mean over the trials' and the finalists' class orders."""
    error: str | None = None


class Search(Decision):
    """The trials of one arm in one condition."""

    rungs: list[int]
    """Numbers of scored tasks after which the trials are compared. The last rung is the whole run."""
    trials: list[Trial] = []
    finalists: list[int] = []
    """Indices of the trials that are rescored on additional class orders."""
    winner: int | None = None
    """Index of the best trial, once all trials have ended."""


class SettledPair(Decision):
    first: int
    second: int
    """Index into the study's arms, like `first`."""
    class_orders: int
    """Number of class orders after which the pair was decided."""
    outcome: Literal["differs", "equal"]


class TuningState(Decision):
    searches: list[Search | None] = []
    """The search of each arm, or None."""
    settled: list[SettledPair] = []
    class_orders: dict[int, int] = {}
    """Final number of class orders of each arm that the stopping rule has stopped, by arm index."""
    runs_ahead: int = 0
    """Number of runs that had started speculatively when their arm was stopped."""

    def has_run(self, arm: int, class_order: int) -> bool:
        """Return whether the study still includes the run with these `arm` and `class_order` indices."""
        return class_order < self.class_orders.get(arm, class_order + 1)

    def has_winner(self, arm: int) -> bool:
        search = self.searches[arm] if arm < len(self.searches) else None
        return search is not None and search.winner is not None

    def count_decisions(self) -> int:
        """Return a number that does not decrease as the study advances."""
        trials = [trial for search in self.searches if search for trial in search.trials]
        failed_count = sum(trial.state == "failed" for trial in trials)
        score_count = sum(len(trial.scores) + (trial.finalist_score is not None) for trial in trials)
        return failed_count + score_count + len(self.settled)

    def reset_failed_searches(self) -> TuningState:
        """Return the state with each search reset in which every trial failed."""
        searches = [
            search if search and any(trial.state != "failed" for trial in search.trials) else None
            for search in self.searches
        ]
        return self.model_copy(update={"searches": searches})
