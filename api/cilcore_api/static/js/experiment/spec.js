// Spec tab: the differences between the arms, and the resolved spec.

import { getExperimentPath, sendDelete } from "../api.js";
import { h } from "../dom.js";
import { formatAxisValues } from "../form/axes.js";
import { formatValue } from "../format.js";
import { createConditionColumn } from "../results/shared.js";
import { canModifyExperiment } from "../token.js";
import { openDialog, renderActionButton } from "../ui/controls.js";
import { saveBlob } from "../ui/download.js";
import { renderCard, renderPanel } from "../ui/panel.js";
import { renderInlineCode, renderNotice } from "../ui/states.js";
import { getArmNames } from "../ui/status.js";
import { renderTable } from "../ui/table.js";

function confirmArmRemoval(view, { id }, name) {
  const body = h("p", h("strong", name), " and its results go from every condition, for good.");
  // The query may name the removed arm, so reload with an empty query.
  const onConfirm = () => sendDelete(getExperimentPath(id, "arms"), { name }).then(() => view.reloadPage({}));
  openDialog(view, { title: "Remove this arm?", body, confirmLabel: "Remove the arm", isDestructive: true, onConfirm });
}

function renderFieldCell({ differs, search, chosen }, field) {
  const searchedField = [field, `${field}.kind`].find((path) => path in search);
  if (searchedField) {
    const value = chosen?.[searchedField];
    const roundedValue = Number.isFinite(value) && value % 1 ? Number(value.toPrecision(3)) : value;
    return [
      chosen
        ? h("span", { title: formatValue(value) }, formatValue(roundedValue ?? "none"))
        : h("span.muted", "Not chosen"),
      h("p.muted.small", `searched: ${formatAxisValues(search[searchedField])}`),
    ];
  }
  if (!(field in differs)) return h("span.muted", { title: "It does not apply" }, "–");
  return formatValue(differs[field] ?? "none");
}

function renderDifferencesTable(view, experiment, arms) {
  const listFields = ({ differs, search }) => [
    ...Object.keys(search).map((path) => path.replace(/\.kind$/, "")),
    ...Object.keys(differs),
  ];
  const fields = [...new Set(arms.flatMap(listFields))];
  const renderRemoveButton = ({ name }) => {
    const onclick = () => confirmArmRemoval(view, experiment, name);
    return h("button.link", { onclick, "aria-label": `Remove ${name}` }, "Remove");
  };
  return renderTable("Arms", arms, [
    { title: "Arm", cell: ({ name }) => h("span", name), className: "name" },
    createConditionColumn(arms),
    ...fields.map((field) => ({ title: field, cell: (arm) => renderFieldCell(arm, field) })),
    canModifyExperiment(view, experiment) &&
      getArmNames(experiment.spec).length > 1 && { title: "", cell: renderRemoveButton },
  ]);
}

export function renderSpecTab(view, experiment) {
  const { id, name, spec, notes } = experiment;
  const load = () => view.loadCached(getExperimentPath(id, "written"));
  const render = ({ arms }) => renderDifferencesTable(view, experiment, arms);
  const text = JSON.stringify(spec, null, 2);
  const saveSpec = () => saveBlob(new Blob([text], { type: "application/json" }), `${name}-spec.json`);
  const controls = renderActionButton("Save as a file", saveSpec);
  const hasSearch = spec.arms.some(({ search }) => search);
  const hint = [
    "Every default is filled in. Submitting it again gives the same study.",
    hasSearch && " A searched field has the first trial's value until its search has chosen one.",
  ];
  return [
    notes.map((note) => renderNotice("info", renderInlineCode(note))),
    (spec.arms.length > 1 || hasSearch) &&
      renderPanel(view, { title: "How the arms differ", load, render, skipUnchanged: true }),
    renderCard({ title: "Resolved spec", hint, controls }, h("pre.code", { tabIndex: 0 }, text)),
  ];
}
