// Action buttons and the download menu of an experiment.

import { getExperimentPath, postJson, sendDelete } from "../api.js";
import { h } from "../dom.js";
import { isActive } from "../polling.js";
import { canModifyExperiment } from "../token.js";
import { openDialog, renderActionButton, renderField, renderMenu, renderOptions } from "../ui/controls.js";
import { downloadFile } from "../ui/download.js";
import { renderShareButton } from "../ui/share.js";
import { buildHref, navigateTo } from "../view.js";
import { openExtendDialog } from "./extend.js";
import { buildStatisticsQuery } from "./query.js";

const EXPORTS = [
  ["Paper, every file", "paper"],
  ["Table, LaTeX", "latex"],
  ["Methods, LaTeX", "methods"],
  ["References, BibTeX", "bibtex"],
  ["Runs, CSV", "csv"],
  ["Tasks, CSV", "tasks-csv"],
  ["Logged values, CSV", "scalars-csv"],
  ["Results, JSON", "json"],
  ["Curves, SVG", "svg", "curves"],
  ["Curves, PDF", "pdf", "curves"],
  ["Storage, SVG", "svg", "storage"],
  ["Storage, PDF", "pdf", "storage"],
  ["Compute, SVG", "svg", "compute"],
  ["Compute, PDF", "pdf", "compute"],
  ["Intervals, SVG", "svg", "intervals"],
  ["Intervals, PDF", "pdf", "intervals"],
  ["Tukey's test, SVG", "svg", "tukey"],
  ["Tukey's test, PDF", "pdf", "tukey"],
  ["Table, Markdown", "markdown"],
  ["Bundle, to import", "bundle"],
];
const PAPER_LAYOUTS = [
  ["1", "One column"],
  ["2", "Two columns"],
];

/** Render the actions that depend on the experiment's status. */
export function renderStatusActions(view, experiment) {
  const { failed, cancelled, skipped } = experiment.runs;
  const postAction = (actionName) =>
    postJson(getExperimentPath(experiment.id, actionName)).then(() => view.reloadPage());
  const body = h("p", "Finished runs stay. Retry goes on from the last checkpoints.");
  const confirmCancellation = () =>
    openDialog(view, {
      title: "Cancel this experiment?",
      body,
      confirmLabel: "Cancel the runs",
      isDestructive: true,
      onConfirm: () => postAction("cancel"),
    });
  return [
    isActive(experiment) && renderActionButton("Cancel", confirmCancellation),
    failed + cancelled + skipped > 0 && renderActionButton("Retry", () => postAction("retry"), "button.primary"),
  ];
}

export function renderStaticActions(view, experiment) {
  const canModify = canModifyExperiment(view, experiment);
  return [
    canModify && renderActionButton("Extend", () => openExtendDialog(view, experiment)),
    view.access.can_write && h("a.button", { href: buildHref("/new", { clone: experiment.id }) }, "Clone"),
    canModify && renderActionButton("Delete", () => confirmDeletion(view, experiment)),
    renderShareButton(view, experiment),
    renderMenu(view, "Download", renderDownloadButtons(view, experiment)),
  ];
}

function confirmDeletion(view, { id, name }) {
  const onConfirm = () => sendDelete(getExperimentPath(id)).then(() => navigateTo("/"));
  const body = h("p", h("strong", name), " and its results go for good. Stages that other experiments use stay.");
  openDialog(view, {
    title: "Delete this experiment?",
    body,
    confirmLabel: "Delete for good",
    isDestructive: true,
    onConfirm,
  });
}

/** Render the paper's layout and a button per export. Exports use the same statistics query as the results tab. */
function renderDownloadButtons(view, { id }) {
  const layout = h("select", renderOptions(PAPER_LAYOUTS));
  const downloadExport = (format, figure) =>
    downloadFile(getExperimentPath(id, "export"), {
      ...buildStatisticsQuery(view),
      format,
      figure,
      columns: layout.value,
    });
  return [
    renderField("Paper layout", layout),
    EXPORTS.map(([label, ...exportArguments]) =>
      renderActionButton(label, () => downloadExport(...exportArguments), "button.quiet"),
    ),
  ];
}
