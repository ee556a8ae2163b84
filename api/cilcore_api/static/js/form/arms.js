// Editor with a group of inputs per arm.

import { h } from "../dom.js";
import { formatTitle } from "../format.js";
import { renderDisclosure, renderOptions } from "../ui/controls.js";
import { renderAxesEditor, SUGGESTED_AXES } from "./axes.js";
import { getNamesForRole, renderCheckbox, renderListEditor, renderSelect, renderTextInput } from "./inputs.js";

/** Component roles of an arm, in the order in which a task uses them. */
const ROLES = ["method", "selector", "replay", "generator", "loss", "rebalance", "corrector"];
const ADVANCED_FIELDS = ["bound", "grid", "search"];

function renderAdvancedInputs(draft, path) {
  const searchPath = `${path}.search`;
  const disclosure = renderDisclosure(
    "Bound, own grid and search",
    h(
      ".stack",
      renderCheckbox(draft, `${path}.bound`, "A bound: shown, but not ranked or tested", true),
      renderAxesEditor(draft, `${path}.grid`, "Vary a field of this arm", ["loss.weight", "1, 2"]),
      renderCheckbox(draft, searchPath, "Search its method's default ranges", "default"),
      draft.getValue(searchPath) !== "default" &&
        renderAxesEditor(draft, searchPath, "Search a field", ["training.incremental.lr", "1e-4 to 0.1, log"]),
    ),
  );
  disclosure.dataset.key = `${path} extras`;
  disclosure.open = ADVANCED_FIELDS.some(
    (name) => draft.getValue(`${path}.${name}`) || draft.unparsedInputs[`${path}.${name}`],
  );
  return disclosure;
}

export function renderArmsEditor(draft, methods) {
  const renderInputs = (path) => [
    h(
      ".fields",
      renderTextInput(draft, `${path}.name`, "Name", { parse: String }),
      ROLES.map((role) => renderSelect(draft, `${path}.${role}`, formatTitle(role), getNamesForRole(methods, role))),
    ),
    renderAdvancedInputs(draft, path),
  ];
  const editedFields = ["name", ...ROLES, ...ADVANCED_FIELDS];
  return [
    renderListEditor(draft, "arms", { itemLabel: "Arm", addLabel: "Add an arm", editedFields, renderInputs }),
    h("datalist", { id: "axes" }, renderOptions(SUGGESTED_AXES)),
  ];
}
