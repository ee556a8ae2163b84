// Main effects and interactions of the axes of a full factorial grid.

import { h } from "../dom.js";
import { formatInteger, formatNumber, formatPValue, formatTwoDecimals } from "../format.js";
import { renderDisclosure } from "../ui/controls.js";
import { formatSentence } from "../ui/states.js";
import { renderTable } from "../ui/table.js";
import { renderStatisticsPanel } from "./caveats.js";
import { renderSignificance } from "./pairs.js";
import { renderFootnote } from "./shared.js";

function renderEffects({ effects, means, verdict, test_name }) {
  if (!effects.length) return h("p.muted", verdict);
  const datasetColumn = effects[0].dataset !== null && { title: "Dataset", cell: (row) => row.dataset };
  return [
    h("p", verdict),
    renderTable("Effects", effects, [
      datasetColumn,
      {
        title: "Effect",
        cell: (effect) => [h("span", effect.name), h(".small.narrow", renderSignificance(effect))],
        className: "name",
      },
      { title: "n", cell: (effect) => formatInteger(effect.n), className: "number" },
      { title: "F", cell: (effect) => formatTwoDecimals(effect.f), className: "number wide" },
      { title: "df", cell: (effect) => `${effect.df}, ${effect.df_error}`, className: "number wide" },
      { title: "ε", cell: (effect) => formatTwoDecimals(effect.epsilon), className: "number wide" },
      {
        title: "Partial η²",
        cell: (effect) => formatTwoDecimals(effect.partial_eta_squared),
        className: "number wide",
      },
      { title: "Adjusted p", cell: (effect) => formatPValue(effect.p_adj), className: "number" },
      { title: "Finding", cell: renderSignificance, className: "tight wide" },
    ]),
    renderDisclosure(
      "The mean at each level",
      renderTable("Means by level", means, [
        datasetColumn,
        { title: "Axis", cell: (row) => row.axis },
        { title: "Level", cell: (row) => h("span", row.level), className: "name" },
        { title: "Mean", cell: (row) => formatNumber(row.mean), className: "number" },
      ]),
    ),
    renderFootnote(`Test: ${formatSentence(test_name)}`),
  ];
}

export function renderEffectsPanel(view, experiment) {
  const hint = "An interaction means that the effect of one axis depends on the level of another.";
  return renderStatisticsPanel(view, experiment, {
    title: "What each axis does",
    hint,
    endpoint: "effects",
    render: renderEffects,
  });
}
