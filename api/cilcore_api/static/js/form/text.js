// Text editor for the entire spec. The API parses and serializes the YAML.

import { postJson } from "../api.js";
import { addListener, h } from "../dom.js";
import { renderCard } from "../ui/panel.js";

/** Assign an API error to the text editor. The API names the text `body`, as in `body, line 3`. */
const toTextEditorError = ({ field, message }) => ({
  field: "",
  message: [field.replace(/^body(, )?/, ""), message].filter(Boolean).join(": "),
});

/** Return the card, and `synchronizeText`, which updates the draft from the text or the text from the draft. */
export function createTextEditor(view, draft) {
  const properties = { rows: 14, spellcheck: false, "aria-label": "YAML or JSON", "data-field": "" };
  // Edited text is marked unparsed until the API has parsed it, so that it is not overwritten.
  const oninput = () => draft.setUnparsedInput("", textarea.value, { message: null });
  const textarea = h("textarea.code", { ...properties, value: draft.unparsedInputs[""]?.rawValue ?? "", oninput });
  const discardButton = h("button", { onclick: () => draft.replaceSpec(draft.spec) }, "Discard this text");
  let isTextCurrent = false;

  async function parseText(signal) {
    const { rawValue, edits } = draft.unparsedInputs[""];
    const headers = { "Content-Type": "application/yaml" };
    const { spec } = await postJson("/spec", rawValue, { signal, headers }).catch((error) => {
      discardButton.hidden = error.status !== 422;
      throw Object.assign(error, { fieldErrors: error.fieldErrors?.map(toTextEditorError) });
    });
    draft.replaceSpec(spec);
    isTextCurrent = !edits.length; // Preserve comments and layout until an input changes the spec.
  }

  async function synchronizeText(signal) {
    if (draft.unparsedInputs[""]) return parseText(signal);
    discardButton.hidden = true;
    if (!isTextCurrent) textarea.value = (await postJson("/spec", draft.spec, { signal })).yaml;
  }

  addListener(draft, "change", view.signal, () => (isTextCurrent = false));
  const hint = "Paste a spec, or edit it for options and fields that have no input above.";
  return { synchronizeText, card: renderCard({ title: "The spec as text", hint, controls: discardButton }, textarea) };
}
