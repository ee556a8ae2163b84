// Editor with a row of inputs per axis of a grid or a search space.

import { h } from "../dom.js";
import { renderField } from "../ui/controls.js";
import { InputParseError, isSection } from "./draft.js";
import { formatInputValue, parseList, parseValue } from "./inputs.js";

export const SUGGESTED_AXES = [
  "selector",
  "corrector",
  "loss",
  "method",
  "replay",
  "rebalance",
  "generator.lr",
  "generator.iterations",
  "memory.per_class",
  "noise.variance",
  "training.incremental.lr",
];
const RANGE_PATTERN = /^(\S+)\s+to\s+([^\s,]+)((?:,?\s+(?:log|whole))*)$/;
const RANGE_FLAGS = ["log", "whole"];
const isRange = (values) => isSection(values) && "low" in values;

export function formatAxisValues(values) {
  if (isRange(values))
    return [`${values.low} to ${values.high}`, ...RANGE_FLAGS.filter((flag) => values[flag])].join(", ");
  const list = [values].flat();
  if (list.some(Array.isArray)) return formatInputValue(list);
  return list
    .map(list.some((value) => typeof value === "object") ? (value) => JSON.stringify(value) : formatInputValue)
    .join(", ");
}

function parseAxisValues(text, field) {
  const [, low, high, flagText] = text.match(RANGE_PATTERN) ?? [];
  if (!low) return parseList(text, field);
  const flags = RANGE_FLAGS.filter((flag) => flagText.includes(flag)).map((flag) => [flag, true]);
  return { low: parseValue(low), high: parseValue(high), ...Object.fromEntries(flags) };
}

const convertAxesToRows = (axes, prefix = "") =>
  Object.entries(isSection(axes) ? axes : {}).flatMap(([name, values]) =>
    isSection(values) && !isRange(values)
      ? convertAxesToRows(values, `${prefix}${name}.`)
      : [[prefix + name, formatAxisValues(values)]],
  );

function parseAxisRows(rows, path) {
  const axes = new Map();
  rows.forEach(([name, values], index) => {
    const rowPath = `${path} ${index}`;
    if (values && !name) throw new InputParseError("name the field that takes these values", rowPath);
    if (axes.has(name)) throw new InputParseError(`${name} has a row already; put all its values there`, rowPath);
    if (name) axes.set(name, parseAxisValues(values, rowPath));
  });
  return Object.fromEntries(axes);
}

/** `addLabel` labels the button that adds a row. `examples` are the placeholders: `[field, values]`. */
export function renderAxesEditor(draft, path, addLabel, examples = ["memory.per_class", "5, 10, 20"]) {
  const rows = h(".stack");
  const getRowInputs = (row) => [...row.querySelectorAll("input")];

  /** Set `data-field` on each row's inputs: API errors name the axis, and parse errors name the row index. */
  function updateRowPaths() {
    [...rows.children].forEach((row, index) => {
      const [name, values] = getRowInputs(row);
      Object.assign(name.dataset, { field: `${path} ${index}`, key: `${path} ${index}` });
      Object.assign(values.dataset, { field: `${path}.${name.value.trim()}`, key: `${path} ${index} values` });
    });
  }

  function updateDraft() {
    updateRowPaths();
    const rawRows = [...rows.children].map((row) => getRowInputs(row).map(({ value }) => value.trim()));
    draft.setRawValue(path, rawRows, () => parseAxisRows(rawRows, path));
  }

  function addRow([axis, values] = ["", ""]) {
    const name = h("input", { value: axis, list: "axes", placeholder: examples[0], oninput: updateDraft });
    const levels = h("input", { value: values, placeholder: examples[1], oninput: updateDraft });
    const onclick = () => {
      row.remove();
      addButton.focus();
      updateDraft();
    };
    const removeButton = h("button.quiet", { type: "button", onclick, "aria-label": "Remove this row" }, "×");
    const row = rows.appendChild(
      h(".repeated", h(".fields.pair", renderField("Field", name), renderField("Values", levels)), removeButton),
    );
    updateRowPaths();
    return name;
  }

  const addButton = h("button", { type: "button", onclick: () => addRow().focus() }, addLabel);
  (draft.unparsedInputs[path]?.rawValue ?? convertAxesToRows(draft.getValue(path))).forEach((row) => addRow(row));
  return h(".stack", { "data-field": path }, rows, h("div", addButton));
}
