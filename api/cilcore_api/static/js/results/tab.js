// Results tab: the verdict, followed by the supporting charts and tests.

import { getExperimentPath } from "../api.js";
import { h, replaceContent } from "../dom.js";
import { loadStatistics } from "../experiment/query.js";
import { formatTitle } from "../format.js";
import { renderQuerySelect } from "../ui/controls.js";
import { renderCostsPanel } from "./costs.js";
import { renderCurvesPanel } from "./curves.js";
import { renderEffectsPanel } from "./effects.js";
import { renderGridPanel } from "./grid.js";
import { renderMetricsPanel } from "./metrics.js";
import { renderPairedPanel } from "./paired.js";
import { renderTukeyPanel } from "./tukey.js";
import { renderVerdictPanel } from "./verdict.js";

const ALL_PAIRS = "*";
const PAGINATION_RESET = { "paired-page": null, "tukey-page": null };

export function renderResultsTab(view, experiment) {
  const { arms } = experiment.spec;
  const hasGrid = arms.some(({ levels }) => Object.keys(levels).length);
  const panelRenderers = [
    renderVerdictPanel,
    renderCurvesPanel,
    ...(hasGrid ? [renderGridPanel, renderEffectsPanel] : []),
    ...(arms.length > 1 ? [renderPairedPanel, renderTukeyPanel, renderCostsPanel] : []),
    renderMetricsPanel,
  ];
  return [
    renderToolbar(view, experiment),
    panelRenderers.map((renderResultsPanel) => renderResultsPanel(view, experiment)),
  ];
}

/** Render the query controls from `report.choices`. If the query is invalid, use the default report's choices. */
function renderToolbar(view, experiment) {
  const toolbar = h(".controls.toolbar");
  let renderedChoices;
  view.subscribe(async () => {
    const loadDefaultReport = () => view.loadCached(getExperimentPath(experiment.id, "report"));
    const report = await loadStatistics(view, experiment)
      .catch(loadDefaultReport)
      .catch(() => null); // The panels show the error.
    if (!report || renderedChoices === JSON.stringify(report.choices)) return;
    renderedChoices = JSON.stringify(report.choices);
    replaceContent(toolbar, renderQuerySelects(view, report, experiment.spec.stopping));
  });
  return toolbar;
}

/** If the study has a stopping rule, its metric, alpha and reference are the defaults. */
function renderQuerySelects(view, { choices, summary }, stoppingRule) {
  const metrics = Object.keys(summary.arms[0].metrics);
  const renderFilter = (name, label, allLabel, values, extraChanges) =>
    (values.length > 1 || view.query[name]) &&
    renderQuerySelect(view, name, label, [["", allLabel], ...values], {
      extraChanges: { ...PAGINATION_RESET, ...extraChanges },
    });
  const levels = Map.groupBy(choices.level, (level) => level.split("=")[0]);
  const renderLevelFilter = ([axis, values]) =>
    renderFilter(
      `at.${axis}`,
      `Only ${axis}`,
      "All levels",
      values.map((level) => level.slice(axis.length + 1)),
    );
  return [
    renderQuerySelect(
      view,
      "metric",
      "Metric",
      metrics.map((metric) => [metric, formatTitle(metric)]),
      { defaultValue: stoppingRule?.metric ?? metrics[0] },
    ),
    renderFilter(
      "reference",
      "Compare",
      stoppingRule?.reference ? `Against ${stoppingRule.reference} (stopping rule)` : "Every pair",
      [
        ...(stoppingRule?.reference ? [[ALL_PAIRS, "Every pair"]] : []),
        ...choices.reference.map((name) => [name, `Against ${name}`]),
      ],
    ),
    renderQuerySelect(view, "alpha", "Alpha", ["0.1", "0.05", "0.01", "0.001"], {
      defaultValue: String(stoppingRule?.alpha ?? 0.05),
    }),
    renderFilter("condition", "Condition", "All conditions", choices.condition),
    // Selecting one arm compares its conditions, which changes the valid references.
    renderFilter("arms", "Arm", "All arms", choices.condition.length ? choices.arms : [], { reference: null }),
    [...levels].map(renderLevelFilter),
  ];
}
