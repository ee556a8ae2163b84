// Form inputs for the common spec fields. The text editor covers all others.

import { h } from "../dom.js";
import { renderDisclosure } from "../ui/controls.js";
import { renderCard } from "../ui/panel.js";
import { renderArmsEditor } from "./arms.js";
import { renderAxesEditor } from "./axes.js";
import { renderComponentInputs, renderMetricCheckboxes } from "./components.js";
import { isSection } from "./draft.js";
import {
  getComponentKind,
  parseValueOrList,
  renderCheckbox,
  renderListEditor,
  renderSelect,
  renderTextInput,
} from "./inputs.js";
import { renderDatasetSelect, renderMemoryInputs, renderScenarioInputs } from "./problem.js";
import { renderTrainingTableContainer } from "./resolved.js";

/** The field that sets the strength of each noise kind. */
const STRENGTH_FIELD_BY_NOISE = {
  none: null,
  gaussian: "variance",
  speckle: "variance",
  salt_pepper: "amount",
  blur: "sigma",
  poisson: null,
};

const LABEL_BY_TRAINING_FIELD = {
  batch_size: "Batch size",
  "base.lr": "Base learning rate",
  "incremental.lr": "Learning rate per task",
  "base.warmup_epochs": "Base warm-up",
  "incremental.warmup_epochs": "Warm-up per task",
  max_grad_norm: "Gradient norm limit",
};

const findPreset = (draft, { presets }) => presets.find(({ name }) => name === draft.getValue("preset"));

/** Let the preset replace the example's values. The user's values are retained. */
export function removeExampleValues(draft, catalog) {
  const presetSpec = findPreset(draft, catalog)?.spec ?? {};
  draft.examplePaths.filter((path) => path in presetSpec).forEach((path) => draft.setValue(path, undefined));
}

function renderStudyCard(draft, catalog) {
  const preset = findPreset(draft, catalog);
  const onChange = () => {
    removeExampleValues(draft, catalog);
    draft.rebuildInputs();
  };
  const presetNames = catalog.presets.map(({ name }) => name);
  return renderCard(
    { title: "Study", hint: "A blank field takes the preset's value, or a default that suits the dataset." },
    h(
      ".fields",
      renderTextInput(draft, "name", "Name", { parse: String }),
      renderSelect(draft, "preset", "Preset", presetNames, { onChange }),
      renderDatasetSelect(draft, "", catalog),
    ),
    renderTextInput(draft, "description", "Description", { parse: String }),
    preset && h("p.muted.small", preset.description),
  );
}

function renderConditionsCard(draft, catalog) {
  const renderInputs = (path) =>
    h(
      ".fields",
      renderTextInput(draft, `${path}.name`, "Name", { parse: String }),
      renderDatasetSelect(draft, `${path}.`, catalog),
      renderScenarioInputs(draft, `${path}.`, catalog, findPreset(draft, catalog)?.spec),
      renderMemoryInputs(draft, `${path}.`),
    );
  const editedFields = ["name", "dataset", "scenario", "memory"];
  return renderCard(
    { title: "Conditions", hint: "Every arm runs on each of these problems, and is compared within it." },
    renderListEditor(draft, "conditions", {
      itemLabel: "Condition",
      addLabel: "Add a condition",
      editedFields,
      renderInputs,
    }),
  );
}

function renderTrainingDisclosure(draft, catalog) {
  const inputs = [
    Object.entries(LABEL_BY_TRAINING_FIELD).map(([field, label]) => renderTextInput(draft, `training.${field}`, label)),
    renderComponentInputs(draft, "training.optimizer", "optimizer", catalog),
    renderComponentInputs(draft, "training.augment", "augmentation", catalog),
  ];
  const disclosure = renderDisclosure("More training settings", h(".fields.even", inputs));
  disclosure.open = [...disclosure.querySelectorAll("[data-field]")].some(({ value }) => value);
  return disclosure;
}

function renderProtocolCard(draft, catalog) {
  const presetSpec = findPreset(draft, catalog)?.spec;
  const strengthField = STRENGTH_FIELD_BY_NOISE[getComponentKind(draft.getValue("noise"))];
  const onChange = () => draft.rebuildInputs();
  return renderCard(
    { title: "Protocol", hint: "What all arms and conditions start from." },
    h(".fields.even", renderScenarioInputs(draft, "", catalog, presetSpec)),
    h(
      ".fields.even",
      renderMemoryInputs(draft, ""),
      renderSelect(draft, "noise", "Noise", Object.keys(STRENGTH_FIELD_BY_NOISE), { onChange }),
      strengthField && renderTextInput(draft, `noise.${strengthField}`, `Noise ${strengthField}`),
    ),
    h(
      ".fields.even",
      renderComponentInputs(draft, "network", "network", catalog),
      renderTextInput(draft, "training.base.epochs", "Base epochs"),
      renderTextInput(draft, "training.incremental.epochs", "Epochs per task"),
      renderSelect(draft, "keep", "Weights to keep", ["all", "final", "none"]),
    ),
    renderTrainingTableContainer(),
    renderTrainingDisclosure(draft, catalog),
    renderMetricCheckboxes(draft, catalog, presetSpec?.metrics),
  );
}

function renderRepeatsCard(draft) {
  const hasStoppingRule = isSection(draft.getValue("class_orders"));
  const classOrderInputs = hasStoppingRule
    ? [
        renderTextInput(draft, "class_orders.max", "Most class orders"),
        renderTextInput(draft, "class_orders.margin", "Equal within"),
        renderTextInput(draft, "class_orders.reference", "Reference arm", { parse: String }),
      ]
    : renderTextInput(draft, "class_orders", "Class orders", { parse: parseValueOrList });
  return renderCard(
    {
      title: "Repeats",
      hint: "Class orders and seeds are a count, or a list such as 3, 7, 9. A domain scenario orders its domains instead.",
    },
    renderCheckbox(
      draft,
      "class_orders",
      "Add class orders until the verdict is settled",
      { until: "settled" },
      hasStoppingRule,
    ),
    h(
      ".fields.even",
      classOrderInputs,
      renderTextInput(draft, "seeds", "Seeds", { parse: parseValueOrList }),
      renderTextInput(draft, "tuning.trials", "Trials of each search"),
    ),
  );
}

export const renderFormSections = (draft, catalog) => [
  renderStudyCard(draft, catalog),
  renderCard(
    {
      title: "Arms",
      hint: "A method is a named bundle of the other choices. Only the replays mix, gens and dgr use a generator.",
    },
    renderArmsEditor(draft, catalog.methods),
  ),
  renderCard(
    { title: "Grid", hint: "Every arm runs at every combination of these values. Any field can be an axis." },
    renderAxesEditor(draft, "grid", "Add an axis"),
  ),
  renderConditionsCard(draft, catalog),
  renderProtocolCard(draft, catalog),
  renderRepeatsCard(draft),
];
