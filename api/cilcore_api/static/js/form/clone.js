// Dataset handling for cloned experiments. If a dataset name now references other content, the clone pins the original
// hash, and a notice says which content it trains on.

import { getExperimentPath } from "../api.js";
import { h } from "../dom.js";
import { renderActionButton } from "../ui/controls.js";
import { renderInlineCode, renderNotice } from "../ui/states.js";

/** Return `changed_datasets` of the cloned experiment, or [] if that was deleted after the draft was saved. */
export async function loadChangedDatasets(view) {
  if (!view.query.clone) return [];
  try {
    return (await view.loadCached(getExperimentPath(view.query.clone, "written"))).changed_datasets;
  } catch (error) {
    if (error.status === 404) return [];
    throw error;
  }
}

/** Return the dotted prefixes of the sections that have a Dataset input and whose `field` equals `value`. */
const findPrefixes = (draft, field, value) =>
  ["", ...Object.keys(draft.getValue("conditions") ?? []).map((index) => `conditions.${index}.`)].filter(
    (prefix) => draft.getValue(prefix + field) === value,
  );

export function pinOriginalDatasets(draft, changedDatasets) {
  for (const { name, hash } of changedDatasets.filter(({ is_stored }) => is_stored))
    for (const prefix of findPrefixes(draft, "dataset", name))
      draft.setValue(`${prefix}dataset_hash`, draft.getValue(`${prefix}dataset_hash`) ?? hash);
}

/** Render a notice per version of a changed dataset that the plan's resolved `spec` trains or tunes on. */
export function renderDatasetNotices(draft, changedDatasets, { spec }) {
  const usedHashes = new Set([...spec.arms, spec.tuning].map((section) => section?.dataset_hash).filter(Boolean));
  return changedDatasets.map(({ name, hash, current_hash, is_stored }) => {
    const pinnedPrefixes = findPrefixes(draft, "dataset_hash", hash);
    const unpinDataset = () => {
      pinnedPrefixes.forEach((prefix) => draft.setValue(`${prefix}dataset_hash`, undefined));
      draft.rebuildInputs();
    };
    const change = `\`${name}\` ${current_hash ? "has other images now" : "was deleted"}.`;
    const hint = is_stored ? ` To keep those, write \`dataset_hash: "${hash}"\` beside its name.` : "";
    return [
      usedHashes.has(hash) &&
        renderNotice(
          "info",
          renderInlineCode(`${change} This clone trains on the original experiment's images.`),
          current_hash &&
            pinnedPrefixes.length > 0 &&
            h("p", renderActionButton("Use the new images", unpinDataset, "button.link")),
        ),
      usedHashes.has(current_hash) &&
        renderNotice(
          "warning",
          renderInlineCode(`${change} This clone trains on them, not on the original experiment's.${hint}`),
        ),
    ];
  });
}
