// Training details of a run: loss curve, logged values, task table and provenance.

import { createChart } from "../chart/chart.js";
import { createBandMark, createLineMark } from "../chart/marks.js";
import { h } from "../dom.js";
import {
  flattenFields,
  formatDuration,
  formatInteger,
  formatList,
  formatNumber,
  formatTitle,
  truncateText,
} from "../format.js";
import { createCostColumns } from "../results/shared.js";
import { renderDescriptionList } from "../ui/controls.js";
import { renderCard } from "../ui/panel.js";
import { renderEmptyState } from "../ui/states.js";
import { renderTable } from "../ui/table.js";
import { getTaskClassNames, getTaskName, getTaskNoun, getTrainedTasks } from "./classes.js";

/** Concatenate the tasks' curves along an epoch axis. `getValues(task)` has a number or null for each epoch. */
function createEpochFigure(tasks, getValues, name, axisTitle = name) {
  const taskTitle = formatTitle(getTaskNoun(tasks));
  let epochCount = 0;
  const spans = tasks.map((task) => ({ ...task, start: epochCount, end: (epochCount += task.loss.length) }));
  const getPoints = (span) =>
    getValues(span)
      .map((y, epoch) => ({
        x: span.start + epoch + 0.5,
        y,
        tooltipLines: [
          `${taskTitle} ${getTaskName(span)}, epoch ${epoch + 1}`,
          `${name} ${formatNumber(y)}`,
          `Learning rate ${span.lr[epoch]?.toPrecision(3)}`,
        ],
      }))
      .filter(({ y }) => y !== null);
  const lines = spans.map(getPoints).filter((points) => points.length);
  const stripes = spans.map(({ start, end }, index) => index % 2 && createBandMark({ x: [start, end] }));
  const ticks = spans.map((span) => [(span.start + span.end) / 2, getTaskName(span)]);
  return {
    marks: [...stripes, ...lines.map((points) => createLineMark({ colour: 0 }, points))],
    x: { title: `${taskTitle} (${formatInteger(epochCount)} epochs in all)`, ticks, range: [0, epochCount] },
    y: { title: axisTitle, fromZero: lines.flat().every(({ y }) => y >= 0) },
  };
}

export function createLossRenderer(view) {
  const renderChart = createChart(view, "The training loss in each epoch of each task");
  return (run) => {
    const tasks = getTrainedTasks(run).filter((task) => task.loss.length);
    return tasks.length
      ? h(".low", renderChart(createEpochFigure(tasks, ({ loss }) => loss, "Loss", "Training loss")))
      : renderEmptyState("No epoch has been trained");
  };
}

// A name is the user's text, so it may be that of a property of Object.prototype.
const getScalar = (scalars, name) => (scalars && Object.hasOwn(scalars, name) ? scalars[name] : null);
const listScalarNames = (tasks, field) => [...new Set(tasks.flatMap((task) => Object.keys(task[field] ?? {})))];

/** Return a function that renders a card for each name of `batch.log_scalar` that has a value. */
export function createEpochScalarsRenderer(view) {
  const charts = new Map();
  return (run) => {
    const tasks = getTrainedTasks(run).filter((task) => task.loss.length);
    return listScalarNames(tasks, "epoch_scalars").map((name) => {
      const getValues = (task) => getScalar(task.epoch_scalars, name) ?? [];
      if (tasks.flatMap(getValues).every((value) => value === null)) return null;
      if (!charts.has(name)) charts.set(name, createChart(view, `The mean of ${name} in each epoch of each task`));
      const chart = charts.get(name)(createEpochFigure(tasks, getValues, name));
      return renderCard({ title: `${name} by epoch` }, h(".low", chart));
    });
  };
}

export function renderTasksTable(run) {
  const tasks = getTrainedTasks(run);
  const renderClassNames = (task) =>
    h("span", { title: getTaskClassNames(task).join(", ") }, truncateText(getTaskClassNames(task).join(", "), 44));
  const createDurationColumn = (label, field) => ({
    title: label,
    cell: (task) => (task[field] ? formatDuration(task[field]) : ""),
    className: "number",
  });
  return renderTable("Tasks", tasks, [
    { title: "Task", cell: (task) => task.task, className: "rank" },
    tasks[0].domain
      ? { title: "Domain", cell: (task) => h("span", task.domain), className: "name" }
      : { title: "Classes", cell: renderClassNames, className: "name" },
    { title: "Accuracy", cell: (task) => formatNumber(task.accuracy), className: "number" },
    { title: "Exemplars", cell: (task) => formatInteger(task.exemplars), className: "number" },
    ...createCostColumns(tasks, ["memory_bytes", "total_bytes", "trainable_parameters", "inference_flops"]),
    { title: "Mean margin", cell: (task) => formatNumber(task.mean_margin), className: "number" },
    run.details.some((task) => task.generated_accuracy != null) && {
      title: "Generators' quality",
      cell: (task) => formatNumber(task.generated_accuracy),
      className: "number",
    },
    ...["added_metrics", "task_scalars"].flatMap((field) =>
      listScalarNames(tasks, field).map((name) => ({
        title: field === "added_metrics" ? formatTitle(name) : name,
        cell: (task) => formatNumber(getScalar(task[field], name)),
        className: "number",
      })),
    ),
    { title: "Images trained", cell: (task) => formatInteger(task.train_images), className: "number" },
    createDurationColumn("Training", "train_seconds"),
    createDurationColumn("Selection", "selection_seconds"),
    createDurationColumn("Correction", "correction_seconds"),
  ]);
}

export function renderProvenance(run, { imported }) {
  const environment = getTrainedTasks(run).at(-1)?.machine ?? {};
  return renderDescriptionList([
    ...flattenFields(environment).map(([name, value]) => [
      name.includes(".") ? name.split(".").at(-1) : formatTitle(name),
      value,
    ]),
    ...Object.entries(run.stages).map(([kind, key]) => [
      `${formatTitle(kind)} stage`,
      h("code", { title: key }, key.slice(0, 8)),
    ]),
    !imported && ["Reused from earlier experiments", formatList(run.reused) || "nothing"],
    ["Shares its training with", formatList(run.shared_with) || "no other arm"],
  ]);
}
