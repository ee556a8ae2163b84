// Log tab: the experiment's events, newest first.

import { getExperimentPath } from "../api.js";
import { h } from "../dom.js";
import { renderQuerySelect } from "../ui/controls.js";
import { renderPanel } from "../ui/panel.js";
import { renderEmptyState } from "../ui/states.js";
import { getPageOffset, renderPagination } from "../ui/table.js";

const PAGE_SIZE = 100;
const LEVELS = [
  ["", "Everything"],
  ["warning", "Warnings and errors"],
  ["error", "Errors"],
];

function renderLogEntry({ at: timestamp, level, message }) {
  const time = new Date(timestamp).toLocaleString([], { dateStyle: "short", timeStyle: "medium" });
  const badge = level !== "info" && h("span.badge", { "data-status": level }, level);
  return h("li", h("time.muted", { dateTime: timestamp }, time), h("span", badge, badge && " ", message));
}

export function renderLogTab(view, { id }) {
  async function load() {
    const loadEntries = (range) =>
      view.loadCached(getExperimentPath(id, "logs"), { level: view.query.level, ...range });
    const { total } = await loadEntries({ limit: 1 });
    const end = total - getPageOffset(view, PAGE_SIZE);
    const page =
      end > 0
        ? await loadEntries({ offset: Math.max(0, end - PAGE_SIZE), limit: Math.min(PAGE_SIZE, end) })
        : { items: [] };
    return { items: page.items.toReversed(), total };
  }
  const render = ({ items, total }) =>
    total
      ? [h("ol.log", items.map(renderLogEntry)), renderPagination(view, total, PAGE_SIZE)]
      : renderEmptyState(view.query.level ? "Nothing is logged at this level" : "Nothing is logged yet");
  return renderPanel(view, {
    title: "Log",
    hint: "Newest first. A shared stage's lines are in every experiment that needs it.",
    controls: renderQuerySelect(view, "level", "Show", LEVELS, { extraChanges: { page: null } }),
    load,
    render,
  });
}
