"""Print the API's experiments, plans and runs in the terminal."""

import json
from collections import Counter
from collections.abc import Iterable
from datetime import datetime

from rich.console import Console
from rich.filesize import decimal

from cilcore.cli.long_table import print_long_table
from cilcore.cli.output import print_heading
from cilcore.client.state_stream import format_remaining_time, format_run_counts, iter_trial_rows
from cilcore.client.terminal import format_duration, print_message
from cilcore.jsontypes import Json
from cilcore.stats.formatting import escape_unprintable, format_number

RUN_FIELDS = ("class_order", "seed", "id", "status", "tasks_scored")
LEVEL_STYLES = {"info": "", "warning": "yellow", "error": "red"}


def format_local_time(timestamp: str, time_format: str = "%Y-%m-%d %H:%M") -> str:
    return datetime.fromisoformat(timestamp).astimezone().strftime(time_format)


def print_experiment(console: Console, experiment: Json) -> None:
    print_heading(console, f"{experiment['id']}  {experiment['name']}")
    details = format_run_counts(experiment) + format_remaining_time(experiment)
    print_message(console, f"{experiment['status']}, {experiment['progress']:.0%}: {details}")
    for note in filter(None, [experiment["waiting_for"], *experiment["notes"]]):
        print_message(console, note, "yellow")


def print_experiments(console: Console, page: Json) -> None:
    rows = (
        [
            item["name"],
            item["id"],
            item["status"],
            f"{item['progress']:.0%}",
            f"{item['runs']['succeeded']:,}/{item['runs']['total']:,}",
            format_local_time(item["created_at"]),
        ]
        for item in page["items"]
    )
    print_long_table(console, ["name"], ["id", "status", "done", "runs", "submitted"], rows)
    if page["total"] > len(page["items"]):
        print_message(console, f"{len(page['items']):,} of {page['total']:,}; see --limit and --offset.", "dim")


def print_plan(console: Console, plan: Json) -> None:
    spec = plan["spec"]
    datasets, names = (list(dict.fromkeys(arm[field] for arm in spec["arms"])) for field in ("dataset", "name"))
    print_heading(
        console, f"{spec['name']}: {', '.join(datasets)} on {spec['compute']['device']}, {spec['compute']['precision']}"
    )
    arms = f"arms {len(spec['arms'])}"
    if conditions := [condition["name"] for condition in spec["conditions"]]:
        print_message(console, f"Conditions: {', '.join(conditions)}")
        is_full = len(spec["arms"]) == len(conditions) * len(names)
        arms = f"conditions {len(conditions)} x arms {len(names)}" if is_full else f"{arms} in all conditions"
    print_message(console, f"Arms: {', '.join(names)}")
    repeats = f"{arms} x class orders {len(spec['class_orders'])} x seeds {len(spec['seeds'])}"
    is_measured = plan["estimated_seconds"] is not None
    lines = {
        "Runs": f"{plan['runs']:,} ({repeats}), {plan['runs_done']:,} already done",
        "Stages": f"{plan['stages']:,}, {plan['stages_done']:,} already done",
        "Images": f"{plan['images']:,} to train on ({plan['images_unshared']:,} without sharing)",
        "Compute": f"{plan['gigaflops'] / 1000:,.2f} TFLOP" + (" without trials" if plan["outlook"] else ""),
        "Time": _format_time_estimate(plan) if is_measured else "not yet measured for this network",
        "Disk": f"{decimal(plan['disk_bytes'])} with keep: {spec['keep']}",
    }
    if bounds := plan["outlook"]:
        lines["Runs"] = f"{bounds['least_runs']:,} to {plan['runs']:,} ({repeats}), and {bounds['trials']:,} trials"
        lines["Images"] = f"{bounds['least_images']:,} at the least, {bounds['most_images']:,} at the most"
    if plan["feature_images"]:
        duration = f"about {format_duration(plan['feature_seconds'])} for " if plan["feature_seconds"] else ""
        lines["Time"] += f", plus {duration}the frozen features of {plan['feature_images']:,} images"
        lines["Time"] += " unless they are cached"
    for label, value in lines.items():
        print_message(console, f"{label:7} {value}")
    for note in plan["notes"]:
        print_message(console, note, "yellow")


def _format_time_estimate(plan: Json) -> str:
    if not (plan["outlook"] and plan["images"]):
        return f"about {format_duration(plan['estimated_seconds'])}"
    min_seconds, max_seconds = (
        plan["estimated_seconds"] * plan["outlook"][f"{end}_images"] / plan["images"] for end in ("least", "most")
    )
    return f"about {format_duration(min_seconds)} to {format_duration(max_seconds)}"


def print_runs(console: Console, runs: Iterable[Json]) -> None:
    rows = []
    failed = []
    for run in runs:
        accuracies = (
            format_number(run["metrics"][metric]) for metric in ("average_incremental_accuracy", "final_accuracy")
        )
        arm = " in ".join(filter(None, [run["arm"], run["condition"]]))
        rows.append([arm, *(run[field] for field in RUN_FIELDS), *accuracies])
        failed += [run] if run["error"] else []
    print_long_table(console, ["arm", "order"], ["seed", "run", "status", "tasks", "average", "final"], rows)
    print_failures(console, failed)


def print_trials(console: Console, response: Json) -> None:
    for search in response["searches"]:
        print_heading(console, " in ".join(filter(None, [search["name"], search["condition"]])))
        fields = list(search["space"])
        scores = ["score", "finalist_score"] if search["finalists"] else ["score"]
        rows = (
            [
                *(row[field] for field in ("trial", *fields, "state", "tasks")),
                *(format_number(row[field]) for field in scores),
            ]
            for row in iter_trial_rows({"searches": [search]})
        )
        print_long_table(console, ["trial", *fields], ["state", "tasks", *scores], rows)
        for warning in search["warnings"]:
            print_message(console, warning, "yellow")
    for line in response["lines"] or ["No arm has a search."]:
        print_message(console, line)


def print_items(items: Iterable[Json]) -> None:
    """Stream `items` as one JSON page, with one item per line."""
    total = 0
    opening = '{"items": ['  # Not printed before the first item, since fetching it may fail.
    for total, item in enumerate(items, start=1):
        print("," if total > 1 else opening, json.dumps(item), sep="\n", end="")
    print(f'{"" if total else opening}\n], "total": {total}}}')


def print_failures(console: Console, runs: Iterable[Json]) -> None:
    error_counts = Counter(run["error"] for run in runs if run["error"])
    for message, count in error_counts.most_common(5):
        for line in f"{count:,} failed: {message}".splitlines():
            print_message(console, line, "red")


def print_event(console: Console, event: Json) -> None:
    style = LEVEL_STYLES[event["level"]]
    for line in f"{format_local_time(event['at'], '%H:%M:%S')} {event['message']}".splitlines():
        if style or not line.isascii():
            print_message(console, line, style)
        else:  # The common case bypasses rich, which is slow.
            console.file.write(f"{escape_unprintable(line)}\n")
