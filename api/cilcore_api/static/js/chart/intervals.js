// An interval plot as a table column.

import { h } from "../dom.js";
import { formatMinusSign } from "../format.js";
import { computeExtent, computeTicks } from "./axes.js";

/** Each row has `lower`, `upper` and the field `centerField`. `getStyle(row)` returns `{ color, marker }`. */
export function createIntervalColumn(rows, { centerField, getStyle, includeZero = false }) {
  const values = rows.flatMap((row) => [row.lower, row[centerField], row.upper]).filter((value) => value !== null);
  const [low, high] = computeExtent(includeZero ? [0, ...values] : values);
  const toPercent = (value) => `${(100 * (value - low)) / (high - low)}%`;
  const renderAt = (selector, value, ...content) => h(selector, { style: { left: toPercent(value) } }, content);
  const ticks = values.length ? computeTicks([low, high]) : [];

  function renderCell(row) {
    const { color, marker } = getStyle(row);
    const style = {
      left: toPercent(row.lower),
      width: toPercent(low + row.upper - row.lower),
      color: `var(--${color})`,
    };
    return h(
      ".track",
      { "aria-hidden": true },
      ticks.map((tick) => renderAt(includeZero && !tick ? "span.rule.zero" : "span.rule", tick)),
      row.lower !== null && h("span.whisker", { style }),
      row[centerField] !== null && renderAt("span.center", row[centerField], marker),
    );
  }

  const axis = h(
    ".scale",
    { "aria-hidden": true },
    ticks.map((tick) => renderAt("span", tick, formatMinusSign(String(tick)))),
  );
  return { title: [h("span.visually-hidden", "Interval plot"), axis], cell: renderCell, className: "intervals" };
}
