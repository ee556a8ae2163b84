// Tukey's HSD, on the mean of each class order or on the seeds of one class order.

import { renderSeriesLabel } from "../chart/series.js";
import { h } from "../dom.js";
import {
  formatCount,
  formatInteger,
  formatNumber,
  formatPValue,
  formatTitle,
  formatTwoDecimals,
  getClassOrderChoices,
  getOrderUnit,
} from "../format.js";
import { renderDisclosure, renderQuerySelect } from "../ui/controls.js";
import { formatSentence, renderEmptyState } from "../ui/states.js";
import { renderTable } from "../ui/table.js";
import { renderStatisticsPanel } from "./caveats.js";
import { renderPairsTable } from "./pairs.js";
import { createConditionColumn } from "./shared.js";

const renderGroupsTable = (groups) =>
  renderTable("Tukey's groups", groups, [
    { title: "Arm", cell: renderSeriesLabel, className: "name" },
    createConditionColumn(groups),
    { title: "n", cell: (group) => formatInteger(group.n), className: "number" },
    { title: "Mean", cell: (group) => formatNumber(group.mean), className: "number" },
    { title: "SD", cell: (group) => formatNumber(group.sd), className: "number" },
    {
      title: "Shapiro-Wilk p",
      cell: (group) => h("span", { title: group.reason }, formatPValue(group.shapiro_p)),
      className: "number",
    },
  ]);

const renderConditionResult = ({ condition, verdict, n, anova }, unit) =>
  h(
    "div",
    h("p", condition && h("strong", `${condition}: `), verdict),
    h(
      "p.muted.small",
      `n = ${formatCount(n, unit)} · `,
      h("span.tight", `ANOVA F = ${formatTwoDecimals(anova.f)},`),
      " ",
      h("span.tight", `p = ${formatPValue(anova.p)}`),
    ),
  );

export function renderTukeyPanel(view, experiment) {
  function render(tukey) {
    if (tukey.reason) return renderEmptyState("Nothing to test", formatSentence(tukey.reason));
    return [
      tukey.conditions.map((condition) => renderConditionResult(condition, tukey.unit)),
      renderPairsTable(view, tukey, { label: "Tukey's pairs", pageParameter: "tukey-page" }),
      renderDisclosure("Groups and normality", renderGroupsTable(tukey.groups)),
    ];
  }

  const orders = getClassOrderChoices(experiment.spec.class_orders);
  const label = formatTitle(getOrderUnit(experiment.spec));
  const controls = orders.length > 1 && renderQuerySelect(view, "order", label, [["", "Each order's mean"], ...orders]);
  const hint = "This test ignores the pairing of runs, so it usually has less power. Effects are in pooled SDs.";
  return renderStatisticsPanel(view, experiment, { title: "Tukey's HSD", hint, controls, endpoint: "tukey", render });
}
