// Charts of task-recency bias: the share of predictions for the newest task, and the head's weight norms.

import { createCategoryAxis, createNumericAxis } from "../chart/axes.js";
import { createChart } from "../chart/chart.js";
import { createBarMark, createLineMark } from "../chart/marks.js";
import { formatNumber } from "../format.js";
import { getRunClasses } from "./classes.js";
import { renderIncompleteState } from "./matrices.js";

const createSeries = (names) => names.map((name, colour) => ({ name, colour }));

export function createNewestShareRenderer(view) {
  const renderChart = createChart(view, "The share of predictions that go to the newest task");
  const series = createSeries(["Its share of the predictions", "Its share of the classes seen"]);
  return ({ tasks, details }) => {
    let seenClassCount = 0;
    const taskIndices = tasks.map(({ task }) => task);
    const values = [
      details.map((task) => task.newest_task_share),
      tasks.map(({ classes }) => classes.length / (seenClassCount += classes.length)),
    ];
    const getPoints = ({ name, colour }) =>
      values[colour].map((y, index) => ({
        x: taskIndices[index],
        y,
        tooltipLines: [`Task ${taskIndices[index]}`, `${name}: ${formatNumber(y)}`],
      }));
    const marks = series.map((item) => createLineMark(item, getPoints(item)));
    return renderChart(
      { marks, x: createNumericAxis("Task", taskIndices), y: { title: "Share", range: [0, 1.05] } },
      series,
    );
  };
}

export function createHeadNormsRenderer(view) {
  const renderChart = createChart(view, "The norm of each class's weights in the head");
  const series = createSeries(["Earlier tasks", "Newest task"]);
  return (run) => {
    const { head_norms, task: newestTask } = run.details.at(-1);
    if (!head_norms) return renderIncompleteState();
    const classes = getRunClasses(run);
    const points = classes.map(({ name, task }, x) => {
      const y = head_norms[x];
      return {
        x,
        y,
        colour: Number(task === newestTask),
        tooltipLines: [`Class ${name}, task ${task}`, formatNumber(y)],
      };
    });
    const marks = series.map((item) =>
      createBarMark(
        item,
        points.filter(({ colour }) => colour === item.colour),
      ),
    );
    const x = createCategoryAxis(
      "Class, in the order learned",
      classes.map(({ name }) => name),
    );
    return renderChart({ marks, x, y: { title: "Norm", fromZero: true } }, series);
  };
}
