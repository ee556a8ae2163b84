// Shows the plan's resolved values in the form: as placeholders of empty inputs, and as a table by condition.

import { h, replaceContent } from "../dom.js";
import { formatValue } from "../format.js";
import { renderTable } from "../ui/table.js";
import { getValueAtPath } from "./draft.js";
import { getComponentKind } from "./inputs.js";
import { getScenarioKind } from "./problem.js";

const VARIES_TEXT = "varies";
const TRAINING_COLUMNS = [
  ["Network", "network"],
  ["Base epochs", "training.base.epochs"],
  ["Epochs per task", "training.incremental.epochs"],
];

/** Show each empty input's resolved value as its placeholder, except in arms and conditions that a grid expands. */
export function showDefaults(form, draft, { spec, added = spec.arms }) {
  const resolved = {
    ...spec,
    class_orders: spec.stopping ?? spec.class_orders,
    arms: spec.arms.slice(spec.arms.length - added.length),
  };
  const isUnexpanded = (listField) =>
    resolved[listField].length === draft.getValue(listField)?.length &&
    resolved[listField].every(({ levels }) => !Object.keys(levels).length);

  /** The resolved top level has the first condition's values, so an inherited field is read from every condition. */
  function getSections(field) {
    if (["arms", "conditions"].includes(field)) return isUnexpanded(field) ? [resolved] : [];
    return field !== "name" && field in (spec.conditions[0] ?? {}) ? spec.conditions : [resolved];
  }

  for (const control of form.querySelectorAll("[data-default]:enabled")) {
    const path = control.dataset.field;
    const [field] = path.split(".");
    const formatDefault = (value) => {
      if (value === undefined) return "";
      if (/(^|\.)scenario$/.test(path)) return getScenarioKind(value) ?? "class";
      if (Array.isArray(value) && path === field) return formatValue(value.length);
      return formatValue(getComponentKind(value) ?? (control.options ? "none" : ""));
    };
    const texts = new Set(getSections(field).map((section) => formatDefault(getValueAtPath(section, path))));
    const [text = ""] = texts.size > 1 ? [VARIES_TEXT] : texts;
    if (control.options) control.options[0].text = control.value || !text ? "Default" : `(${text})`;
    else control.placeholder = text;
  }
}

const formatTrainingCells = (recipe) =>
  TRAINING_COLUMNS.map(([, path]) => {
    const value = getValueAtPath(recipe, path);
    return recipe.search?.[path] ? "searched" : formatValue(value.name ?? getComponentKind(value));
  });

/** Return a row for each group of a condition's arms that have the same network and epochs. */
function renderTrainingTable(spec) {
  const groups = [...Map.groupBy(spec.arms, (arm) => `${arm.condition} ${formatTrainingCells(arm)}`).values()];
  if (groups.length === 1 && `${formatTrainingCells(groups[0][0])}` === `${formatTrainingCells(spec)}`) return null;
  const createNameColumn = (title, getText) => ({
    title,
    cell: (arms) => h("span", getText(arms)),
    className: "name",
  });
  return renderTable("Resolved training", groups, [
    spec.conditions.length > 0 && createNameColumn("Condition", ([arm]) => arm.condition),
    groups.length !== spec.conditions.length &&
      createNameColumn("Arms", (arms) => arms.map(({ name }) => name).join(", ")),
    ...TRAINING_COLUMNS.map(([title], index) => ({ title, cell: ([arm]) => formatTrainingCells(arm)[index] })),
  ]);
}

export const renderTrainingTableContainer = () => h(".stack.resolved-training");

/** Show the table of the resolved `spec` if the inputs' placeholders do not hold for every arm, or clear it. */
export function showTrainingTable(form, spec) {
  const container = form.querySelector(".resolved-training");
  if (container) replaceContent(container, spec && renderTrainingTable(spec));
}
