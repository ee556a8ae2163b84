"""Print the API's statistics responses in the terminal."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from cilcore.cli.long_table import print_long_table
from cilcore.cli.output import print_heading, print_table
from cilcore.client.terminal import print_message
from cilcore.jsontypes import Json
from cilcore.stats.formatting import (
    COST_COLUMNS,
    MISSING,
    describe_mean_and_sd,
    format_confidence_level,
    format_count,
    format_interval,
    format_list,
    format_number,
    format_p_value,
    format_size,
    get_metric_heading,
    replace_underscores,
)

_AMONG_BEST = {True: "yes", False: "no", None: "untested"}
_OUTCOMES = {"differs": "yes", "equal": "equal", "open": "open", "untested": MISSING}
_TRANSIENT_REASONS = "unfinished", "incomplete"  # Runs that are excluded temporarily are not listed.


def print_results(console: Console, results: Json) -> None:
    """Print the verdict and one table for several conditions, or all statistics for a single condition."""
    if len(results["paired"]["conditions"]) == 1:
        print_summary(console, results["summary"])
    print_tests(console, results)


def print_tests(console: Console, tests: Json) -> None:
    paired = tests["paired"]
    tukey = tests["tukey"]
    print_paired(console, paired)
    if len(paired["conditions"]) == 1:
        print_tukey(console, tukey | {"caveats": [text for text in tukey["caveats"] if text not in paired["caveats"]]})


def print_summary(console: Console, summary: Json) -> None:
    arms = summary["arms"]
    is_one_condition = len({arm["condition"] for arm in arms}) == 1
    names = [arm["name"] if is_one_condition else f"{arm['name']} in {arm['condition']}" for arm in arms]
    columns: dict[str, Sequence[object]] = {
        get_metric_heading(metric): [_format_mean_and_sd(arm["metrics"][metric], arm["n"]) for arm in arms]
        for metric in arms[0]["metrics"]
    }
    for cost, (title, format_cost) in COST_COLUMNS.items():
        if any(arm[cost] is not None for arm in arms):
            columns[title] = [format_cost(arm[cost]) for arm in arms]
    print_heading(console, describe_mean_and_sd(max(arm["n"] for arm in arms), summary["unit"], "Mean (SD)"))
    rows = zip(names, (arm["n"] for arm in arms), *columns.values(), strict=True)
    print_table(console, ["arm"], ["n", *(title.replace(" ", "\n", 1) for title in columns)], rows)


def print_paired(console: Console, paired: Json) -> None:
    direction = "lower" if paired["lower_is_better"] else "higher"
    print_heading(console, f"Verdict on {replace_underscores(paired['metric'])} ({direction} is better)")
    print_heading(console, paired["headline"])
    for line in paired["lines"]:
        print_message(console, line)
    _print_caveats(console, paired)
    if len(paired["conditions"]) > 1:
        return _print_by_condition(console, paired)
    _print_ranking(console, paired)
    if paired["reason"] is None:
        print_heading(console, f"{paired['test_name']}, over {format_count(paired['n'], paired['unit'])}")
        _print_pairs(console, paired)
        for note in paired["notes"]:
            if note["kind"] == "anytime_valid":
                print_message(console, note["text"], "dim")
    return None


def print_tukey(console: Console, tukey: Json) -> None:
    scope = "" if tukey["class_order"] is None else f" of class order {tukey['class_order']}"
    units = format_count(tukey["n"], tukey["unit"])
    print_heading(console, f"{tukey['test_name']} on {replace_underscores(tukey['metric'])}, over {units}{scope}")
    rows = [[*_format_arm_cells(group), format_p_value(group["shapiro_p"])] for group in tukey["groups"]]
    print_table(console, ["arm"], ["n", "mean", "SD", "Shapiro-Wilk p"], rows)
    if tukey["reason"] is None:
        print_message(console, f"ANOVA: F {tukey['anova']['f']:.4g}, p {format_p_value(tukey['anova']['p'])}")
        _print_pairs(console, tukey)
        for caveat in tukey["caveats"]:
            print_message(console, caveat, "yellow")
    else:
        print_message(console, tukey["verdict"])


def print_effects(console: Console, effects: Json) -> None:
    print_heading(console, effects["test_name"])
    print_message(console, effects["verdict"])
    _print_caveats(console, effects)
    if effects["reason"] is not None:
        return
    rows = [
        [
            _format_with_dataset(effect, effect["name"]),
            f"{effect['df']}, {effect['df_error']}",
            *(MISSING if effect[field] is None else f"{effect[field]:.3g}" for field in ("f", "epsilon")),
            format_p_value(effect["p_adj"]),
            MISSING if effect["reason"] else "yes" if effect["reject"] else "open",
        ]
        for effect in effects["effects"]
    ]
    print_long_table(console, ["effect"], ["df", "F", "epsilon", "adj. p", "significant?"], rows)
    means = [
        [_format_with_dataset(entry, f"{entry['axis']}={entry['level']}"), format_number(entry["mean"])]
        for entry in effects["means"]
    ]
    print_long_table(console, ["level"], ["mean"], means)


def _format_with_dataset(item: Json, name: str) -> str:
    return name if item["dataset"] is None else f"{item['dataset']}: {name}"


def _print_by_condition(console: Console, paired: Json) -> None:
    arms = sorted([*paired["ranking"], *paired["bounds"]], key=lambda arm: (arm["bound"], arm["colour"]))
    names = {arm["row"]: arm["row"] + " (bound)" * arm["bound"] for arm in arms}
    cells = {(arm["row"], arm["condition"]): _format_condition_cell(arm, paired["n"]) for arm in arms}
    conditions = [entry["condition"] for entry in paired["conditions"]]
    rows = [[name, *(cells.get((row, condition), "") for condition in conditions)] for row, name in names.items()]
    print_long_table(console, ["arm", *conditions], [], rows)
    description = describe_mean_and_sd(max(arm["n"] for arm in arms), paired["unit"], "Mean (SD)")
    has_marks = any("*" in cell for cell in cells.values())
    print_message(
        console, f"{description}." + " *: not significantly worse than the best in its column." * has_marks, "dim"
    )
    print_message(console, "--condition NAME shows the pairs and Tukey's test of one condition.", "dim")


def _format_condition_cell(arm: Json, default_n: int) -> str:
    spread = "" if arm["sd"] is None else f" ({format_number(arm['sd'])})"
    return (
        format_number(arm["mean"]) + spread + "*" * bool(arm["among_best"]) + f" n={arm['n']}" * (arm["n"] != default_n)
    )


def _print_ranking(console: Console, paired: Json) -> None:
    """Omit the memory column if no arm has a value, as in `cil compare`."""
    arms = [*paired["ranking"], *paired["bounds"]]
    has_memory = any(arm["memory_bytes"] is not None for arm in arms)
    headings = ["n", "mean", "SD", f"{format_confidence_level(paired['alpha'])} interval", "among\nthe best"]
    rows = [
        [
            *_format_arm_cells(arm),
            format_interval(arm["lower"], arm["upper"]),
            "bound" if arm["bound"] else _AMONG_BEST[arm["among_best"]],
        ]
        + [format_size(arm["memory_bytes"])] * has_memory
        for arm in arms
    ]
    print_table(console, ["arm, best first"], headings + ["memory"] * has_memory, rows)


def _print_pairs(console: Console, test: Json) -> None:
    rows = [
        [
            f"{pair['group2']} - {pair['group1']}",
            format_number(pair["meandiff"], signed=True),
            format_interval(pair["lower"], pair["upper"], signed=True),
            format_p_value(pair["p_adj"]),
            _format_outcome(pair),
        ]
        for pair in test["pairs"]
    ]
    print_long_table(
        console, ["pair"], ["diff", f"{format_confidence_level(test['alpha'])} interval", "adj. p", "differ?"], rows
    )
    if any(pair.get("more_needed") for pair in test["pairs"]):
        print_message(
            console,
            f"(+n): about n more {replace_underscores(test['unit'])}s would give 80% power at the observed effect.",
            "dim",
        )
    untested: dict[str, list[str]] = {}
    for pair, (name, *_) in zip(test["pairs"], rows, strict=True):
        if pair["reason"]:
            untested.setdefault(pair["reason"], []).append(name)
    for reason, names in untested.items():
        print_message(console, f"Not tested, {format_list(names)}: {reason}.", "dim")


def _format_outcome(pair: Json) -> str:
    return f"open (+{pair['more_needed']})" if pair.get("more_needed") else _OUTCOMES[pair["outcome"]]


def _format_arm_cells(arm: Json) -> list[object]:
    return [arm["name"], arm["n"], format_number(arm["mean"]), format_number(arm["sd"])]


def _format_mean_and_sd(estimate: Json, arm_n: int) -> Text:
    """Use two lines, so that more metrics fit in one table."""
    spread = "" if estimate["sd"] is None else f"\n({format_number(estimate['sd'])})"
    count_note = f"\nn={estimate['n']}" if 0 < estimate["n"] < arm_n else ""  # Older runs lack the newer metrics.
    return Text.assemble(format_number(estimate["mean"]), (spread + count_note, "dim"))


def _print_caveats(console: Console, response: Json) -> None:
    for note in response["notes"]:
        if note["kind"] != "anytime_valid":  # It is printed below the intervals of the differences.
            print_message(console, note["text"], "yellow")
    excluded = response["left_out"]
    listed_runs = [run for run in excluded["runs"] if run["why"] not in _TRANSIENT_REASONS][:5]
    for run in listed_runs:
        arm = run["arm"] if run["condition"] is None else f"{run['arm']} in {run['condition']}"
        print_message(
            console, f"  excluded, {run['why']}: {arm}, class order {run['class_order']}, seed {run['seed']}", "dim"
        )
    if omitted_count := excluded["total"] - sum(excluded[reason] for reason in _TRANSIENT_REASONS) - len(listed_runs):
        print_message(console, f"  and {omitted_count:,} more", "dim")
