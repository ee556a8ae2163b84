"""Figures that are as wide as a paper's column, as SVG or PDF. A figure's caption is not drawn in it."""

import io
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure as Canvas
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from cilcore.errors import InvalidInput
from cilcore.export.formats import Columns, Figure
from cilcore.export.paper.names import PaperNames
from cilcore.export.paper.table import get_row_name
from cilcore.export.paper.typesetting import measure_text, wrap_text
from cilcore.stats.formatting import (
    escape_unprintable,
    format_confidence_level,
    get_metric_heading,
    replace_underscores,
)
from cilcore.stats.queries import StatisticsQuery
from cilcore.stats.responses import (
    ArmIdentity,
    ArmSummary,
    ConditionScoped,
    Curve,
    Pair,
    Paired,
    StatisticsResponse,
)
from cilcore.stats.results_reader import ResultsReader

ImageFormat = Literal["svg", "pdf"]

# The dashboard uses the same colors. Markers and dashes identify 32 arms without them.
COLORS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#3b4252", "#a39a00")
_MARKERS = "osD^vPX<"
_DASHES = ("-", "--", "-.", ":")
WIDTHS = {1: 4.8, 2: 3.25}
"""A column's width in inches, by the number of columns. These are the widths of LNCS and of CVPR."""
_MAX_ALL_PAIRS = 20  # With more pairs, only those of the best arm are drawn.
_MAX_LINES = 56  # The lines of labels that fit on a page.
_PAIR_LABEL_WIDTH = 115
_MAX_PANELS = 30
_MAX_LABEL_LENGTH = 80
_LINE_HEIGHT = 0.145
_TIMES_SCALE = 0.95  # The width of the figures' font relative to `measure_text`.
_COSTS = {
    "storage": ("total_bytes", "Storage (bytes)", "the storage for weights, exemplars and statistics"),
    "compute": ("inference_flops", "Inference FLOPs", "the FLOPs to classify one image"),
}
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.labelpad": 2,
    "axes.linewidth": 0.6,
    "axes.titlepad": 3,
    "axes.titlesize": 8,
    "figure.labelsize": 8,
    "font.family": ["serif", "DejaVu Sans"],
    "font.serif": ["STIXGeneral", "Times New Roman", "Times"],  # matplotlib includes the first.
    "font.size": 8,
    "grid.color": "0.9",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1,
    "lines.markersize": 3.5,
    "lines.markeredgewidth": 0.6,
    "xtick.major.pad": 2,
    "xtick.major.size": 2.5,
    "ytick.major.pad": 2,
    "ytick.major.size": 2.5,
    "legend.frameon": False,
    "legend.borderpad": 0,
    "legend.columnspacing": 1,
    "legend.handlelength": 2.75,
    "legend.handletextpad": 0.5,
    "legend.labelspacing": 0.2,
    "pdf.fonttype": 42,  # Publishers reject the default, Type 3.
    "svg.fonttype": "none",
    "svg.hashsalt": "cilcore",
}
_LEGEND_HANDLE_WIDTH = 34  # In points, with the padding and spacing above.
_NO_DATE = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
_RENDER_LOCK = threading.Lock()  # matplotlib's settings are global.


class Plot(NamedTuple):
    draw: Callable[[Canvas], None]
    caption: str


def build_plot(reader: ResultsReader, query: StatisticsQuery, names: PaperNames, figure: Figure) -> Plot:
    """Read the data of `figure`.

    Raises:
        InvalidInput: The figure has no data, or too many panels or pairs.
    """
    if figure == "curves":
        return _build_curves_plot(reader, query, names)
    if figure in _COSTS:
        return _build_cost_plot(reader, query, names, figure)
    return _build_intervals_plot(reader, query, names, figure)


def render_plot(plot: Plot, file_format: ImageFormat, columns: Columns) -> bytes:
    """Return the file of `plot`. Its caption is the title in the file's metadata."""
    output = io.BytesIO()
    with _RENDER_LOCK, mpl.rc_context(_STYLE):
        canvas = Canvas(figsize=(WIDTHS[columns], 1), layout="constrained")
        plot.draw(canvas)
        metadata = _NO_DATE[file_format] | {"Title": escape_unprintable(plot.caption)}
        canvas.savefig(output, format=file_format, metadata=metadata)
    return output.getvalue()


def _build_curves_plot(reader: ResultsReader, query: StatisticsQuery, names: PaperNames) -> Plot:
    curves = reader.get_curves(query)
    arms = [curve for curve in curves.arms if curve.tasks and curve.row not in query.hide]
    panels = _group_by_condition(arms, "no run has a scored task")
    metric = _describe_metric(curves.metric, curves)

    def draw_curve(axes: Axes, curve: Curve, style: dict[str, Any]) -> None:
        seen = [point.seen for point in curve.tasks]
        mean, lower, upper = 100 * np.array([(p.mean, p.lower, p.upper) for p in curve.tasks], dtype=np.float64).T
        axes.fill_between(seen, lower, upper, color=style["color"], alpha=0.09, linewidth=0)
        axes.plot(seen, mean, markevery=math.ceil(len(seen) / 12), **style)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        axes.set_xlabel(f"{curve.axis.capitalize()} seen")

    has_intervals = any(point.lower is not None for curve in arms for point in curve.tasks)
    caption = f"{metric} after each task." + _describe_intervals("Bands", curves) * has_intervals
    return Plot(lambda canvas: _draw_panels(canvas, panels, names, metric, draw_curve), caption)


def _build_cost_plot(reader: ResultsReader, query: StatisticsQuery, names: PaperNames, figure: Figure) -> Plot:
    cost, axis_label, description = _COSTS[figure]
    query = query.with_stopping_defaults(reader.spec.get("stopping"))
    summary = reader.get_summary(query)
    arms = [arm for arm in summary.arms if arm.metrics[query.metric].n and getattr(arm, cost)]
    arms = [arm for arm in arms if arm.row not in query.hide]
    panels = _group_by_condition(arms, f"no finished run has both {query.metric} and {cost}")
    metric = _describe_metric(query.metric, summary)

    def draw_point(axes: Axes, arm: ArmSummary, style: dict[str, Any]) -> None:
        estimate = arm.metrics[query.metric]
        mean, lower, upper = 100 * np.array([estimate.mean, estimate.lower, estimate.upper], dtype=np.float64)
        axes.plot([getattr(arm, cost)] * 2, [lower, upper], color=style["color"], linewidth=0.6)
        axes.plot(getattr(arm, cost), mean, **style, zorder=3)[0].set_markersize(5)
        if arm is panels[arm.condition][-1]:
            _configure_cost_axis(axes, [getattr(other, cost) for other in arms], axis_label)

    has_intervals = any(arm.metrics[query.metric].lower is not None for arm in arms)
    caption = f"{metric} against {description}." + _describe_intervals("Bars", summary) * has_intervals
    return Plot(lambda canvas: _draw_panels(canvas, panels, names, metric, draw_point, has_lines=False), caption)


def _configure_cost_axis(axes: Axes, costs: Sequence[int], label: str) -> None:
    """Use a logarithmic scale if `costs` span a factor of 20, and otherwise a linear one from zero."""
    if max(costs) >= 20 * min(costs):
        axes.set_xscale("log")
        axes.set_xlim(min(costs) / 1.5, max(costs) * 1.5)
        axes.xaxis.set_major_locator(LogLocator(numticks=6))
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_xlim(0, 1.08 * max(costs))
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], min_n_ticks=3))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel(label)


def _build_intervals_plot(reader: ResultsReader, query: StatisticsQuery, names: PaperNames, figure: Figure) -> Plot:
    test = (reader.get_tukey if figure == "tukey" else reader.get_paired)(query)
    arms = {
        (None if test.across else arm.condition, arm.name): arm
        for arm in (test.ranking if isinstance(test, Paired) else test.groups)
    }
    pairs: list[Pair] = [pair for pair in test.pairs if pair.meandiff is not None]
    has_control = isinstance(test, Paired) and test.reference is not None
    if is_against_best := len(pairs) > _MAX_ALL_PAIRS and not has_control:
        means = {key: arm.mean for key, arm in arms.items() if arm.mean is not None}
        best = dict(sorted(means, key=means.__getitem__, reverse=test.lower_is_better))
        pairs = [
            pair if pair.group1 == best[pair.condition] else _reverse_pair(pair)
            for pair in pairs
            if best[pair.condition] in (pair.group1, pair.group2)
        ]
    panels = _group_by_condition(pairs, test.reason or "no pair has a difference")
    metric = _describe_metric(test.metric, test)
    metric = metric[0].lower() + metric[1:]

    def get_arm_label(pair: Pair, name: str) -> str:
        arm = arms[pair.condition, name]
        return _truncate_label(get_row_name(names, arm.row, arm.condition, test.across).text)

    titles, labels = [], []
    for condition, panel in panels.items():
        title = (names.rows[test.across] if test.across else names.conditions[condition]).text
        texts = [get_arm_label(pair, pair.group2) for pair in panel]
        if has_control or is_against_best:
            title = f"{_truncate_label(title)}, relative to {get_arm_label(panel[0], panel[0].group1)}"
        else:
            texts = [
                f"{text} \N{MINUS SIGN} {get_arm_label(p, p.group1)}" for text, p in zip(texts, panel, strict=True)
            ]
        titles.append(wrap_text(title, 2 * _PAIR_LABEL_WIDTH - 20))
        labels.append([wrap_text(text, _PAIR_LABEL_WIDTH) for text in texts])
    line_counts = [sum(map(len, panel_labels)) for panel_labels in labels]
    if (line_count := sum(line_counts) + sum(len(title) + 1 for title in titles)) > _MAX_LINES:
        raise InvalidInput("arms", f"{len(pairs):,} pairs do not fit on a page; select fewer arms or conditions")

    def draw_intervals(canvas: Canvas) -> None:
        canvas.set_figheight(_LINE_HEIGHT * (line_count + 3))
        grid = canvas.subplots(len(panels), sharex=True, squeeze=False, height_ratios=line_counts)
        for (axes,), panel, title, panel_labels in zip(grid, panels.values(), titles, labels, strict=True):
            _draw_intervals(axes, panel, panel_labels)
            axes.set_title("\n".join(title), loc="right", linespacing=1)
        canvas.supxlabel(_wrap_label(f"Difference in {metric} (points)", 72 * canvas.get_figwidth()))

    order = "" if isinstance(test, Paired) or test.class_order is None else f" of class order {test.class_order}"
    test_name = test.test_name[0].lower() + test.test_name[1:] if isinstance(test, Paired) else test.test_name
    caption = (
        f"Differences in {metric}, with simultaneous {format_confidence_level(test.alpha)} confidence intervals "
        f"over {replace_underscores(test.unit)}s{order} ({test_name}). Filled markers are significant."
    )
    return Plot(draw_intervals, caption)


def _draw_intervals(axes: Axes, pairs: Sequence[Pair], labels: Sequence[list[str]]) -> None:
    heights = np.array([len(lines) for lines in labels])
    positions = heights.cumsum() - heights / 2
    axes.axvline(0, color="0.5", linewidth=0.6)
    for position, pair in zip(positions, pairs, strict=True):
        color = COLORS[0] if pair.reject else "0.4"
        lower, middle, upper = 100 * np.array([pair.lower, pair.meandiff, pair.upper], dtype=np.float64)
        axes.plot([lower, upper], [position, position], color=color)
        axes.plot(middle, position, "o", color=color, markerfacecolor=color if pair.reject else "white")
    axes.set_yticks(positions, list(map("\n".join, labels)), linespacing=1)
    axes.set_ylim(heights.sum() + 0.2, -0.2)
    axes.locator_params("x", nbins=5)


def _reverse_pair(pair: Pair) -> Pair:
    negated = {"meandiff": pair.meandiff, "lower": pair.upper, "upper": pair.lower}
    fields = {field: value and -value for field, value in negated.items()}
    return pair.model_copy(update=fields | {"group1": pair.group2, "group2": pair.group1})


def _describe_metric(metric: str, response: StatisticsResponse) -> str:
    name = get_metric_heading(metric).replace("final", "last")
    qualifiers = ["provisional"] * response.provisional + ["validation"] * (response.evaluate_on == "validation")
    return name.capitalize() + (f" ({', '.join(qualifiers)})" if qualifiers else "")


def _describe_intervals(marks: str, response: StatisticsResponse) -> str:
    level = format_confidence_level(response.alpha)
    return f" {marks} are {level} confidence intervals of the mean over {replace_underscores(response.unit)}s."


def _group_by_condition[Item: ConditionScoped](items: Sequence[Item], reason: str) -> dict[str | None, list[Item]]:
    if not items:
        raise InvalidInput("figure", f"there is nothing to draw: {reason}")
    panels: dict[str | None, list[Item]] = {}
    for item in items:
        panels.setdefault(item.condition, []).append(item)
    if len(panels) > _MAX_PANELS:
        raise InvalidInput("condition", f"a figure supports at most {_MAX_PANELS} conditions, not {len(panels)}")
    return panels


def _truncate_label(text: str) -> str:
    half = _MAX_LABEL_LENGTH // 2
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: half - 1]}…{text[-half:]}"


def _wrap_label(text: str, max_width: float) -> str:
    return "\n".join(wrap_text(_truncate_label(text), max_width))


def _get_series_style(arm: ArmIdentity, has_lines: bool) -> dict[str, Any]:
    cycle_index, index = divmod(arm.colour, len(COLORS))
    return {
        "color": COLORS[index],
        "marker": _MARKERS[index],
        "markeredgecolor": tuple(0.6 * channel for channel in to_rgb(COLORS[index])),  # Light colors fade in gray.
        "fillstyle": ("full", "none", "left", "bottom")[(index % 2 + cycle_index) % 4],
        "linestyle": _DASHES[(index + cycle_index) % len(_DASHES)] if has_lines else "none",
    }


def _draw_panels[Arm: ArmIdentity](
    canvas: Canvas,
    panels: dict[str | None, list[Arm]],
    names: PaperNames,
    metric: str,
    draw_arm: Callable[[Axes, Arm, dict[str, Any]], None],
    has_lines: bool = True,
) -> None:
    """Draw a panel for each condition, and one legend below them."""
    width = canvas.get_figwidth()
    max_column_count = math.floor(width / (1.5 if len(panels) <= 12 else 1.05))
    row_count = math.ceil(len(panels) / max_column_count)
    column_count = math.ceil(len(panels) / row_count)
    titles = [_wrap_label(names.conditions[condition].text, 72 * width / column_count - 20) for condition in panels]
    title_height = _LINE_HEIGHT * max(title.count("\n") + 1 for title in titles)
    for index, (title, arms) in enumerate(zip(titles, panels.values(), strict=True)):
        axes = canvas.add_subplot(row_count, column_count, index + 1)
        axes.set_title(title, linespacing=1)
        for arm in arms:
            draw_arm(axes, arm, _get_series_style(arm, has_lines))
        axes.grid(axis="y")
        axes.yaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], min_n_ticks=3))
        if "accuracy" in metric.lower():  # Over a few units, an interval can be far wider than an accuracy's range.
            bottom, top = axes.get_ylim()
            axes.set_ylim(max(bottom, -2), min(top, 102))
    panel_height = (1.9 if width < 4 else 2.4) if len(panels) == 1 else 1.6 if row_count <= 2 else 1.35
    for axes in canvas.axes[::column_count]:
        axes.set_ylabel(_wrap_label(f"{metric} (%)", 72 * panel_height - 12), linespacing=1)
    legend_height = _draw_legend(canvas, [arm for arms in panels.values() for arm in arms], names, has_lines)
    canvas.set_figheight(row_count * (panel_height + title_height) + legend_height)


def _draw_legend(canvas: Canvas, arms: Sequence[ArmIdentity], names: PaperNames, has_lines: bool) -> float:
    """Draw one entry for each row, in as many columns as fit. Return the legend's height in inches."""
    rows = list({arm.row: arm for arm in sorted(arms, key=lambda arm: (arm.bound, arm.colour))}.values())
    width = 72 * canvas.get_figwidth()
    max_label_width = width / 2 - _LEGEND_HANDLE_WIDTH
    labels = [_wrap_label(names.rows[arm.row].text, max_label_width) for arm in rows]
    label_width = _TIMES_SCALE * max(measure_text(line) for label in labels for line in label.split("\n"))
    row_count = math.ceil(len(rows) / max(1, math.floor(width / (label_width + _LEGEND_HANDLE_WIDTH))))
    handles = [Line2D([], [], **_get_series_style(arm, has_lines), markersize=4) for arm in rows]
    legend = canvas.legend(
        handles, [""] * len(rows), loc="outside lower center", ncols=math.ceil(len(rows) / row_count)
    )
    for text, label, arm in zip(legend.get_texts(), labels, rows, strict=True):
        # `legend` would drop a label that starts with an underscore.
        text.set(text=label, fontstyle="italic" if arm.bound else "normal", linespacing=1)
    return legend.get_window_extent().height / canvas.dpi
