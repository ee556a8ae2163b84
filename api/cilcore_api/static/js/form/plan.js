// Live plan of a draft: its arms and cost, or its validation errors.

import { addListener, h, replaceContent } from "../dom.js";
import { formatBytes, formatCompact, formatDuration, formatInteger } from "../format.js";
import { renderDescriptionList } from "../ui/controls.js";
import { renderErrorMessage, renderInlineCode, renderNotice } from "../ui/states.js";
import { formatStudyDesign, getArmNames } from "../ui/status.js";
import { showFieldErrors } from "./errors.js";
import { disableOverriddenInputs } from "./overrides.js";
import { showDefaults, showTrainingTable } from "./resolved.js";

const DEBOUNCE_MS = 250;

const renderCountWithDone = (count, doneCount) => [
  formatInteger(count),
  doneCount > 0 && h("span.muted", ` (${formatInteger(doneCount)} done)`),
];

function renderEstimatedTime({ estimated_seconds, images }) {
  if (!images) return "none";
  return estimated_seconds === null
    ? h("span.muted", "not measured yet")
    : `about ${formatDuration(Math.ceil(estimated_seconds))}`;
}

const renderNameList = (label, names) =>
  names.length > 0 &&
  h(
    "div",
    h("p.muted.small", label),
    h(
      "ul.names",
      { ariaLabel: label },
      names.map((name) => h("li", name)),
    ),
  );

function renderPlanSummary(plan) {
  const { outlook } = plan;
  const sharingFactor = plan.images_unshared / plan.images;
  const formatRange = (min, max) => (min === max ? min : `${min} to ${max}`);
  const entries = outlook
    ? [
        ["Runs", formatRange(formatInteger(outlook.least_runs), formatInteger(plan.runs))],
        outlook.trials > 0 && ["Trials", formatInteger(outlook.trials)],
        ["Images to train on", formatRange(formatCompact(outlook.least_images), formatCompact(outlook.most_images))],
        ["Disk", formatBytes(plan.disk_bytes)],
      ]
    : [
        ["Runs", renderCountWithDone(plan.runs, plan.runs_done)],
        ["Training stages", renderCountWithDone(plan.stages, plan.stages_done)],
        ["Images to train on", formatCompact(plan.images)],
        plan.images > 0 && sharingFactor >= 1.05 && ["With sharing", `${sharingFactor.toFixed(1)}× fewer`],
        plan.feature_images > 0 && ["Frozen features", `${formatCompact(plan.feature_images)} images`],
        plan.feature_seconds > 0 && ["Features, if not cached", formatDuration(Math.ceil(plan.feature_seconds))],
        ["Training time", renderEstimatedTime(plan)],
        ["Disk", formatBytes(plan.disk_bytes)],
      ];
  return [
    h("p.muted.small", formatStudyDesign(plan.spec)),
    plan.added
      ? renderNameList("New arms", getArmNames({ arms: plan.added }))
      : renderNameList("Arms", getArmNames(plan)),
    renderNameList(
      "Conditions",
      plan.spec.conditions.map(({ name }) => name),
    ),
    renderDescriptionList(entries, "dl.plan-summary"),
    plan.notes.map((note) => renderNotice("warning", renderInlineCode(note))),
  ];
}

/**
 * After each edit (debounced), render the plan from `load(signal)` in `planContainer`, below `renderNotices(plan)`.
 * `button` is disabled while the draft is invalid. Return the function that shows an error, for use on submission.
 */
export function watchPlan(view, draft, { form, planContainer, button, load, prepare = async () => {}, renderNotices }) {
  let timer;
  let controller;

  function showContent(content, isInvalid) {
    replaceContent(planContainer, content);
    planContainer.ariaBusy = false;
    button.disabled = isInvalid;
  }

  function showError(error) {
    if (error.name === "AbortError") return;
    showTrainingTable(form, null);
    const fieldErrors = [...draft.parseErrors.filter(({ message }) => message), ...(error.fieldErrors ?? [])];
    showContent(
      showFieldErrors(form, fieldErrors) || renderNotice("error", renderErrorMessage(error)),
      fieldErrors.length > 0,
    );
  }

  async function updatePlan(signal) {
    await prepare(signal);
    signal.throwIfAborted();
    const plan = await load(signal);
    showDefaults(form, draft, plan);
    showTrainingTable(form, plan.spec);
    showContent(
      showFieldErrors(form, draft.parseErrors) || [renderNotices?.(plan), renderPlanSummary(plan)],
      draft.parseErrors.length > 0,
    );
  }

  function schedulePlanUpdate() {
    disableOverriddenInputs(form, draft);
    clearTimeout(timer);
    controller?.abort();
    controller = new AbortController();
    planContainer.ariaBusy = true;
    timer = setTimeout(
      () => updatePlan(AbortSignal.any([view.signal, controller.signal])).catch(showError),
      DEBOUNCE_MS,
    );
  }

  addListener(draft, "change", view.signal, schedulePlanUpdate);
  schedulePlanUpdate();
  return showError;
}
