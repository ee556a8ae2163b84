// Run page: metrics and diagnostics of one run.

import { getExperimentPath, getJson, getRunPath } from "../api.js";
import { h, replaceContent } from "../dom.js";
import { getPersistentQuery, getRunsQuery } from "../experiment/query.js";
import { formatNumber, formatTitle, getClassOrderChoices, getOrderUnit } from "../format.js";
import { subscribeToProgress, throttleCallback } from "../polling.js";
import { COSTS } from "../results/shared.js";
import { renderDescriptionList } from "../ui/controls.js";
import { renderModelPanel } from "../ui/model-download.js";
import { renderPanel } from "../ui/panel.js";
import { renderShareButton } from "../ui/share.js";
import { renderEmptyState, renderNotice } from "../ui/states.js";
import { renderStatusBadge } from "../ui/status.js";
import { buildHref } from "../view.js";
import { createHeadNormsRenderer, createNewestShareRenderer } from "./bias.js";
import { renderExemplarsPanel } from "./exemplars.js";
import { renderGeneratedPanel } from "./generated.js";
import { createAccuracyMatrixRenderer, createConfusionMatrixRenderer } from "./matrices.js";
import { createEpochScalarsRenderer, createLossRenderer, renderProvenance, renderTasksTable } from "./training.js";

export async function renderRunPage(view, id) {
  const load = () => view.loadCached(getRunPath(id));
  const run = await load();
  const experiment = await getJson(getExperimentPath(run.experiment_id), {}, view.signal);
  const arm = experiment.spec.arms.find(({ name, condition }) => name === run.arm && condition === run.condition);
  view.setTitle(`${run.arm} · ${experiment.name}`);
  const badge = h("span");
  const overview = h(".stack");
  const epochScalars = h(".contents");
  const renderEpochScalars = createEpochScalarsRenderer(view);
  const showOverview = (latestRun) => {
    replaceContent(badge, renderStatusBadge(latestRun.status));
    replaceContent(overview, renderRunOverview(latestRun, experiment));
    replaceContent(epochScalars, renderEpochScalars(latestRun));
  };
  showOverview(run);
  view.subscribe(() => load().then(showOverview, () => {})); // The panels show the error.
  // A failed or cancelled run can be retried, so only "succeeded" is final.
  const scheduleRefresh = throttleCallback(() => view.refreshData());
  if (run.status !== "succeeded")
    subscribeToProgress(experiment.id, view.signal, scheduleRefresh, () => view.reloadPage());

  const renderScoredPanel = (title, hint, render) => {
    const renderIfScored = (latestRun) =>
      latestRun.tasks.length ? render(latestRun) : renderEmptyState("No task has been scored");
    return renderPanel(view, { title, hint, load, render: renderIfScored });
  };
  return [
    renderRunHeading(view, run, experiment, badge),
    overview,
    h(
      ".two-columns",
      renderScoredPanel(
        "Accuracy matrix",
        "Each column is the accuracy on one task, after each later task.",
        createAccuracyMatrixRenderer(view),
      ),
      renderScoredPanel(
        "Confusion matrix",
        "After the last task, as shares of each true class.",
        createConfusionMatrixRenderer(view),
      ),
      // Both charts compare the newest task's classes with the others, and a domain has no classes of its own.
      arm.scenario.kind !== "domain" && [
        renderScoredPanel(
          "Predictions for the newest task",
          "Above its share of the classes, the newest task is favoured.",
          createNewestShareRenderer(view),
        ),
        renderScoredPanel(
          "Head weight norms",
          "Larger norms for later classes bias the raw logits towards them.",
          createHeadNormsRenderer(view),
        ),
      ],
    ),
    renderPanel(view, { title: "Loss by epoch", load, render: createLossRenderer(view) }),
    epochScalars,
    renderExemplarsPanel(view, load, id, arm),
    arm.generator && renderGeneratedPanel(view, load, id, arm),
    renderScoredPanel("Tasks", null, renderTasksTable),
    renderModelPanel(view, id, arm.scenario.kind === "domain"),
    renderPanel(view, {
      title: "Where it came from",
      load,
      render: (latestRun) => renderProvenance(latestRun, experiment),
    }),
  ];
}

function renderRunHeading(view, run, experiment, badge) {
  const { id, name, spec } = experiment;
  const breadcrumbs = [
    h("a", { href: buildHref(getExperimentPath(id), getPersistentQuery(view)) }, name),
    " / ",
    h("a", { href: buildHref(getExperimentPath(id, "runs"), getRunsQuery(view)) }, "Runs"),
  ];
  const order = String(run.class_order);
  const labels = [
    run.condition,
    `${formatTitle(getOrderUnit(spec))} ${new Map(getClassOrderChoices(spec.class_orders)).get(order)}`,
    `seed ${run.seed}`,
  ];
  const titleBlock = h(
    "div",
    h("nav.small.muted", { "aria-label": "Breadcrumbs" }, breadcrumbs),
    h(".row", h("h1", run.arm), badge),
    h(
      "p.muted.small",
      { title: order },
      labels.map((part) => part && `${part} · `),
      h("code", run.id),
    ),
  );
  return h(".heading", titleBlock, h(".row", renderShareButton(view, experiment)));
}

function renderRunOverview(run, { imported }) {
  const tiles = [
    ...Object.entries(run.metrics).map(([metric, value]) => [formatTitle(metric), formatNumber(value)]),
    ...Object.entries(COSTS).map(([field, { label, format }]) => [label, format(run[field])]),
  ];
  return [
    imported &&
      renderNotice("info", "This run was imported. Its weights and generated images stayed where it was trained."),
    run.status === "skipped" &&
      renderNotice(
        "info",
        "The stopping rule did not start this run, because an arm that it is paired with has no result.",
      ),
    run.error && renderNotice("error", h("pre", run.error)),
    run.status === "succeeded" && renderDescriptionList(tiles, "dl.tiles"),
  ];
}
