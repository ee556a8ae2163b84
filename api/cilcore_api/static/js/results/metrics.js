// Table of all metrics and costs of each arm.

import { renderSeriesLabel } from "../chart/series.js";
import { h } from "../dom.js";
import { formatInteger, formatNumber, formatTitle, replaceUnderscores } from "../format.js";
import { renderTable } from "../ui/table.js";
import { renderStatisticsPanel } from "./caveats.js";
import { createConditionColumn, createCostColumns, renderFootnote } from "./shared.js";

const renderNote = (text) => h("p.muted.small", text);
// `n` is below `arm.n` if some runs were recorded without the metric.
const renderMeanAndSd = ({ mean, sd, n }, arm) => [
  formatNumber(mean),
  sd !== null && renderNote(`± ${formatNumber(sd)}`),
  n > 0 && n < arm.n && renderNote(`n=${n}`),
];
const createMetricColumn = (metric) => ({
  title: formatTitle(metric),
  cell: (arm) => renderMeanAndSd(arm.metrics[metric], arm),
  className: "number",
});

const renderMetricsTable = ({ arms }) =>
  renderTable("All metrics", arms, [
    { title: "Arm", cell: renderSeriesLabel, className: "name" },
    createConditionColumn(arms),
    {
      title: "Runs",
      cell: (arm) => `${formatInteger(arm.runs)} of ${formatInteger(arm.runs_planned)}`,
      className: "number",
    },
    ...Object.keys(arms[0].metrics).map(createMetricColumn),
    ...createCostColumns(arms),
  ]);

const renderMetrics = (summary) => [
  renderMetricsTable(summary),
  renderFootnote(
    summary.arms.some(({ n }) => n > 1) && `Metrics are mean ± SD over ${replaceUnderscores(summary.unit)}s.`,
    summary.arms.some(({ runs }) => runs > 1) && "Costs are means over runs.",
  ),
];

export const renderMetricsPanel = (view, experiment) =>
  renderStatisticsPanel(view, experiment, { title: "All metrics", endpoint: "summary", render: renderMetrics });
