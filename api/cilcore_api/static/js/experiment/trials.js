// Trials tab: each arm's search, its winning trial, and warnings if that is at the boundary of a range.

import { getExperimentPath } from "../api.js";
import { computeTicks, createCategoryAxis, createNumericAxis } from "../chart/axes.js";
import { createChart } from "../chart/chart.js";
import { createLineMark } from "../chart/marks.js";
import { h } from "../dom.js";
import { formatCount, formatNumber, formatTitle, formatValue, truncateText } from "../format.js";
import { renderQuerySelect } from "../ui/controls.js";
import { renderPanel } from "../ui/panel.js";
import { renderEmptyState, renderInlineCode, renderNotice } from "../ui/states.js";
import { renderTable } from "../ui/table.js";

const formatSearchLabel = ({ name, condition }) => (condition ? `${name} in ${condition}` : name);
const formatTrialValue = (value) =>
  formatValue(Number.isFinite(value) && value % 1 ? Number(value.toPrecision(3)) : value);
const formatRungLabel = (rung) => `After ${formatCount(rung, "task")}`;

function createSearchAxis(field, space) {
  if (Array.isArray(space)) {
    const names = space.map(formatValue);
    return { x: createCategoryAxis(field, names), toX: (value) => names.indexOf(formatValue(value)) };
  }
  const { low, high, log } = space;
  const getPowers = () => computeTicks([low, high].map(Math.log10)).filter(Number.isInteger);
  const innerTicks = log ? getPowers().map((power) => Number(`1e${power}`)) : computeTicks([low, high]);
  return { x: createNumericAxis(log ? `${field} (log scale)` : field, [low, ...innerTicks, high], log), toX: Number };
}

/** Scores after different task counts are not comparable, so each rung is a separate series. */
function createTrialsFigure([field, space], { trials, winner }, series, metric) {
  const { x, toX } = createSearchAxis(field, space);
  const getPoints = (rung) =>
    trials.flatMap(({ values, scores }, index) => {
      const trialLabel = `Trial ${index + 1}${index === winner ? ", chosen" : ""}`;
      const tooltipLines = [
        trialLabel,
        `${field} = ${formatTrialValue(values[field])}`,
        `${series[rung].name}: ${formatNumber(scores[rung])}`,
      ];
      return scores[rung] == null ? [] : { x: toX(values[field]), y: scores[rung], tooltipLines };
    });
  const marks = series.map((rungSeries, rung) => createLineMark(rungSeries, getPoints(rung), { isConnected: false }));
  return { marks, x, y: { title: formatTitle(metric) } };
}

function renderTrialsTable({ trials, winner, space, rungs, finalists }) {
  const renderState = ({ state, error }, index) => [
    index === winner ? h("span.badge", { "data-status": "best" }, "Chosen") : h("span.muted", formatTitle(state)),
    error && h("p.muted.small.error-message", truncateText(error.split("\n")[0], 160)),
  ];
  const createValueColumn = (field) => ({
    title: field,
    cell: ({ values }) => formatTrialValue(values[field]),
    className: "number",
  });
  const createScoreColumn = (rung, index) => ({
    title: formatRungLabel(rung),
    cell: ({ scores }) => scores[index] != null && formatNumber(scores[index]),
    className: "number",
  });
  const finalistColumn = {
    title: "As a finalist",
    cell: ({ finalist_score: score }) => score != null && formatNumber(score),
    className: "number",
  };
  return renderTable("Trials", trials, [
    { title: "#", cell: (_, index) => index + 1, className: "rank" },
    { title: "State", cell: renderState },
    ...Object.keys(space).map(createValueColumn),
    ...rungs.map(createScoreColumn),
    ...(finalists.length ? [finalistColumn] : []),
  ]);
}

export function renderTrialsTab(view, { id, spec }) {
  const renderChart = createChart(view, "Each trial's validation score against its values");
  const labels = spec.arms.filter(({ search }) => search).map(formatSearchLabel);
  const load = () => view.loadCached(getExperimentPath(id, "trials"));
  const renderOverview = ({ lines, searches }) => [
    h(
      ".lead",
      lines.map((line) => h("p", line)),
    ),
    searches.flatMap(({ warnings }) => warnings).map((warning) => renderNotice("warning", renderInlineCode(warning))),
  ];

  function render({ searches, tuning }) {
    const search = searches.find((item) => formatSearchLabel(item) === (view.query.search ?? labels[0]));
    if (!search?.trials.length) return renderEmptyState("No trial has started");
    const series = search.rungs.map((rung, colour) => ({ name: formatRungLabel(rung), colour }));
    const figures = Object.entries(search.space).map((axis) => createTrialsFigure(axis, search, series, tuning.metric));
    const hasScores = search.trials.some(({ scores }) => scores.length);
    return [hasScores && h(".low", renderChart(figures, series)), renderTrialsTable(search)];
  }

  const controls = renderQuerySelect(view, "search", "Arm", labels, { defaultValue: labels[0] });
  const hint = "Scores are on validation images. A pruned trial stopped early, because others were ahead.";
  return [
    renderPanel(view, { title: "Tuning", load, render: renderOverview }),
    renderPanel(view, { title: "Trials", hint, controls, load, render }),
  ];
}
