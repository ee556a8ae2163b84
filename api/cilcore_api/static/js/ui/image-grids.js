// Image grids with one labeled row per class.

import { appendQuery, sendRequest } from "../api.js";
import { addListener, h } from "../dom.js";
import { formatCount, truncateDistinctly } from "../format.js";

export const CLASSES_PER_GRID = 20;

/**
 * Return a function that fetches an image grid once per URL, and resolves to `{ notFoundError }` on a 404. The object
 * URLs are revoked when `view` closes.
 */
export function createImageGridLoader(view) {
  const gridByUrl = new Map();
  addListener(view.signal, "abort", undefined, () => gridByUrl.forEach(({ src }) => URL.revokeObjectURL(src)));

  async function fetchGrid(url) {
    const response = await sendRequest(url, { signal: view.signal });
    const readHeader = (name) => Number(response.headers.get(`Sheet-${name}`));
    const src = URL.createObjectURL(await response.blob());
    gridByUrl.set(url, {
      src,
      rows: readHeader("Rows"),
      columns: readHeader("Columns"),
      mislabeledCount: readHeader("Mislabelled"),
    });
    return gridByUrl.get(url);
  }

  const handleNotFound = (error) => (error.status === 404 ? { notFoundError: error } : Promise.reject(error));
  return async (path, query) =>
    gridByUrl.get(appendQuery(path, query)) ?? fetchGrid(appendQuery(path, query)).catch(handleNotFound);
}

export function renderImageGrid(caption, { src, rows, columns }, names) {
  const labels = truncateDistinctly(names.slice(0, rows), 16).map((label, row) =>
    h("li", h("span", { title: names[row] }, label)),
  );
  const image = h("img", { src, alt: `${caption}: ${formatCount(columns, "image")} for each class` });
  return h("figure.image-grid", { style: { "--columns": columns } }, h("figcaption", caption), h("ol", labels), image);
}
