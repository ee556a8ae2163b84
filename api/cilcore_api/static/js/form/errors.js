// Shows validation errors beside their fields and in one summary.

import { h } from "../dom.js";
import { renderInlineCode, renderNotice } from "../ui/states.js";

/** Return the innermost input or input group that contains `field`. The fallback is the text editor. */
function findControl(controls, field) {
  const containsField = ({ dataset }) => dataset.field && `${field}.`.startsWith(`${dataset.field}.`);
  const isInsideField = ({ dataset }) => field && dataset.field.startsWith(`${field}.`);
  return (
    controls.findLast(containsField) ?? controls.find(isInsideField) ?? controls.find(({ dataset }) => !dataset.field)
  );
}

/** Return `["Arm 1", "Corrector"]` for `arms.0.corrector`. A subpath without an input keeps its dotted name. */
function getFieldLabels(errorControl, field) {
  const controlPath = errorControl?.dataset.field ?? "";
  const groupLabel = (errorControl?.closest("[role=group]") ?? (controlPath && errorControl.closest("section")))
    ?.ariaLabel;
  const subpath = controlPath ? field.slice(controlPath.length + 1) : field.replace(/^body$/, "");
  return [groupLabel, errorControl?.labels?.[0]?.textContent, subpath].filter(Boolean);
}

/** Replace the error marks in `form` with `fieldErrors`, and return a notice that links to each. */
export function showFieldErrors(form, fieldErrors) {
  const controls = [...form.querySelectorAll("[data-field]")];
  controls.forEach((control) => ["aria-invalid", "aria-description"].forEach((name) => control.removeAttribute(name)));
  form.querySelectorAll(".field-error").forEach((element) => element.remove());

  function markField({ field, message }) {
    const errorControl = findControl(controls, field);
    const labels = getFieldLabels(errorControl, field);
    if (!errorControl)
      return h(
        "p",
        labels.map((label) => `${label}: `),
        renderInlineCode(message),
      );
    errorControl.setAttribute("aria-invalid", true);
    errorControl.setAttribute("aria-description", message);
    errorControl.closest("details")?.setAttribute("open", "");
    (errorControl.closest(".field") ?? errorControl).after(
      h("p.field-error.small", labels.length > 0 && `${labels.at(-1)}: `, renderInlineCode(message)),
    );
    const onclick = () => (errorControl.querySelector("input, button") ?? errorControl).focus();
    return h(
      "p",
      h("button.link", { type: "button", onclick }, labels.join(", ") || "The text"),
      ": ",
      renderInlineCode(message),
    );
  }

  return fieldErrors.length > 0 && renderNotice("error", fieldErrors.map(markField));
}
