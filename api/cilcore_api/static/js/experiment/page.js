// Experiment page: heading, live progress and tabs.

import { getExperimentPath, getJson } from "../api.js";
import { h, replaceContent } from "../dom.js";
import { formatDateTime, formatInteger } from "../format.js";
import { isActive, subscribeToProgress, throttleCallback } from "../polling.js";
import { renderResultsTab } from "../results/tab.js";
import { canModifyExperiment } from "../token.js";
import { renderInlineCode, renderNotice } from "../ui/states.js";
import { formatStudyDesign, renderProgress, renderStatusBadge } from "../ui/status.js";
import { buildHref } from "../view.js";
import { renderStaticActions, renderStatusActions } from "./actions.js";
import { renderLogTab } from "./log.js";
import { buildRunsHref, getPersistentQuery } from "./query.js";
import { renderRunsTab } from "./runs.js";
import { renderSpecTab } from "./spec.js";
import { renderTrialsTab } from "./trials.js";

const TAB_RENDERERS = {
  results: renderResultsTab,
  runs: renderRunsTab,
  trials: renderTrialsTab,
  spec: renderSpecTab,
  log: renderLogTab,
};

export async function renderExperimentPage(view, id, tab = "results") {
  const experiment = await getJson(getExperimentPath(id), {}, view.signal);
  const { name, spec, owner, created_at } = experiment;
  view.setTitle(name);
  const badge = h("span");
  const statusActions = h(".contents");
  const stateContainer = h(".stack", renderExperimentState(view, experiment));
  const runCount = h("span.count", formatInteger(experiment.runs.total));
  const scheduleRefresh = throttleCallback(() => view.refreshData());

  function updateControls() {
    replaceContent(badge, renderStatusBadge(experiment.status));
    replaceContent(statusActions, canModifyExperiment(view, experiment) && renderStatusActions(view, experiment));
  }

  function onProgress(update) {
    // A changed run count means that the spec changed, unless a stopping rule removed the runs.
    const addedRunCount = update.runs.total - experiment.runs.total;
    if (addedRunCount > 0 || (addedRunCount < 0 && !spec.stopping)) return view.reloadPage();
    const previous = { ...experiment };
    Object.assign(experiment, update);
    replaceContent(stateContainer, renderExperimentState(view, experiment));
    replaceContent(runCount, formatInteger(update.runs.total));
    // Update the buttons only when needed: replacing one between mousedown and mouseup loses the click.
    if (previous.status !== update.status || previous.runs.failed !== update.runs.failed) updateControls();
    if (isActive(previous) && !isActive(update)) view.refreshData();
    else if (previous.progress !== update.progress || JSON.stringify(previous.runs) !== JSON.stringify(update.runs))
      scheduleRefresh();
  }

  updateControls();
  subscribeToProgress(id, view.signal, onProgress, () => view.reloadPage());
  const titleBlock = h(
    "div",
    h(".row", h("h1", name), badge, experiment.imported && h("span.badge", "Imported")),
    h(
      "p.muted.small",
      `${formatStudyDesign(spec)} · ${formatDateTime(created_at)} · `,
      owner && `${owner} · `,
      h("code", id),
    ),
  );
  return [
    h(".heading", titleBlock, h(".row", statusActions, renderStaticActions(view, experiment))),
    spec.description && h("p.description", spec.description),
    stateContainer,
    renderTabs(view, experiment, runCount, tab),
    TAB_RENDERERS[tab](view, experiment),
  ];
}

function renderExperimentState(view, experiment) {
  const { status, runs, waiting_for } = experiment;
  const failuresLink = h(
    "a",
    { href: buildRunsHref(view, experiment, { status: "failed" }), "data-key": "why" },
    "See why",
  );
  return [
    status !== "succeeded" && renderProgress(experiment),
    waiting_for && renderNotice("warning", renderInlineCode(waiting_for)),
    runs.failed > 0 && renderNotice("warning", `${formatInteger(runs.failed)} of the runs failed. `, failuresLink),
  ];
}

function renderTabs(view, { id, spec }, runCount, currentTab) {
  const renderTabLink = (name, ...label) => {
    const path = name === "results" ? getExperimentPath(id) : getExperimentPath(id, name);
    const anchor = h("a", { "aria-current": name === currentTab ? "page" : null, "data-key": `tab ${name}` }, label);
    view.subscribe(() => (anchor.href = buildHref(path, getPersistentQuery(view))));
    return anchor;
  };
  const trialsLink = spec.arms.some(({ search }) => search) && renderTabLink("trials", "Trials");
  const tabLinks = [
    renderTabLink("results", "Results"),
    renderTabLink("runs", "Runs ", runCount),
    trialsLink,
    renderTabLink("spec", "Spec"),
    renderTabLink("log", "Log"),
  ];
  return h("nav.tabs", { "aria-label": "Experiment" }, tabLinks);
}
