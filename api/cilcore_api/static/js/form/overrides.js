// Disables each input whose field a grid overrides at every level, because its value would have no effect.

import { h } from "../dom.js";
import { getValueAtPath, isSection } from "./draft.js";

const OVERRIDDEN_TEXT = "Set by the grid";

/** Return `[dotted axis, levels]` for each axis of `grid`, whose axes may be nested or dotted. */
const listAxes = (grid, prefix = "") =>
  Object.entries(isSection(grid) ? grid : {}).flatMap(([name, levels]) =>
    Array.isArray(levels) ? [[prefix + name, levels]] : listAxes(levels, `${prefix}${name}.`),
  );

/** A level replaces all of `memory`. A level with only a component's options does not set its kind. */
function isFieldSetByLevel(axis, level, field) {
  const layer = axis.split(".").reduceRight((value, name) => ({ [name]: value }), level);
  const value = getValueAtPath(layer, field);
  if (field.startsWith("memory.")) return "memory" in layer;
  return isSection(value) ? "kind" in value : value !== undefined;
}

/** The top-level grid overrides the top level, the conditions and the arms. An arm's grid overrides that arm. */
function isOverridden(draft, path) {
  const [, item, field] = path.match(/^((?:arms|conditions)\.\d+\.)?(.*)$/);
  const axes = [draft.getValue("grid"), item && draft.getValue(`${item}grid`)].flatMap((grid) => listAxes(grid));
  return axes.some(
    ([axis, levels]) => levels.length > 0 && levels.every((level) => isFieldSetByLevel(axis, level, field)),
  );
}

/** A value entered before its axis was added stays in the spec, with a plan warning, until this button clears it. */
function renderClearButton(draft, control) {
  const onclick = () => {
    draft.setValue(control.dataset.field, undefined);
    draft.rebuildInputs();
  };
  const label = `Clear the overridden ${control.previousElementSibling.textContent.toLowerCase()}`;
  return h("button.link.small.clear", { type: "button", onclick, "aria-label": label }, "Clear");
}

export function disableOverriddenInputs(container, draft) {
  container.querySelectorAll("button.clear").forEach((button) => button.remove());
  for (const control of container.querySelectorAll("[data-default]")) {
    const isDisabled = isOverridden(draft, control.dataset.field);
    if (isDisabled && control.value) control.after(renderClearButton(draft, control));
    if (control.disabled === isDisabled) continue;
    control.disabled = isDisabled;
    control.title = isDisabled ? OVERRIDDEN_TEXT : "";
    if (control.options) control.options[0].text = control.title || "Default";
    else control.placeholder = control.title;
  }
}
