// Inputs for components. The inputs of their options are built from the JSON Schemas of /v1/methods.

import { h } from "../dom.js";
import { formatTitle, replaceUnderscores } from "../format.js";
import {
  getComponentKind,
  getNamesForRole,
  parseValue,
  parseValueOrList,
  renderSelect,
  renderTextInput,
} from "./inputs.js";

export const getOptionSchemas = ({ methods }, role, kind) =>
  methods.find((method) => method.role === role && method.name === kind)?.options.properties ?? {};

/** Return the values of an option that has a fixed set of them, and otherwise undefined. */
function getOptionChoices(name, schema, kind, { weights }) {
  if (kind === "timm" && name === "weights") return weights.map((file) => file.name);
  if (schema.type === "boolean") return ["true", "false"];
  return schema.enum?.map(String);
}

/** Render an input for each option of the component at `path`, if the draft names its kind. */
export function renderOptionInputs(draft, path, label, role, catalog) {
  const kind = getComponentKind(draft.getValue(path));
  return Object.entries(getOptionSchemas(catalog, role, kind)).map(([name, schema]) => {
    const inputArguments = [draft, `${path}.${name}`, `${label} ${replaceUnderscores(name)}`];
    const choices = getOptionChoices(name, schema, kind, catalog);
    const isText = schema.type === "string" || name === "weights";
    if (choices) return renderSelect(...inputArguments, choices, { parse: isText ? String : parseValue });
    return renderTextInput(...inputArguments, { parse: isText ? String : parseValueOrList });
  });
}

export const renderComponentInputs = (draft, path, role, catalog) => [
  renderSelect(draft, path, formatTitle(role), getNamesForRole(catalog.methods, role), {
    onChange: () => draft.rebuildInputs(),
  }),
  renderOptionInputs(draft, path, formatTitle(role), role, catalog),
];

/** Render a checkbox for each metric. A spec's list replaces its preset's, so the first edit copies that list. */
export function renderMetricCheckboxes(draft, { methods }, presetMetrics = []) {
  const getMetrics = () => [draft.getValue("metrics") ?? presetMetrics].flat();
  const renderMetric = ({ name, summary }) => {
    const onchange = ({ target }) => {
      const otherMetrics = getMetrics().filter((metric) => getComponentKind(metric) !== name);
      const metrics = target.checked ? [...otherMetrics, name] : otherMetrics;
      draft.setValue("metrics", metrics.length || presetMetrics.length ? metrics : undefined);
    };
    const checked = getMetrics().map(getComponentKind).includes(name);
    const checkbox = h("input", { type: "checkbox", checked, onchange });
    return h("label.check.small", { title: summary }, checkbox, formatTitle(name));
  };
  return h(
    "fieldset.checks",
    { "data-field": "metrics" },
    h("legend", "Additional metrics"),
    methods.filter(({ role }) => role === "metric").map(renderMetric),
  );
}
