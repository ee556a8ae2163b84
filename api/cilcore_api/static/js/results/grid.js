// The metric against one grid axis, with a line per combination of the other axes.

import { createCategoryAxis, createNumericAxis, needsLogScale } from "../chart/axes.js";
import { createChart } from "../chart/chart.js";
import { createLineMark } from "../chart/marks.js";
import { formatList, formatTitle, formatValue } from "../format.js";
import { renderQuerySelect } from "../ui/controls.js";
import { renderEmptyState } from "../ui/states.js";
import { renderStatisticsPanel } from "./caveats.js";
import { createEstimatePoint, describeMeanIntervals, renderFootnote } from "./shared.js";

const isNumericAxis = (levels) => levels.every((level) => typeof level === "number");

/** Return the levels of each axis that has more than one. */
function getLevelsByAxis({ arms }) {
  const entriesByAxis = Map.groupBy(
    arms.flatMap((arm) => Object.entries(arm.levels)),
    ([axis]) => axis,
  );
  const getUniqueLevels = (pairs) => [...new Map(pairs.map(([, level]) => [formatValue(level), level])).values()];
  return new Map(
    [...entriesByAxis].map(([axis, pairs]) => [axis, getUniqueLevels(pairs)]).filter(([, levels]) => levels.length > 1),
  );
}

/** Remove the level of `axis` from a generated name: an optional base name and the levels, joined by "+". */
function removeAxisFromName(name, levels, axis) {
  if (!name || !Object.hasOwn(levels, axis)) return name;
  const countParts = (values) => values.flatMap((level) => formatValue(level).split("+")).length;
  const parts = name.split("+");
  const values = Object.values(levels);
  const axisIndex = Object.keys(levels).indexOf(axis);
  return parts.toSpliced(parts.length - countParts(values.slice(axisIndex)), countParts([values[axisIndex]])).join("+");
}

function createGridAxis(axis, levels) {
  const names = levels.map(formatValue);
  if (!isNumericAxis(levels))
    return { toX: (level) => names.indexOf(formatValue(level)), x: createCategoryAxis(axis, names) };
  const isLog = needsLogScale(levels);
  return { toX: Number, x: createNumericAxis(isLog ? `${axis} (log scale)` : axis, levels, isLog) };
}

export function renderGridPanel(view, experiment) {
  const renderChart = createChart(view, "The metric against a grid axis");
  const axes = getLevelsByAxis(experiment.spec);
  if (!axes.size) return null;
  const names = [...axes.keys()];
  const defaultValue = names.find((name) => isNumericAxis(axes.get(name))) ?? names[0];
  const conditionLevels = new Map(experiment.spec.conditions.map(({ name, levels }) => [name, levels]));
  const findResolvedArm = (arm) =>
    experiment.spec.arms.find(({ name, condition }) => name === arm.name && condition === arm.condition);

  function render(summary, { paired: { metric } }) {
    const axis = names.includes(view.query.axis) ? view.query.axis : defaultValue;
    const arms = summary.arms
      .map((arm) => ({ arm, levels: findResolvedArm(arm).levels }))
      .filter(({ levels }) => Object.hasOwn(levels, axis));
    const scoredArms = arms.filter(({ arm }) => arm.metrics[metric].n);
    const getLevelNames = (items) => new Set(items.map(({ levels }) => formatValue(levels[axis])));
    const scoredLevels = getLevelNames(scoredArms);
    const emptyLevels = [...getLevelNames(arms).difference(scoredLevels)].map((level) => `${axis}=${level}`);
    const { toX, x } = createGridAxis(
      axis,
      axes.get(axis).filter((level) => scoredLevels.has(formatValue(level))),
    );
    const series = new Map();
    const points = scoredArms.map(({ arm, levels }) => {
      const name = removeAxisFromName(arm.row, arm.levels, axis) || "all arms";
      if (!series.has(name)) series.set(name, { name, colour: name === arm.row ? arm.colour : series.size });
      const point = createEstimatePoint(toX(levels[axis]), arm.metrics[metric], summary.unit, arm.name, arm.condition);
      return { ...point, name, facet: removeAxisFromName(arm.condition, conditionLevels.get(arm.condition), axis) };
    });
    if (!points.length) return renderEmptyState("No arm on this axis has a result");
    const createLineMarks = (facetPoints) =>
      [
        ...Map.groupBy(
          facetPoints.toSorted((a, b) => a.x - b.x),
          (point) => point.name,
        ),
      ].map(([name, members]) => createLineMark(series.get(name), members, { intervalStyle: "whiskers" }));
    const createFigure = ([facet, facetPoints]) => ({
      title: facet,
      marks: createLineMarks(facetPoints),
      x,
      y: { title: formatTitle(metric) },
    });
    return [
      renderChart(
        [...Map.groupBy(points, (point) => point.facet)].map(createFigure),
        series.size > 1 ? [...series.values()] : [],
      ),
      renderFootnote(
        describeMeanIntervals("Bars", points, summary),
        emptyLevels.length > 0 && `There is no result for ${formatList(emptyLevels)}.`,
      ),
    ];
  }

  const controls = names.length > 1 && renderQuerySelect(view, "axis", "Axis", names, { defaultValue });
  const hint = "Each line is one combination of the other axes.";
  return renderStatisticsPanel(view, experiment, {
    title: "Along the grid",
    hint,
    controls,
    endpoint: "summary",
    render,
  });
}
