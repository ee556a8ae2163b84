// Dialog that adds class orders, seeds or arms to an experiment, with a preview of the cost.

import { getExperimentPath, postJson } from "../api.js";
import { addListener, h, replaceContent } from "../dom.js";
import { renderArmsEditor } from "../form/arms.js";
import { SpecDraft } from "../form/draft.js";
import { parseValueOrList, renderTextInput } from "../form/inputs.js";
import { loadMethods } from "../form/methods.js";
import { watchPlan } from "../form/plan.js";
import { openDialog } from "../ui/controls.js";
import { renderNotice } from "../ui/states.js";

export async function openExtendDialog(view, { id, spec, runs }) {
  const methods = await loadMethods(view);
  const draft = new SpecDraft({ spec: {} });
  const renderRepeatInput = (path, label) =>
    renderTextInput(draft, path, `${label} in all (has ${spec[path].length})`, { parse: parseValueOrList });
  const renderInputs = () => [
    h(".fields", renderRepeatInput("class_orders", "Class orders"), renderRepeatInput("seeds", "Seeds")),
    renderArmsEditor(draft, methods),
  ];
  const form = h(".stack", renderInputs());
  const planContainer = h(".stack", { role: "region", ariaLabel: "Plan", ariaLive: "polite" });
  addListener(draft, "replace", view.signal, () => replaceContent(form, renderInputs()));

  const body = [
    h("p.muted", "Only what is new is trained. A new arm runs in every condition."),
    form,
    runs.succeeded > 0 &&
      renderNotice(
        "info",
        "More class orders or seeds after results switch the verdict to a test that allows for that.",
      ),
    planContainer,
  ];
  const onConfirm = () => postJson(getExperimentPath(id, "extend"), draft.spec).then(() => view.reloadPage());
  const button = openDialog(view, { title: "Extend this experiment", body, confirmLabel: "Extend", onConfirm });
  const load = (signal) => postJson(getExperimentPath(id, "plan"), draft.spec, { signal });

  // The button stays disabled until the plan of the current draft is shown.
  const startPlanning = () => watchPlan(view, draft, { form, planContainer, button, load });
  button.disabled = true;
  addListener(draft, "change", view.signal, () => (button.disabled = true));
  draft.addEventListener("change", startPlanning, { once: true });
}
