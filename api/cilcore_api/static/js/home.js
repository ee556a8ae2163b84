// Home page: the experiments, newest first, and the workers.

import { createIdempotencyHeader, getExperimentPath, getJson, postJson } from "./api.js";
import { h } from "./dom.js";
import { formatCount, formatDateTime, formatInteger } from "./format.js";
import { startPolling } from "./polling.js";
import { runWithBusyState } from "./ui/controls.js";
import { renderPanel } from "./ui/panel.js";
import { renderEmptyState, renderInlineCode } from "./ui/states.js";
import { formatStudyDesign, renderProgress, renderStatusBadge } from "./ui/status.js";
import { getPageOffset, renderPagination, renderTable } from "./ui/table.js";
import { buildHref, navigateTo } from "./view.js";

const PAGE_SIZE = 20;

export function renderHomePage(view) {
  view.setTitle("Experiments");
  const loadExperiments = () =>
    getJson("/experiments", { limit: PAGE_SIZE, offset: getPageOffset(view, PAGE_SIZE) }, view.signal);
  const loadWorkers = () => getJson("/workers", { limit: 1000 }, view.signal);
  const panels = [
    renderPanel(view, {
      load: loadExperiments,
      render: (page) => renderExperimentList(view, page),
      skipUnchanged: true,
    }),
    renderPanel(view, { title: "Workers", load: loadWorkers, render: renderWorkerTable, skipUnchanged: true }),
  ];
  startPolling(view.signal, () => Promise.all(panels.map((panel) => panel.poll())));
  const actions = h(".row", renderImportButton(), h("a.button.primary", { href: "#/new" }, "New experiment"));
  return [h(".heading", h("h1", "Experiments"), view.access.can_write && actions), panels];
}

function renderImportButton() {
  const uploadBundle = async () => {
    const [file] = fileInput.files;
    const headers = { ...createIdempotencyHeader(), "Content-Type": "application/octet-stream" };
    const imported = await postJson("/bundles", file, { headers }).finally(() => (fileInput.value = ""));
    navigateTo(getExperimentPath(imported.id));
  };
  const fileInput = h("input", {
    type: "file",
    accept: ".zip,.json",
    hidden: true,
    onchange: () => runWithBusyState(button, uploadBundle),
  });
  const button = h("button", { onclick: () => fileInput.click() }, "Import a bundle");
  return [fileInput, button];
}

function renderExperimentList(view, { items, total }) {
  if (!total) {
    const hint = "Start one with New experiment, or run `cil submit SPEC`. It shows here as it trains.";
    return renderEmptyState("No experiments yet", view.access.can_write && renderInlineCode(hint));
  }
  return [h("ul.experiments", items.map(renderExperimentItem)), renderPagination(view, total, PAGE_SIZE)];
}

function renderExperimentItem(item) {
  const name = h("a.name", { href: buildHref(getExperimentPath(item.id)), "data-key": item.id }, item.name);
  return h(
    "li",
    h("div", name, h("p.muted.small", formatStudyDesign(item.spec), item.owner && ` · ${item.owner}`)),
    renderStatusBadge(item.status),
    renderProgress(item),
    h("time.muted.small", { dateTime: item.created_at }, formatDateTime(item.created_at)),
    item.waiting_for && h("p.waiting.small", renderInlineCode(item.waiting_for)),
  );
}

function renderWorkerTable({ items }) {
  if (!items.length)
    return renderEmptyState(
      "No worker is running",
      renderInlineCode("Nothing trains until you start one with `cil worker`."),
    );
  const renderUtilization = ({ stages, lanes }) => [
    h("progress.short", { max: lanes, value: stages.length, "aria-hidden": true }),
    `${formatInteger(stages.length)} of ${formatCount(lanes, "lane")}`,
  ];
  return renderTable("Workers", items, [
    { title: "Host", cell: (worker) => worker.host },
    { title: "Device", cell: (worker) => [h("span.badge", worker.device), " ", worker.device_name] },
    { title: "Busy", cell: renderUtilization, className: "tight" },
    { title: "Started", cell: (worker) => formatDateTime(worker.started_at), className: "tight" },
  ]);
}
