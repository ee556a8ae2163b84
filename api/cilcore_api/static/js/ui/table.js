// Tables and pagination.

import { h } from "../dom.js";
import { formatInteger } from "../format.js";

/** A column has a `title`, a `cell(row, index)` renderer and an optional `className` from tables.css. */
export function renderTable(label, rows, columns, getRowProperties = () => ({})) {
  const visibleColumns = columns.filter(Boolean);
  const headerRow = h(
    "tr",
    visibleColumns.map(({ title, className }) => h("th", { scope: "col", className }, title)),
  );
  const renderRow = (row, index) =>
    h(
      "tr",
      getRowProperties(row),
      visibleColumns.map(({ cell, className }) => h("td", { className }, cell(row, index))),
    );
  const table = h("table", { "aria-label": label }, h("thead", headerRow), h("tbody", rows.map(renderRow)));
  return h(".scroll-container", { "data-key": label }, table);
}

export const getPageOffset = (view, pageSize, parameter = "page") =>
  (Math.max(1, parseInt(view.query[parameter]) || 1) - 1) * pageSize;

export function renderPagination(view, total, pageSize, parameter = "page") {
  const offset = getPageOffset(view, pageSize, parameter);
  if (total <= pageSize && !offset) return null;
  const page = offset / pageSize + 1;
  const lastPage = Math.max(1, Math.ceil(total / pageSize));
  const renderPageButton = (label, targetPage, isEnabled) => {
    const onclick = () => isEnabled && view.updateQuery({ [parameter]: targetPage > 1 ? targetPage : null });
    return h("button", { onclick, "aria-disabled": !isEnabled, "data-key": `${parameter} ${label}` }, label);
  };
  const range =
    offset < total ? `${formatInteger(offset + 1)}–${formatInteger(Math.min(total, offset + pageSize))}` : "None";
  return h(
    ".pager.row",
    h("span.muted.small", `${range} of ${formatInteger(total)}`),
    renderPageButton("Previous", Math.min(page - 1, lastPage), page > 1),
    renderPageButton("Next", page + 1, page < lastPage),
  );
}
