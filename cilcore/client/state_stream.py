"""Consume and format the states of a polled experiment."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from rich.console import Console

from cilcore.client.progress import open_progress_bar
from cilcore.client.terminal import format_duration, print_message
from cilcore.errors import CilError
from cilcore.jsontypes import Json
from cilcore.stats.formatting import format_failures

if TYPE_CHECKING:
    from cilcore.client.connection import Connection


def format_run_counts(experiment: Json) -> str:
    counts = experiment["runs"]
    others = (
        f", {count:,} {status}" for status, count in counts.items() if count and status not in ("total", "succeeded")
    )
    return f"{counts['succeeded']:,} of {counts['total']:,} runs done{''.join(others)}"


def format_remaining_time(experiment: Json) -> str:
    if experiment["eta_seconds"] is None:
        return ""
    qualifier = "at most" if experiment["eta_is_upper_bound"] else "about"
    return f", {qualifier} {format_duration(experiment['eta_seconds'])} left"


def get_final_state(states: Iterable[dict[str, Any]]) -> dict[str, Any]:
    return deque(states, maxlen=1)[0]


def with_progress(states: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    last_waiting_reason = None
    with open_progress_bar(estimates_time=False) as update:
        for state in states:
            update(state["name"], state["progress"], 1, format_run_counts(state) + format_remaining_time(state))
            if state["waiting_for"] not in (None, last_waiting_reason):
                print_message(Console(stderr=True), state["waiting_for"], "yellow")
            last_waiting_reason = state["waiting_for"]
            yield state


def check_succeeded(connection: Connection, final_state: dict[str, Any]) -> None:
    if final_state["status"] == "cancelled":
        raise CilError(f"the experiment was cancelled; `cil retry {final_state['id']}` resumes it")
    if final_state["status"] == "failed":
        failed = connection.get_json(f"/experiments/{final_state['id']}/runs", status="failed", limit=1, tasks=False)
        for first in failed["items"]:
            raise CilError(format_failures(failed["total"], first["arm"], first["error"]))


def iter_trial_rows(response: Json) -> Iterator[Json]:
    """Yield one row per trial. Its `score` is measured on validation images after `tasks` tasks."""
    for search in response["searches"]:
        for index, trial in enumerate(search["trials"]):
            rung_scores = list(zip(search["rungs"], trial["scores"], strict=False))
            tasks, score = rung_scores[-1] if rung_scores else (0, None)
            state = "winner" if index == search["winner"] else trial["state"]
            arm = {"condition": search["condition"], "arm": search["name"]}
            scores = {"tasks": tasks, "score": score, "finalist_score": trial["finalist_score"]}
            yield arm | {"trial": index, "state": state} | scores | trial["values"]
