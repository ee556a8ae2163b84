// The exemplars selected in one task, without noise and as used in training.

import { getRunPath } from "../api.js";
import { h } from "../dom.js";
import { formatCount, formatInteger, formatNumber } from "../format.js";
import { renderDescriptionList } from "../ui/controls.js";
import { createImageGridLoader, renderImageGrid } from "../ui/image-grids.js";
import { renderEmptyState, renderErrorMessage } from "../ui/states.js";
import { getRunClasses, getTrainedTasks } from "./classes.js";
import { renderTaskPanel } from "./task-panel.js";

const hasNoise = ({ noise, scenario }, task) => noise && !(task === 0 && scenario.clean_base);
const describeNoise = ({ redraw }) =>
  redraw ? "Training drew the noise anew at every use. This is one draw." : "Training saw exactly this noise.";

/** Return the tasks that stored exemplars, with one entry of `classes` and `class_names` per row of `chosen`. */
function getExemplarTasks(run) {
  const nameByLabel = new Map(getRunClasses(run).map(({ label, name }) => [label, name]));
  return getTrainedTasks(run)
    .filter(({ chosen }) => chosen.flat().length)
    .map((task) => {
      const classes = [...task.classes, ...(task.recurring_classes ?? [])];
      return { ...task, classes, class_names: classes.map((label) => nameByLabel.get(label)) };
    });
}

export function renderExemplarsPanel(view, loadRun, id, arm) {
  const loadImageGrid = createImageGridLoader(view);
  const loadTasks = async () => getExemplarTasks(await loadRun());
  const load = ({ task }, offset) => {
    const kinds = hasNoise(arm, task) ? ["clean", "trained"] : ["clean"];
    return Promise.all(
      kinds.map((kind) => loadImageGrid(getRunPath(id, "exemplars.png"), { task, view: kind, offset })),
    );
  };

  function render(task, names, [clean, trained]) {
    const summary = renderDescriptionList([
      ["Mean margin", formatNumber(task.mean_margin)],
      ["Chosen in this task", formatCount(task.chosen.flat().length, "image")],
      arm.label_noise > 0 && !clean.notFoundError && ["Mislabelled among them", formatInteger(clean.mislabeledCount)],
    ]);
    if (clean.notFoundError)
      return [summary, renderEmptyState("The images cannot be shown", renderErrorMessage(clean.notFoundError))];
    const notes = [
      clean.mislabeledCount && "A red frame marks an image of another class, which label noise gave this row's label.",
      trained && describeNoise(arm.noise),
      arm.training.augment !== "none" && "Crops and flips are not shown.",
      task.chosen.some((row) => row.length > clean.columns) && `Only each class's best ${clean.columns} are shown.`,
    ];
    return [
      summary,
      h(
        ".image-grids",
        trained && renderImageGrid("Without noise", clean, names),
        renderImageGrid("As trained on", trained ?? clean, names),
      ),
      h("p.muted.small.footnote", notes.filter(Boolean).join(" ")),
    ];
  }

  const hint =
    "The images that the task added to the memory, with a row for each class, best first. " +
    "The margin is the true class's logit minus the best other one.";
  const emptyMessage = arm.memory ? "This run has stored no exemplars" : "This arm stores no exemplars";
  return renderTaskPanel(view, { title: "Exemplars", hint, emptyMessage, loadTasks, load, render });
}
