// New-experiment page: the form and its live plan.

import { createIdempotencyHeader, getExperimentPath, postJson } from "../api.js";
import { addListener, h, replaceContent } from "../dom.js";
import { renderActionButton, runWithBusyState } from "../ui/controls.js";
import { renderCard } from "../ui/panel.js";
import { renderEmptyState, renderSkeleton } from "../ui/states.js";
import { navigateTo } from "../view.js";
import { loadChangedDatasets, pinOriginalDatasets, renderDatasetNotices } from "./clone.js";
import { SpecDraft } from "./draft.js";
import { loadMethods } from "./methods.js";
import { watchPlan } from "./plan.js";
import { openDraft } from "./saved-draft.js";
import { removeExampleValues, renderFormSections } from "./sections.js";
import { createTextEditor } from "./text.js";

/** Default arms, which make a new form a small, valid study. */
const EXAMPLE_ARMS = [{ name: "baseline" }, { selector: "herding" }];

export async function renderFormPage(view) {
  view.setTitle("New experiment");
  if (!view.access.can_write)
    return h(
      ".card",
      renderEmptyState("This token is read-only", "Sign out, and sign in with the full token to submit."),
    );
  const loadItems = async (resource) => (await view.loadCached(`/${resource}`, { limit: 1000 })).items;
  const [methods, presets, datasets, weights] = await Promise.all([
    loadMethods(view),
    ...["presets", "datasets", "weights"].map(loadItems),
  ]);
  const catalog = { methods, presets, datasets, weights };
  const changedDatasets = await loadChangedDatasets(view);

  const { draft, notice, clearSavedDraft, resetForm } = await openDraft(view, () =>
    createInitialDraft(view, catalog, changedDatasets),
  );
  addListener(draft, "change", view.signal, () => removeExampleArms(draft));

  const inputs = h(".contents", renderFormSections(draft, catalog));
  const editor = createTextEditor(view, draft);
  addListener(draft, "replace", view.signal, () => replaceContent(inputs, renderFormSections(draft, catalog)));
  const form = h(".stack", inputs, editor.card);
  return [
    h(
      ".heading",
      h("h1", view.query.clone ? "Clone an experiment" : "New experiment"),
      renderActionButton("Start again", resetForm),
    ),
    notice,
    h(".form", form, renderPlanCard(view, draft, form, editor, clearSavedDraft, changedDatasets)),
  ];
}

async function createInitialDraft(view, catalog, changedDatasets) {
  const { clone, preset, dataset } = view.query;
  if (!clone) {
    const spec = { preset, dataset: dataset ?? "digits", arms: EXAMPLE_ARMS, class_orders: 5 };
    const draft = new SpecDraft({ spec, examplePaths: dataset ? ["class_orders"] : ["class_orders", "dataset"] });
    removeExampleValues(draft, catalog);
    return draft;
  }
  const [{ spec }, { name }] = await Promise.all(
    [getExperimentPath(clone, "written"), getExperimentPath(clone)].map((path) => view.loadCached(path)),
  );
  const draft = new SpecDraft({ spec: { ...spec, name: `${[...name].slice(0, 190).join("")} (copy)` } });
  pinOriginalDatasets(draft, changedDatasets);
  return draft;
}

/** Remove the example arms if they are unchanged and the grid has a `selector` or `method` axis. */
function removeExampleArms(draft) {
  const areUnchanged = JSON.stringify(draft.getValue("arms")) === JSON.stringify(EXAMPLE_ARMS);
  if (!areUnchanged || !["selector", "method"].some((axis) => draft.getValue(`grid.${axis}`)?.length)) return;
  draft.setValue("arms", undefined);
  draft.rebuildInputs();
}

function renderPlanCard(view, draft, form, editor, clearSavedDraft, changedDatasets) {
  const planContainer = h(".stack", { "aria-live": "polite" }, renderSkeleton());
  const freshCheckbox = h("input", { type: "checkbox", onchange: () => draft.rebuildInputs() });
  const button = h("button.primary", { onclick: () => runWithBusyState(button, submitSpec, showError) }, "Submit");
  const postSpec = (path, options) =>
    postJson(path, draft.spec, { query: { fresh: freshCheckbox.checked }, ...options });
  const load = (signal) => postSpec("/plan", { signal });
  const renderNotices = (plan) => renderDatasetNotices(draft, changedDatasets, plan);
  const showError = watchPlan(view, draft, {
    form,
    planContainer,
    button,
    load,
    prepare: editor.synchronizeText,
    renderNotices,
  });

  // One idempotency key per revision of the spec, so that resubmitting after a lost response creates no duplicate.
  let headers = createIdempotencyHeader();
  addListener(draft, "change", view.signal, () => (headers = createIdempotencyHeader()));

  async function submitSpec() {
    await editor.synchronizeText(view.signal);
    if (draft.parseErrors.length) return;
    const { id } = await postSpec("/experiments", { headers });
    clearSavedDraft();
    navigateTo(getExperimentPath(id));
  }

  const freshLabel = h("label.check.small", freshCheckbox, "Train afresh, reusing nothing");
  return h("aside", renderCard({ title: "Plan" }, planContainer, freshLabel, button));
}
