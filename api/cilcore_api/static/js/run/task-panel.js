// A panel that shows one selected task of a run, and paginates its classes.

import { h, replaceContent } from "../dom.js";
import { formatTitle } from "../format.js";
import { renderQuerySelect } from "../ui/controls.js";
import { CLASSES_PER_GRID } from "../ui/image-grids.js";
import { renderPanel } from "../ui/panel.js";
import { renderEmptyState } from "../ui/states.js";
import { getPageOffset, renderPagination } from "../ui/table.js";
import { getTaskClassNames, getTaskName, getTaskNoun } from "./classes.js";

/**
 * `loadTasks()` returns the selectable tasks; `emptyMessage` is shown if there is none. `load(task, offset)` fetches
 * the `data` for `render(task, classNames, data)`. `prefix` is prepended to the panel's query parameters.
 */
export function renderTaskPanel(view, { prefix = "", loadTasks, emptyMessage, load, render, ...header }) {
  const taskParameter = `${prefix}task`;
  const pageParameter = `${prefix}page`;
  const controls = h("div");
  let optionCount = 0;

  function updateTaskSelect(tasks) {
    const choices = tasks.map((task) => [String(task.task), getTaskName(task)]);
    optionCount = choices.length;
    replaceContent(
      controls,
      renderQuerySelect(view, taskParameter, formatTitle(getTaskNoun(tasks)), choices, {
        defaultValue: choices.at(-1)?.[0],
        extraChanges: { [pageParameter]: null },
      }),
    );
  }

  async function loadSelectedTask() {
    const tasks = await loadTasks();
    const taskIndices = tasks.map(({ task }) => String(task));
    const requestedTask = view.query[taskParameter];
    if (tasks.length !== optionCount) updateTaskSelect(tasks);
    const task = requestedTask ? tasks[taskIndices.indexOf(requestedTask)] : tasks.at(-1);
    if (!task) return { placeholder: tasks.length ? `Task ${requestedTask} has none to show` : emptyMessage };
    const offset = getPageOffset(view, CLASSES_PER_GRID, pageParameter);
    return { task, offset, data: offset < task.classes.length && (await load(task, offset)) };
  }

  function renderSelectedTask({ placeholder, task, offset, data }) {
    if (placeholder) return renderEmptyState(placeholder);
    const pagination = renderPagination(view, task.classes.length, CLASSES_PER_GRID, pageParameter);
    return [data && render(task, getTaskClassNames(task).slice(offset), data), pagination];
  }

  return renderPanel(view, {
    ...header,
    controls,
    load: loadSelectedTask,
    render: renderSelectedTask,
    skipUnchanged: true,
  });
}
