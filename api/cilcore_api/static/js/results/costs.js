// The metric against storage and against inference compute, with one figure per condition.

import { createQuantityAxis } from "../chart/axes.js";
import { createChart } from "../chart/chart.js";
import { createLineMark } from "../chart/marks.js";
import { h } from "../dom.js";
import { formatTitle } from "../format.js";
import { renderEmptyState } from "../ui/states.js";
import { renderStatisticsPanel } from "./caveats.js";
import { COSTS, createEstimatePoint, describeMeanIntervals, getArmSeries, renderFootnote } from "./shared.js";

const FIELDS = ["total_bytes", "inference_flops"];

export function renderCostsPanel(view, experiment) {
  const renderChart = createChart(view, "The metric against storage and inference compute");

  function render(summary, { paired: { metric } }) {
    const hasCosts = (arm) => FIELDS.every((field) => arm[field] !== null);
    const arms = summary.arms.filter((arm) => arm.metrics[metric].n && hasCosts(arm));
    if (!arms.length) return renderEmptyState("No finished run has recorded these costs");
    const createFigure = (field, condition, conditionArms) => {
      const { label, format } = COSTS[field];
      const createMark = (arm) => {
        const point = createEstimatePoint(arm[field], arm.metrics[metric], summary.unit, arm.name, format(arm[field]));
        return createLineMark(getArmSeries(arm), [point], { intervalStyle: "whiskers", isConnected: false });
      };
      const costs = arms.map((arm) => arm[field]);
      const x = createQuantityAxis(label, costs, format);
      return { title: condition, marks: conditionArms.map(createMark), x, y: { title: formatTitle(metric) } };
    };
    const groups = [...Map.groupBy(arms, (arm) => arm.condition)];
    const figures = groups.flatMap((group) => FIELDS.map((field) => createFigure(field, ...group)));
    const estimates = arms.map((arm) => arm.metrics[metric]);
    return [
      h(".two-figures", renderChart(figures, arms.map(getArmSeries))),
      renderFootnote(describeMeanIntervals("Bars", estimates, summary)),
    ];
  }

  const title = "Storage and compute";
  const hint = "Total storage is the weights and all stored state. Inference compute is for one image.";
  return renderStatisticsPanel(view, experiment, { title, hint, endpoint: "summary", render });
}
