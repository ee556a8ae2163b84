// Inputs that define a problem. `prefix` is "" for the top level, or a condition's path followed by a dot.

import { formatCount } from "../format.js";
import { getOptionSchemas, renderOptionInputs } from "./components.js";
import { isSection } from "./draft.js";
import { getNamesForRole, parseValueOrList, renderSelect, renderTextInput } from "./inputs.js";

const CLASS_SPLIT_FIELDS = ["base_classes", "increment", "imbalance"];
const LABEL_BY_BUDGET = { per_class: "Exemplars per class", total: "Exemplars in all", bytes: "Total bytes" };

export function renderDatasetSelect(draft, prefix, { datasets }) {
  const choices = datasets.map(({ name, labels, domains }) => [
    name,
    [name, formatCount(labels.length, "class", "classes"), domains && formatCount(domains.length, "domain")]
      .filter(Boolean)
      .join(", "),
  ]);
  const onChange = () => draft.setValue(`${prefix}dataset_hash`, undefined);
  return renderSelect(draft, `${prefix}dataset`, "Dataset", choices, { onChange });
}

/** Return the kind that `scenario` names, if any. Unlike other components, a scenario may have fields and no kind. */
export const getScenarioKind = (scenario) => (isSection(scenario) ? scenario.kind : scenario);

export function renderScenarioInputs(draft, prefix, catalog, presetSpec) {
  const path = `${prefix}scenario`;
  const getChoice = () => getScenarioKind(draft.getValue(path)) ?? "";
  // A new kind continues with the fields that apply to it.
  const createValue = (kind) => {
    const oldOptions = Object.keys(getOptionSchemas(catalog, "scenario", getChoice()));
    const unusedFields = ["kind", ...oldOptions, ...(kind === "domain" ? CLASS_SPLIT_FIELDS : [])];
    const fields = Object.entries(isSection(draft.getValue(path)) ? draft.getValue(path) : {});
    return { ...(kind && { kind }), ...Object.fromEntries(fields.filter(([name]) => !unusedFields.includes(name))) };
  };
  const scenarios = [draft.getValue(path), draft.getValue("scenario"), presetSpec?.scenario];
  const hasClassCounts = scenarios.map(getScenarioKind).find(Boolean) !== "domain";
  const kinds = getNamesForRole(catalog.methods, "scenario");
  return [
    renderSelect(draft, path, "Scenario", kinds, { getChoice, createValue, onChange: () => draft.rebuildInputs() }),
    renderOptionInputs(draft, path, "Scenario", "scenario", catalog),
    hasClassCounts && [
      renderTextInput(draft, `${path}.base_classes`, "Base classes"),
      renderTextInput(draft, `${path}.increment`, "Classes per task", { parse: parseValueOrList }),
    ],
    renderTextInput(draft, `${path}.shots`, "Shots per class"),
    hasClassCounts && [
      renderTextInput(draft, `${path}.imbalance.ratio`, "Imbalance ratio"),
      renderSelect(draft, `${path}.imbalance.order`, "Imbalance order", ["ordered", "shuffled"]),
    ],
  ];
}

/** The budgets are mutually exclusive, so entering one clears the others. */
export const renderMemoryInputs = (draft, prefix) =>
  Object.entries(LABEL_BY_BUDGET).map(([budget, label]) => {
    const onChange = () => {
      const { [budget]: value, ...otherBudgets } = draft.getValue(`${prefix}memory`) ?? {};
      if (value === undefined || !Object.keys(otherBudgets).length) return;
      draft.setValue(`${prefix}memory`, { [budget]: value });
      draft.rebuildInputs();
    };
    return renderTextInput(draft, `${prefix}memory.${budget}`, label, { onChange });
  });
