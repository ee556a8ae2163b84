// Inputs bound to fields of a draft. An empty input leaves its field at the default.

import { h, replaceContent } from "../dom.js";
import { renderField, renderOptions } from "../ui/controls.js";
import { InputParseError } from "./draft.js";
import { disableOverriddenInputs } from "./overrides.js";

/** Parse `text` as JSON or a number. Any other text is returned unchanged, and the API validates it. */
export function parseValue(text) {
  try {
    return JSON.parse(text);
  } catch {
    return Number.isFinite(Number(text)) ? Number(text) : text;
  }
}

export const getComponentKind = (component) => component?.kind ?? component;
export const formatInputValue = (value) =>
  typeof value === "string" ? value : (JSON.stringify(value) ?? "").replace(/(?<=[\d\]]),(?=[\d[])/g, ", ");

/** Parse a comma-separated list: `5, 10, 20`, `herding, random`, or JSON values. */
export function parseList(text, field) {
  const [thousands] = (!/[[{]/.test(text) && text.match(/\d+(,\d{3})+(?!\d)/)) || [];
  const formatHint = () =>
    `write ${thousands.replaceAll(",", "")} for one number, or a space after each comma of a list`;
  if (thousands) throw new InputParseError(formatHint(), field);
  const parsed = parseValue(text.startsWith("[") ? text : `[${text}]`);
  if (Array.isArray(parsed)) return parsed;
  return text
    .split(",")
    .map((part) => part.trim())
    .filter(Boolean)
    .map(parseValue);
}

/** Parse one value (`5`) or a list (`3, 7, 9`). */
export const parseValueOrList = (text) => (text.includes(",") ? parseList(text) : parseValue(text));

/** Format a list of several numbers as it is typed, without brackets. */
const formatValueOrList = (value) =>
  Array.isArray(value) && value.length > 1 && value.every(Number.isFinite) ? value.join(", ") : formatInputValue(value);

const getBindingAttributes = (path) => ({ "data-field": path, "data-key": path, "data-default": "" });

export function renderTextInput(draft, path, label, { parse = parseValue, onChange = () => {}, ...properties } = {}) {
  const oninput = ({ target }) => {
    draft.setRawValue(path, target.value, (text) => (text.trim() ? parse(text.trim()) : undefined));
    onChange();
  };
  const formatValue = parse === parseValueOrList ? formatValueOrList : formatInputValue;
  const value = draft.unparsedInputs[path]?.rawValue ?? formatValue(draft.getValue(path));
  return renderField(
    label,
    h("input", { value, oninput, autocomplete: "off", ...getBindingAttributes(path), ...properties }),
  );
}

/**
 * Render a select. What was entered under a choice, such as a component's options, returns with that choice.
 * `getChoice()` returns the current choice, and `createValue(choice)` the field's value for a new one.
 */
export function renderSelect(draft, path, label, choices, { parse = String, onChange = () => {}, ...overrides } = {}) {
  const nullChoice = choices.includes("none") ? "none" : "";
  const {
    getChoice = () =>
      draft.getValue(path) === null ? nullChoice : formatInputValue(getComponentKind(draft.getValue(path))),
    createValue = (choice) => (choice ? parse(choice) : undefined),
  } = overrides;
  const value = getChoice();
  const isInChoices = !value || choices.some((choice) => [choice].flat()[0] === value);
  const onchange = ({ target }) => {
    draft.switchChoice(path, getChoice(), target.value, createValue(target.value));
    onChange();
  };
  const options = renderOptions([["", "Default"], ...choices, ...(isInChoices ? [] : [value])]);
  return renderField(label, h("select", { value, onchange, ...getBindingAttributes(path) }, options));
}

/** Render a checkbox that sets the field to `value`. What was entered in either state returns with that state. */
export function renderCheckbox(draft, path, label, value, checked = draft.getValue(path) === value) {
  const onchange = () => {
    draft.switchChoice(path, checked, !checked, checked ? undefined : value);
    draft.rebuildInputs();
  };
  return h("label.check.small", h("input", { type: "checkbox", checked, onchange, "data-key": `${path} tick` }), label);
}

/** Render `renderInputs(itemPath)` for each item of the list at `path`. Those inputs cover `editedFields`. */
export function renderListEditor(draft, path, { itemLabel, addLabel, editedFields, renderInputs }) {
  const editor = h(".stack", { "data-field": path });
  const getItems = () => (Array.isArray(draft.getValue(path)) ? draft.getValue(path) : []);

  function rerenderItems(focusKey) {
    render().querySelector(`[data-key="${focusKey}"]`).focus();
    disableOverriddenInputs(editor, draft);
  }

  function renderItem(item, index) {
    const label = `${itemLabel} ${index + 1}`;
    const itemPath = `${path}.${index}`;
    const otherFields = Object.keys(item ?? {}).filter((name) => !editedFields.includes(name));
    const onclick = () => {
      draft.removeItem(path, index);
      rerenderItems(addLabel);
    };
    return h(
      ".repeated",
      { role: "group", "aria-label": label, "data-field": itemPath },
      h(
        ".stack",
        renderInputs(itemPath),
        otherFields.length > 0 && h("p.muted.small", `Also sets ${otherFields.join(", ")}.`),
      ),
      h("button.quiet", { type: "button", onclick, "aria-label": `Remove ${label.toLowerCase()}` }, "×"),
    );
  }

  // Setting only the new item retains the unparsed inputs of the others.
  function addItem() {
    const itemPath = `${path}.${getItems().length}`;
    draft.setValue(...(getItems().length ? [itemPath, {}] : [path, [{}]]));
    rerenderItems(`${itemPath}.name`);
  }

  const renderAddButton = () =>
    h("div", h("button", { type: "button", onclick: addItem, "data-key": addLabel }, addLabel));
  const render = () => replaceContent(editor, getItems().map(renderItem), renderAddButton());
  return render();
}

/** Return the names of the /v1/methods entries with `role`. */
export const getNamesForRole = (methods, role) =>
  methods.filter((method) => method.role === role).map(({ name }) => name);
