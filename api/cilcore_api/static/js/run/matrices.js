// The accuracy matrix and the confusion matrix.

import { createCategoryAxis } from "../chart/axes.js";
import { createChart } from "../chart/chart.js";
import { createHeatmapMark } from "../chart/marks.js";
import { h } from "../dom.js";
import { formatCount, formatNumber, formatTitle } from "../format.js";
import { renderEmptyState } from "../ui/states.js";
import { getRunClasses, getTaskName, getTaskNoun } from "./classes.js";

const MAX_UNGROUPED_CLASSES = 250;
const GROUP_COUNT = 100;

export const renderIncompleteState = () => renderEmptyState("This requires the last task, which has no result");

const renderHeatmap = (renderChart, x, y, mark) => [
  h(".tall", renderChart({ x, y: { ...y, isInverted: true }, marks: [mark] })),
  h("p.muted.small.footnote.color-scale", "0", h("i"), "1"),
];

export function createAccuracyMatrixRenderer(view) {
  const renderChart = createChart(view, "The accuracy on each task after each task");
  return ({ tasks }) => {
    const names = tasks.map(getTaskName);
    const noun = getTaskNoun(tasks);
    const matrix = tasks.map(({ accuracy_per_task }) => names.map((_, column) => accuracy_per_task[column] ?? null));
    const describeCell = (row, column) => [
      `${formatTitle(noun)} ${names[column]}, after ${noun} ${names[row]}`,
      formatNumber(matrix[row][column]),
    ];
    return renderHeatmap(
      renderChart,
      createCategoryAxis(`On ${noun}`, names),
      createCategoryAxis(`After ${noun}`, names),
      createHeatmapMark(matrix, describeCell),
    );
  };
}

/** Merge every `groupSize` consecutive classes into one row or column, so that large matrices stay legible. */
function groupClasses(classes, groupSize) {
  const formatGroupName = (group) => (group.length > 1 ? `${group[0].name} … ${group.at(-1).name}` : group[0].name);
  return [...Map.groupBy(classes, (_, index) => Math.floor(index / groupSize)).values()].map((group) => ({
    labels: group.map(({ label }) => label),
    name: formatGroupName(group),
  }));
}

/** Build a dense matrix from the sparse `confusion`. An unscored class has a column only if it was predicted. */
function buildConfusionMatrix(run, confusion) {
  const runClasses = getRunClasses(run);
  const runLabels = new Set(runClasses.map(({ label }) => label));
  const [actual, predicted] = [0, 1].map((side) => new Set(confusion.map((cell) => cell[side])));
  const unknownClasses = [...predicted]
    .filter((label) => !runLabels.has(label))
    .map((label) => ({ label, name: String(label) }));
  const scored = runClasses.filter(({ label }) => actual.has(label));
  const unscored = [...runClasses.filter(({ label }) => !actual.has(label) && predicted.has(label)), ...unknownClasses];
  const groupSize =
    actual.size + unscored.length > MAX_UNGROUPED_CLASSES
      ? Math.ceil((actual.size + unscored.length) / GROUP_COUNT)
      : 1;
  const rows = groupClasses(scored, groupSize);
  const columns = [...rows, ...groupClasses(unscored, groupSize)];
  const indexByLabel = new Map(columns.flatMap(({ labels }, index) => labels.map((label) => [label, index])));
  const counts = rows.map(() => columns.map(() => 0));
  for (const [trueLabel, predictedLabel, count] of confusion)
    counts[indexByLabel.get(trueLabel)][indexByLabel.get(predictedLabel)] += count;
  return { counts, groupSize, rows: rows.map(({ name }) => name), columns: columns.map(({ name }) => name) };
}

function normalizeRow(row) {
  const total = row.reduce((sum, count) => sum + count);
  return row.map((count) => count / total);
}

export function createConfusionMatrixRenderer(view) {
  const renderChart = createChart(view, "True classes against predicted classes");
  return (run) => {
    const confusion = run.details.at(-1).confusion;
    if (!confusion) return renderIncompleteState();
    const { counts, groupSize, rows, columns } = buildConfusionMatrix(run, confusion);
    const matrix = counts.map(normalizeRow);
    const describeCell = (row, column) => [
      `${rows[row]} taken for ${columns[column]}`,
      `${formatCount(counts[row][column], "image")}, ${formatNumber(matrix[row][column])}`,
    ];
    const axisUnit = groupSize > 1 ? `classes, in groups of ${groupSize}` : "class";
    return renderHeatmap(
      renderChart,
      createCategoryAxis(`Predicted ${axisUnit}`, columns),
      createCategoryAxis(`True ${axisUnit}`, rows),
      createHeatmapMark(matrix, describeCell),
    );
  };
}
