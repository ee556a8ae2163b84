// Dataset upload form, which shows a preview before it stores the dataset.

import { getDatasetPath, getJson, sendRequest } from "../api.js";
import { h, replaceContent } from "../dom.js";
import { formatBytes, formatInteger } from "../format.js";
import { POLL_INTERVAL_MS } from "../polling.js";
import { openDialog, renderDisclosure, renderField, runWithBusyState } from "../ui/controls.js";
import { renderCard } from "../ui/panel.js";
import { renderErrorMessage, renderNotice } from "../ui/states.js";
import { navigateTo } from "../view.js";
import { renderClassTable, renderDatasetSummary } from "./summary.js";

/** Reader options with example values. They are labeled as CLI flags, because the API's errors name them so. */
const EXAMPLE_BY_OPTION = {
  size: "64",
  class_level: "2",
  domain_level: "1",
  domain_column: "domain",
  label_column: "species",
  image_column: "image",
  drop_multi_label: "true",
  split: "holdout=test",
  table: "labels.csv",
  skip: "masks, *.tmp",
  bits: "12",
};
const LIST_OPTIONS = ["split", "table", "skip"];

export function renderUploadCard(view) {
  const fileInput = h("input", { type: "file", required: true, onchange: suggestName });
  const nameInput = h("input", { required: true, autocomplete: "off" });
  const optionInputs = Object.entries(EXAMPLE_BY_OPTION).map(([name, example]) =>
    h("input", { name, placeholder: `e.g. ${example}` }),
  );
  const output = h(".stack", { "aria-live": "polite" });
  const button = h("button.primary", "Preview");
  let currentPreview;
  let suggestedName = "";

  /** Derive the dataset name from the file name, unless the user has edited it. */
  function suggestName() {
    const isUserEdited = !["", suggestedName].includes(nameInput.value);
    suggestedName = fileInput.files[0]?.name.split(".")[0].replace(/[^\w-]+/g, "-") ?? "";
    if (!isUserEdited) nameInput.value = suggestedName;
  }

  function setPreview(preview) {
    currentPreview = preview;
    replaceContent(output, preview && [renderDatasetSummary(preview), renderClassTable(preview)]);
    replaceContent(button, preview ? "Add the dataset" : "Preview");
  }

  async function sendFile(method, path, parameters) {
    const parseOption = ({ name, value }) =>
      (LIST_OPTIONS.includes(name) ? value.split(",") : [value]).map((part) => part.trim());
    const query = Object.fromEntries(optionInputs.map((option) => [option.name, parseOption(option)]));
    Object.assign(query, parameters);
    replaceContent(output, renderNotice("info", `Sending and reading ${formatBytes(fileInput.files[0].size)}…`));
    const showProgress = ({ done, total }) =>
      total &&
      isPending &&
      replaceContent(output, renderNotice("info", `Read ${formatInteger(done)} of ${formatInteger(total)} images…`));
    const progressPath = getDatasetPath(nameInput.value.trim(), "progress");
    const progressTimer = setInterval(() => getJson(progressPath).then(showProgress, () => {}), POLL_INTERVAL_MS);
    let isPending = true;
    try {
      return await (await sendRequest(path, { method, query, body: fileInput.files[0], signal: view.signal })).json();
    } finally {
      isPending = false;
      clearInterval(progressTimer);
    }
  }

  async function uploadDataset(replace) {
    navigateTo(getDatasetPath((await sendFile("PUT", getDatasetPath(nameInput.value.trim()), { replace })).name));
  }

  /** Upload without replacing. On 409 (the name has other content that this token may replace), ask to confirm. */
  async function addDataset() {
    try {
      await uploadDataset(false);
    } catch (error) {
      if (error.status !== 409) throw error;
      setPreview(currentPreview);
      const body = h(
        "p",
        h("strong", nameInput.value.trim()),
        " already has other images. If you replace them, every new experiment on this name trains on this file.",
      );
      const onConfirm = () => uploadDataset(true);
      openDialog(view, {
        title: "Replace this dataset?",
        body,
        confirmLabel: "Replace its images",
        isDestructive: true,
        onConfirm,
      });
    }
  }

  const loadPreview = async () =>
    setPreview(await sendFile("POST", "/datasets/preview", { name: nameInput.value.trim() }));
  const onsubmit = (event) => {
    event.preventDefault();
    runWithBusyState(button, currentPreview ? addDataset : loadPreview, (error) =>
      replaceContent(output, renderNotice("error", renderErrorMessage(error))),
    );
  };
  const oninput = ({ target }) => target !== nameInput && setPreview(null);
  const optionFields = optionInputs.map((option) => renderField(`--${option.name.replaceAll("_", "-")}`, option));
  const form = h(
    "form.stack",
    { onsubmit, oninput, autocomplete: "off" },
    h(".fields.pair", renderField("File", fileInput), renderField("Name", nameInput)),
    renderDisclosure("Options for reading it", h(".fields.even", optionFields)),
    output,
    h("div", button),
  );
  const hint = "A zip or tar of images, or an .npz, Parquet or Arrow file. You see a preview first.";
  return renderCard({ title: "Add a dataset", hint }, form);
}
