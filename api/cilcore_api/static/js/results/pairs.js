// Table of pairwise comparisons with an interval plot, shared by the paired tests and Tukey's HSD.

import { createIntervalColumn } from "../chart/intervals.js";
import { h } from "../dom.js";
import { formatConfidenceLevel, formatInterval, formatPValue, formatSigned, formatTwoDecimals } from "../format.js";
import { getPageOffset, renderPagination, renderTable } from "../ui/table.js";

const PAGE_SIZE = 15;

export const formatPairName = (pair) => `${pair.group2} − ${pair.group1}`;

function getPairStyle({ reject }) {
  return { color: reject ? "accent" : "faint", marker: h(reject ? "i.dot.filled" : "i.dot") };
}

/** Render the test outcome of a pair or an effect. */
export function renderSignificance({ reject, outcome, reason, within }) {
  if (reject) return h("span.badge", { "data-status": "best" }, "Significant");
  return h(
    "span.muted",
    { title: reason },
    outcome === "equal" ? `Equal${within ? ` within ${within}` : ""}` : reason ? "Not tested" : "Not significant",
  );
}

/** `renderName(pair)` renders the first cell of a row. `extraColumn` is appended to the columns. */
export function renderPairsTable(
  view,
  { pairs, alpha },
  { label, pageParameter, renderName = (pair) => h("span", formatPairName(pair)), extraColumn, getRowProperties },
) {
  const offset = getPageOffset(view, PAGE_SIZE, pageParameter);
  const hasMultipleConditions = pairs.some(({ condition }) => condition !== pairs[0].condition);
  const columns = [
    {
      title: "Pair",
      cell: (pair) => [
        renderName(pair),
        hasMultipleConditions && h("span.muted.small", pair.condition),
        h(".small.narrow", renderSignificance(pair)),
      ],
      className: "name",
    },
    { title: "Difference", cell: (pair) => formatSigned(pair.meandiff), className: "number" },
    { title: "Adjusted p", cell: (pair) => formatPValue(pair.p_adj), className: "number" },
    { title: "Finding", cell: renderSignificance, className: "tight wide" },
    {
      ...createIntervalColumn(pairs, { centerField: "meandiff", getStyle: getPairStyle, includeZero: true }),
      className: "intervals wide",
    },
    {
      title: `${formatConfidenceLevel(alpha)} interval`,
      cell: (pair) => formatInterval(pair, formatSigned),
      className: "number",
    },
    { title: "Effect", cell: (pair) => formatTwoDecimals(pair.effect_size), className: "number" },
    extraColumn,
  ];
  return [
    renderTable(label, pairs.slice(offset, offset + PAGE_SIZE), columns, getRowProperties),
    renderPagination(view, pairs.length, PAGE_SIZE, pageParameter),
  ];
}
