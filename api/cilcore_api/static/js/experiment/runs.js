// Runs tab. The API filters and paginates the runs.

import { getExperimentPath, getRunPath } from "../api.js";
import { h } from "../dom.js";
import { formatNumber, formatTitle, getClassOrderChoices, getOrderUnit, truncateText } from "../format.js";
import { createConditionColumn, createCostColumns } from "../results/shared.js";
import { renderQuerySelect } from "../ui/controls.js";
import { renderPanel } from "../ui/panel.js";
import { renderEmptyState } from "../ui/states.js";
import { getArmNames, renderStatusBadge } from "../ui/status.js";
import { getPageOffset, renderPagination, renderTable } from "../ui/table.js";
import { buildHref } from "../view.js";
import { getRunsQuery } from "./query.js";

const PAGE_SIZE = 50;
const PAGE_PARAMETER = "runs-page"; // A run's page inherits it, and has its own `page`.
const STATUSES = ["queued", "running", "succeeded", "failed", "cancelled", "skipped"];

function renderRunsTable(view, runs, spec) {
  const labelByClassOrder = new Map(getClassOrderChoices(spec.class_orders));
  const renderArmLink = (run) =>
    h("a", { href: buildHref(getRunPath(run.id), getRunsQuery(view)), "data-key": run.id }, run.arm);
  const renderClassOrder = ({ class_order }) =>
    h("span", { title: class_order }, labelByClassOrder.get(String(class_order)));
  const renderStatus = ({ status, error }) => [
    renderStatusBadge(status),
    error && h("p.muted.small.error-message", truncateText(error.split("\n")[0], 160)),
  ];
  const createMetricColumn = (metric) => ({
    title: formatTitle(metric),
    cell: (run) => formatNumber(run.metrics[metric]),
    className: "number",
  });
  return renderTable("Runs", runs, [
    { title: "Arm", cell: renderArmLink, className: "name" },
    createConditionColumn(spec.arms),
    { title: formatTitle(getOrderUnit(spec)), cell: renderClassOrder, className: "number" },
    { title: "Seed", cell: (run) => run.seed, className: "number" },
    { title: "Status", cell: renderStatus },
    ...[...new Set(runs.flatMap((run) => Object.keys(run.metrics)))].map(createMetricColumn),
    ...createCostColumns(runs),
  ]);
}

export function renderRunsTab(view, { id, spec }) {
  const renderFilter = (name, label, choices) =>
    choices.length > 0 &&
    renderQuerySelect(view, name, label, [["", "All"], ...choices], { extraChanges: { [PAGE_PARAMETER]: null } });
  const load = () => {
    const { arm, in: condition, class_order, seed, status } = view.query;
    const filters = { arms: arm, condition, class_order, seed, status };
    return view.loadCached(getExperimentPath(id, "runs"), {
      ...filters,
      tasks: false,
      limit: PAGE_SIZE,
      offset: getPageOffset(view, PAGE_SIZE, PAGE_PARAMETER),
    });
  };
  const render = ({ items, total }) =>
    total
      ? [renderRunsTable(view, items, spec), renderPagination(view, total, PAGE_SIZE, PAGE_PARAMETER)]
      : renderEmptyState("No run matches these filters");
  const toolbar = h(
    ".controls.toolbar",
    renderFilter("arm", "Arm", getArmNames(spec)),
    renderFilter(
      "in",
      "Condition",
      spec.conditions.map(({ name }) => name),
    ),
    renderFilter("class_order", formatTitle(getOrderUnit(spec)), getClassOrderChoices(spec.class_orders)),
    renderFilter("seed", "Seed", spec.seeds.map(String)),
    renderFilter(
      "status",
      "Status",
      STATUSES.map((status) => [status, formatTitle(status)]),
    ),
  );
  return [toolbar, renderPanel(view, { load, render })];
}
