// Saves the draft of each form URL until the tab closes or the user changes.

import { addListener } from "../dom.js";
import { renderActionButton } from "../ui/controls.js";
import { renderNotice } from "../ui/states.js";
import { buildHref } from "../view.js";
import { SpecDraft } from "./draft.js";

/**
 * Return the form's draft, a notice about a saved one, and functions that discard the saved one.
 *
 * The first edit adds the parameter `draft` to the URL, so that a reload restores the draft. Without it, a URL that
 * names a study, a preset or a dataset starts from `createInitialDraft()`, and only offers the saved draft.
 */
export async function openDraft(view, createInitialDraft) {
  const { draft: isEditing, ...query } = view.query;
  const storageKey = `cilcore.draft${buildHref(view.path, query)}`;
  const draftQuery = { ...query, draft: 1 };
  const savedJson = sessionStorage.getItem(storageKey);
  const isRestored = savedJson && (isEditing || !Object.keys(query).length);
  const draft = isRestored ? SpecDraft.fromJSON(JSON.parse(savedJson)) : await createInitialDraft();
  addListener(draft, "change", view.signal, () => {
    sessionStorage.setItem(storageKey, JSON.stringify(draft));
    if (!view.query.draft) view.replaceUrl(draftQuery);
  });

  const clearSavedDraft = () => sessionStorage.removeItem(storageKey);
  const resetForm = () => {
    clearSavedDraft();
    view.reloadPage(query);
  };
  const restoreDraft = () => {
    sessionStorage.setItem(storageKey, savedJson);
    view.reloadPage(draftQuery);
  };
  const message = isRestored
    ? "This is your unsent draft."
    : [
        "You also have an unsent draft of this form. ",
        renderActionButton("Open the draft", restoreDraft, "button.link"),
      ];
  return { draft, notice: savedJson && renderNotice("info", message), clearSavedDraft, resetForm };
}
