// Accuracy, or an added metric, of each arm after each task, with one figure per condition.

import { createNumericAxis } from "../chart/axes.js";
import { createChart } from "../chart/chart.js";
import { createLineMark } from "../chart/marks.js";
import { formatCount, formatTitle } from "../format.js";
import { renderEmptyState } from "../ui/states.js";
import { renderStatisticsPanel } from "./caveats.js";
import { createEstimatePoint, describeMeanIntervals, getArmSeries, renderFootnote } from "./shared.js";

/** Clamp the interval of an accuracy to [0, 1]. */
const clampInterval = (point) =>
  "lower" in point ? { ...point, lower: Math.max(0, point.lower), upper: Math.min(1, point.upper) } : point;

function createCurvesFigure([condition, arms], unit, metric) {
  const isAccuracy = metric === "accuracy";
  const { axis } = arms[0];
  const describeTask = ({ task, classes }) => `After task ${task}: ${formatCount(classes, "class", "classes")}`;
  const getPoints = (arm) =>
    arm.tasks
      .map((task) => createEstimatePoint(task.seen, task, unit, arm.name, describeTask(task)))
      .map((point) => (isAccuracy ? clampInterval(point) : point));
  return {
    title: condition,
    marks: arms.map((arm) => createLineMark(getArmSeries(arm), getPoints(arm), { intervalStyle: "band" })),
    x: createNumericAxis(
      `${formatTitle(axis)} seen`,
      arms.flatMap((arm) => arm.tasks.map((task) => task.seen)),
    ),
    y: { title: isAccuracy ? `Accuracy on the ${axis} seen` : formatTitle(metric) },
  };
}

export function renderCurvesPanel(view, experiment) {
  const renderChart = createChart(view, "The metric after each task, for each arm");

  function render(curves) {
    const { arms, unit, metric } = curves;
    panel.ariaLabel = panel.querySelector("h2").textContent = `${formatTitle(metric)} after each task`;
    const scoredArms = arms.filter((arm) => arm.tasks.length);
    if (!scoredArms.length) return renderEmptyState("No task has been scored");
    const figures = [...Map.groupBy(scoredArms, (arm) => arm.condition)].map((group) =>
      createCurvesFigure(group, unit, metric),
    );
    const points = scoredArms.flatMap((arm) => arm.tasks);
    return [
      renderChart(figures, scoredArms.map(getArmSeries)),
      renderFootnote(describeMeanIntervals("Bands", points, curves)),
    ];
  }

  const hint = "Select an arm in the legend to hide it in charts and downloaded figures. It stays in the tests.";
  const panel = renderStatisticsPanel(view, experiment, {
    title: "Accuracy after each task",
    hint,
    endpoint: "curves",
    render,
  });
  return panel;
}
