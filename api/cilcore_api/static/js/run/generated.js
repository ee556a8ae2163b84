// Images sampled from a run's generators, and the network's accuracy on them.

import { getRunPath } from "../api.js";
import { h } from "../dom.js";
import { formatNumber } from "../format.js";
import { renderDescriptionList } from "../ui/controls.js";
import { createImageGridLoader, renderImageGrid } from "../ui/image-grids.js";
import { renderEmptyState, renderErrorMessage } from "../ui/states.js";
import { getTrainedTasks } from "./classes.js";
import { renderTaskPanel } from "./task-panel.js";

export function renderGeneratedPanel(view, loadRun, id, arm) {
  const loadImageGrid = createImageGridLoader(view);
  const load = ({ task }, offset) => loadImageGrid(getRunPath(id, "generated.png"), { task, offset });

  /** Return the tasks that have generators. The last task has them only if its own classes are replayed. */
  async function loadTasks() {
    const run = await loadRun();
    const scoredTasks = getTrainedTasks(run).slice(-run.tasks.length || Infinity);
    return scoredTasks.filter((task) => task.generated_accuracy != null || task !== scoredTasks.at(-1));
  }

  const render = ({ task, generated_accuracy }, names, grid) => [
    renderDescriptionList([generated_accuracy != null && ["Quality", formatNumber(generated_accuracy)]]),
    grid.notFoundError
      ? renderEmptyState("The images cannot be shown", renderErrorMessage(grid.notFoundError))
      : h(
          ".image-grids",
          renderImageGrid(`Task ${task}`, grid, arm.replay.kind === "dgr" ? names.map(() => "any") : names),
        ),
  ];

  const hint = "Quality is the share of generated images that the network classifies as intended.";
  const emptyMessage = "This run has used no generator";
  return renderTaskPanel(view, {
    title: "Generated images",
    prefix: "generated-",
    hint,
    emptyMessage,
    loadTasks,
    load,
    render,
  });
}
