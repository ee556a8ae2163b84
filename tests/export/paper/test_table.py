import re

import pytest

from cilcore.errors import InvalidInput
from cilcore.stats.results_reader import LocalResultsReader
from tests.support.paper_studies import build_study_reader, export_text

BEST = [0.70, 0.72, 0.74, 0.71]
CLOSE = [0.71, 0.70, 0.73, 0.71]
WORST = [0.30, 0.33, 0.35, 0.30]


def build_reader(accuracies, **spec):
    arms = [
        {"name": name, "selector": "random", "memory": {"per_class": index + 1}, "bound": name == "bound"}
        for index, name in enumerate(accuracies)
    ]
    order_count = len(next(iter(accuracies.values())))
    return build_study_reader(accuracies, **{"arms": arms, "class_orders": order_count} | spec)


def parse_table(reader, *metrics, **query):
    """Return the Markdown table's header, its cells by row, and its caption."""
    table, caption, _ = export_text(reader, "markdown", *metrics, **query).split("\n\n")
    header, _, *rows = (line[2:-2].split(" | ") for line in table.splitlines())
    return header, {name: cells for name, *cells in rows}, caption


def get_first_column(reader, *metrics, **query):
    return [re.sub(r" ± [\d.]+", "", cells[0]) for cells in parse_table(reader, *metrics, **query)[1].values()]


def test_best_mean_is_bold_second_is_underlined_and_a_bound_is_unranked():
    reader = build_reader({"bound": [0.9] * 4, "worst": WORST, "best": BEST, "close": CLOSE})
    assert get_first_column(reader) == ["32.00†", "**71.75**", "<ins>71.25</ins>", "90.00"]
    rows = export_text(reader, "latex", "average_incremental_accuracy").split("\\midrule\n")[1].splitlines()
    assert [row.partition(" & 464k")[0] for row in rows] == [
        r"worst & 32.00 & {\scriptsize$\pm$2.45$^\dagger$}",
        r"best & \textbf{71.75} & {\scriptsize$\pm$1.71}",
        r"close & \underline{71.25} & {\scriptsize$\pm$1.26}",
    ]


def test_with_a_reference_the_mark_is_a_difference_from_it():
    reader = build_reader({"worst": WORST, "best": BEST, "close": CLOSE})
    assert get_first_column(reader, reference="worst") == ["32.00", "**71.75**†", "<ins>71.25</ins>†"]
    assert "†: significantly different from worst (" in parse_table(reader, reference="worst")[2]


def test_means_that_print_equally_tie_and_one_run_has_no_mark():
    reader = build_reader({"a": [0.70004], "b": [0.69996], "c": [0.6], "d": [0.2]})
    assert get_first_column(reader) == ["**70.00**", "**70.00**", "<ins>60.00</ins>", "20.00"]
    caption = parse_table(reader)[2]
    assert caption.endswith("from 1 seed. Bold: best; underlined: second. Differences are not tested.")


def test_the_lowest_mean_is_best_if_lower_is_better():
    reader = build_reader({"worst": WORST, "best": BEST})
    header, rows, _ = parse_table(reader, "forget_rate")
    assert header[1] == "Forget rate ↓"
    assert float(rows["best"][0].split("**")[1]) < float(re.match(r"<ins>([\d.]+)", rows["worst"][0])[1])


def test_one_condition_has_forgetting_and_costs():
    header, rows, _ = parse_table(build_reader({"a": BEST, "b": WORST}))
    assert header == ["Method (CIFAR-100 B0 Inc10)", "Avg.", "Last", "Forgetting ↓", "Trainable", "Storage", "FLOPs"]
    assert rows["b"][3:] == ["464k", "8.0 MB", "400.0M"]


def test_caption_with_every_notation_has_at_most_50_words():
    accuracies = {"the best": BEST * 3, "failed": [None] * 12, "partial": [None, *WORST[1:]] * 3, "bound": BEST * 3}
    arms = [{"name": name, "bound": name == "bound"} for name in accuracies] + [{"name": "once", "condition": "x"}]
    conditions = [{"name": "x"}, {"name": "y", "scenario": {"increment": 5}}]
    reader = build_reader(accuracies, arms=arms, conditions=conditions, evaluate_on="validation")
    runs = list(reader.read_runs(range(len(reader.identities))))
    runs[4 * len(BEST * 3)].update(status="running", metrics={})
    reader = LocalResultsReader(reader.spec, enumerate(runs), reader.provenance)
    metrics = "average_incremental_accuracy", "final_accuracy", "forgetting"
    _, rows, caption = parse_table(reader, *metrics, reference="the best")
    assert (rows["failed"][0], rows["partial"][0][-5:], rows["once"][3]) == ("n/a", "† (9)", "\N{EN DASH}")
    for notation in "Provisional", "validation", "parentheses", "anytime-valid", "Italics", "n/a", "Dash":
        assert notation in caption
    assert len(caption.split()) <= 50


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (
            {
                "arms": [
                    {"method": "der_pp"},
                    {"method": "icarl", "corrector": "bic_an"},
                    {"method": "wa", "name": "x+y"},
                ]
            },
            ["DER++", "iCaRL + BiC-AN", "x+y"],
        ),
        (
            {"grid": {"selector": ["none", "core_high"], "corrector": ["none", "prototypes"]}},
            ["Baseline", "Prototypes", "CORE-high", "CORE-high + Prototypes"],
        ),
        (
            {"method": "icarl", "grid": {"loss.weight": [4], "corrector": ["none", "lda"]}},
            ["iCaRL (weight=4, no corrector)", "iCaRL + LDA (weight=4)"],
        ),
    ],
)
def test_rows_have_the_names_that_papers_use(spec, expected):
    assert list(parse_table(build_study_reader(**spec))[1]) == expected


def test_conditions_are_named_by_their_protocol_or_title():
    conditions = [
        {"scenario": {"base_classes": 0, "increment": 10}},
        {"scenario": {"base_classes": 60, "increment": 5, "shots": 5}},
        {"scenario": {"increment": [50, 20, 30]}, "dataset": "imagenet-r"},
        {"name": "Long-tailed", "scenario": {"imbalance": {"ratio": 0.1, "order": "ordered"}}},
    ]
    reader = build_study_reader(conditions=conditions, grid={"method": ["icarl", "wa"]})
    header, _, _ = parse_table(reader)
    expected = ["CIFAR-100 B0 Inc10", "CIFAR-100 B60 Inc5 5-shot", "ImageNet-R B50 Inc20-30", "Long-tailed"]
    assert header[1:] == [f"{name}: {metric}" for name in expected for metric in ("Avg.", "Last")]
    header, rows, _ = parse_table(build_study_reader(method="icarl", grid={"memory.per_class": [5, 10]}))
    assert header[0] == "Setting (iCaRL)"
    assert list(rows) == ["CIFAR-100 B0 Inc10, 5 per class", "CIFAR-100 B0 Inc10, 10 per class"]


def test_only_a_wide_table_spans_two_columns():
    grid = {"method": ["icarl", "wa"], "scenario.increment": [5, 10, 20]}
    reader = build_study_reader(name="My study", grid=grid, class_orders=2)
    assert r"\begin{table*}" in export_text(reader, "latex", columns=2)
    assert r"\begin{table}" in export_text(reader, "latex", "final_accuracy", columns=2)
    assert r"\begin{table}" in (text := export_text(reader, "latex"))
    assert r"\label{tab:my-study}" in text
    with pytest.raises(InvalidInput, match="columns"):
        export_text(reader, "latex", columns=3)


def test_verdict_says_if_the_required_domain_orders_do_not_exist():
    spec = {"dataset": "domainnet", "scenario": "domain", "grid": {"method": ["finetune", "lwf"]}, "class_orders": 2}
    reader = build_study_reader({"finetune": [0.5, 0.6], "lwf": [0.6, 0.58]}, **spec)
    assert "more domain orders, but the domains have only 2 orders in all" in export_text(reader, "markdown")
