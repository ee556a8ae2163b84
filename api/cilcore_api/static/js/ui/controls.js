// Form controls, menus and dialogs.

import { addListener, h, replaceContent } from "../dom.js";
import { renderErrorMessage, renderNotice, showToast } from "./states.js";

let fieldCount = 0;

export function renderField(label, control) {
  control.id ||= `field-${++fieldCount}`;
  return h(".field", h("label", { htmlFor: control.id }, label), control);
}

/** Render an `<option>` per choice, which is a string or `[value, label]`. */
export const renderOptions = (choices) =>
  choices
    .map((choice) => (Array.isArray(choice) ? choice : [choice, choice]))
    .map(([value, label]) => h("option", { value }, label));

/** Render a `<select>` bound to the query parameter `name`. Every change also applies `extraChanges`. */
export function renderQuerySelect(view, name, label, choices, { defaultValue = "", extraChanges = {} } = {}) {
  const onchange = () =>
    view.updateQuery({ ...extraChanges, [name]: select.value === defaultValue ? null : select.value });
  const select = h("select", { onchange, "data-key": name }, renderOptions(choices));
  view.subscribe(() => {
    const value = view.query[name] ?? defaultValue;
    if (![...select.options].some((option) => option.value === value)) select.append(...renderOptions([value]));
    select.value = value;
  });
  return renderField(label, select);
}

/** Run `action` unless `button` is already busy, and pass its error to `onError`. */
export async function runWithBusyState(
  button,
  action,
  onError = (error) => showToast(renderErrorMessage(error), "error"),
) {
  if (button.ariaBusy === "true") return;
  button.ariaBusy = true;
  await Promise.resolve().then(action).catch(onError);
  button.ariaBusy = false;
}

export function renderActionButton(label, action, selector = "button") {
  const button = h(
    selector,
    { type: "button", "data-key": label, onclick: () => runWithBusyState(button, action) },
    label,
  );
  return button;
}

export function renderMenu(view, label, items) {
  const summary = h("summary.button", label);
  const details = h("details.menu", summary, h(".menu-items", items));
  const closeIfOutside = ({ target }) => details.contains(target) || (details.open = false);
  addListener(document, "click", view.signal, closeIfOutside);
  addListener(document, "focusin", view.signal, closeIfOutside);
  details.onkeydown = ({ key }) => {
    if (key !== "Escape") return;
    details.open = false;
    summary.focus();
  };
  return details;
}

/**
 * Open a modal dialog. With `confirmLabel`, add and return a button that calls `onConfirm`. The dialog stays open if
 * `onConfirm` rejects.
 */
export function openDialog(view, { title, body, confirmLabel, isDestructive = false, onConfirm }) {
  const errorContainer = h("div");
  const button = confirmLabel && h(isDestructive ? "button.danger" : "button.primary", confirmLabel);
  const onsubmit = (event) => {
    event.preventDefault();
    if (button)
      runWithBusyState(
        button,
        () => onConfirm().then(() => dialog.close()),
        (error) => replaceContent(errorContainer, renderNotice("error", renderErrorMessage(error))),
      );
  };
  const footer = h("footer.row", h("button", { type: "button", onclick: () => dialog.close() }, "Close"), button);
  const form = h("form.stack", { onsubmit }, h("h2", title), body, errorContainer, footer);
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, form);
  addListener(view.signal, "abort", undefined, () => dialog.close());
  document.body.appendChild(dialog).showModal();
  return button;
}

export const renderDisclosure = (label, ...content) =>
  h("details.disclosure", { "data-key": label }, h("summary", { "data-key": `${label} opener` }, label), content);

/** Render `[label, value]` pairs as a `<dl>`, omitting pairs with a falsy value. */
export const renderDescriptionList = (pairs, selector = "dl.description-list") =>
  h(
    selector,
    pairs.filter((pair) => pair?.[1]).map(([label, value]) => h("div", h("dt", label), h("dd", value))),
  );
