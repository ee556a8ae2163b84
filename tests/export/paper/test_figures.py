import re
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from xml.etree import ElementTree

import pytest
from matplotlib.figure import Figure

from cilcore.errors import InvalidInput
from cilcore.export.paper.figures import COLORS, build_plot
from cilcore.export.paper.names import PaperNames
from cilcore.stats.queries import StatisticsQuery
from tests.support.paper_studies import build_study_reader, export_bytes

SPECIAL_NAMES = [r"$\nope$", "_hidden", "<b>&"]
METHODS = ["finetune", "lwf", "ewc", "icarl", "bic", "wa", "der", "podnet", "memo"]


def extract_texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def draw_figure(reader, figure, **query):
    canvas = Figure(layout="constrained")
    build_plot(reader, StatisticsQuery(**query), PaperNames(reader), figure).draw(canvas)
    return canvas


@pytest.fixture(scope="module")
def reader():
    return build_study_reader(grid={"method": METHODS, "scenario.increment": [5, 10]}, class_orders=3)


def test_names_are_literal_the_caption_is_not_drawn_and_concurrent_rendering_is_deterministic():
    reader = build_study_reader(arms=[{"name": name} for name in SPECIAL_NAMES], class_orders=2)
    with ThreadPoolExecutor(2) as pool:
        (svg,) = set(pool.map(lambda _: export_bytes(reader, "svg"), range(2)))
    labels = {text for text in extract_texts(svg) if not text.isdigit()}
    assert labels == {*SPECIAL_NAMES, "CIFAR-100 B0 Inc10", "Classes seen", "Accuracy (%)"}
    assert b"<title>Accuracy after each task. Bands are 95% confidence intervals" in svg


@pytest.mark.parametrize(("columns", "width"), [(1, 345.6), (2, 234)])
def test_pdf_has_the_width_of_a_column_and_embeds_truetype_fonts(reader, columns, width):
    pdf = export_bytes(reader, "pdf", figure="storage", columns=columns, condition=["increment=5"])
    assert float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", pdf)[1]) == pytest.approx(width)
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf


def test_series_differ_without_color_and_keep_the_dashboard_color_when_others_are_hidden(reader):
    canvas = draw_figure(reader, "curves", hide=["lwf"])
    assert [axes.get_title() for axes in canvas.axes] == ["CIFAR-100 B0 Inc5", "CIFAR-100 B0 Inc10"]
    assert [text.get_text() for text in canvas.legends[0].get_texts()][:3] == ["Fine-tuning", "EWC", "iCaRL"]
    lines = canvas.axes[0].lines
    assert len({(line.get_marker(), line.get_fillstyle()) for line in lines}) == len(lines) == len(METHODS) - 1
    theme = (files("cilcore_api") / "static/css/theme.css").read_text()
    assert tuple(re.findall(r"--series-\d: light-dark\((#\w+)", theme)) == COLORS
    assert lines[1].get_color() == COLORS[2]


@pytest.mark.parametrize(("figure", "cost"), [("storage", "total_bytes"), ("compute", "inference_flops")])
def test_cost_figure_plots_each_mean_against_its_cost(reader, figure, cost):
    query = {"metric": "final_accuracy", "condition": ["increment=10"]}
    (axes,) = draw_figure(reader, figure, **query).axes
    actual = [tuple(line.get_xydata()[0]) for line in axes.lines if line.get_marker() != "None"]
    arms = reader.get_summary(StatisticsQuery(**query)).arms
    assert actual == [(getattr(arm, cost), 100 * arm.metrics["final_accuracy"].mean) for arm in arms]


def test_many_pairs_are_reduced_to_the_differences_from_the_best(reader):
    accuracies = {name: [0.9, 0.91, 0.93] if name == "icarl" else None for name in METHODS}
    (axes,) = draw_figure(build_study_reader(accuracies, grid={"method": METHODS}, class_orders=3), "intervals").axes
    assert axes.get_title("right") == "CIFAR-100 B0 Inc10, relative to iCaRL"
    intervals = [line.get_xdata() for line in axes.lines[1::2]]
    assert len(intervals) == len(METHODS) - 1
    assert all(lower < upper and lower + upper < 0 for lower, upper in intervals)
    axes, _ = draw_figure(reader, "tukey", arms=["lwf", "wa"]).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["WA \N{MINUS SIGN} LwF"]


@pytest.mark.parametrize("figure", ["curves", "storage", "intervals"])
def test_figure_without_data_is_rejected(figure):
    reader = build_study_reader({"lwf": [None], "wa": [None]}, grid={"method": ["lwf", "wa"]})
    with pytest.raises(InvalidInput) as error:
        draw_figure(reader, figure)
    assert error.value.field == "figure"
