// Columns, grouping and chart points shared by the results panels.

import { h } from "../dom.js";
import {
  formatBytes,
  formatCompact,
  formatConfidenceLevel,
  formatCount,
  formatDuration,
  formatFlops,
  formatInterval,
  formatNumber,
  replaceUnderscores,
} from "../format.js";

/** Return `[condition, rows]` pairs; a single pair if the result has one condition or compares conditions. */
export const groupByCondition = (rows, { conditions }) =>
  conditions.length > 1 ? [...Map.groupBy(rows, (row) => row.condition)] : [[null, rows]];

export const createConditionColumn = (rows) =>
  new Set(rows.map((row) => row.condition)).size > 1 && {
    title: "Condition",
    cell: (row) => h("span", row.condition),
    className: "name",
  };

export const COSTS = {
  memory_bytes: { label: "Memory", format: formatBytes, description: "State kept between tasks, without the network" },
  total_bytes: { label: "Total storage", format: formatBytes, description: "The weights and the memory" },
  parameters: { label: "Parameters", format: formatCompact, description: "Parameters of the network" },
  trainable_parameters: { label: "Trainable parameters", format: formatCompact, description: "Updated in one task" },
  inference_flops: { label: "Inference compute", format: formatFlops, description: "Cost of classifying one image" },
  train_seconds: { label: "Training time", format: formatDuration, description: "Including shared stages" },
};

/** Return a column for each of `fields` that any of `rows` has. Runs of earlier releases lack some costs. */
export const createCostColumns = (rows, fields = Object.keys(COSTS), className = "number") =>
  fields
    .filter((field) => rows.some((row) => row[field] != null))
    .map((field) => ({
      title: h("span", { title: COSTS[field].description }, COSTS[field].label),
      cell: (row) => COSTS[field].format(row[field]),
      className,
    }));

export function renderFootnote(...sentences) {
  const text = sentences.filter(Boolean).join(" ");
  return text && h("p.muted.small.footnote", text);
}

/** Describe the intervals of `points`, which are drawn as `markName`. With one unit there are none. */
export const describeMeanIntervals = (markName, points, { alpha, unit, provisional }) =>
  points.some(({ lower }) => lower != null) &&
  `${markName} are ordinary ${formatConfidenceLevel(alpha)} t intervals of each mean over ${replaceUnderscores(unit)}s` +
    (provisional ? ", and do not allow for repeated looks." : ".");

export const getArmSeries = ({ row, colour }) => ({ name: row, colour });

/** Return a chart point for `estimate`. With zero variance, its interval collapses to the mean. */
export const createEstimatePoint = (x, estimate, unit, ...labels) => ({
  x,
  y: estimate.mean,
  ...(estimate.sd !== null && { lower: estimate.lower ?? estimate.mean, upper: estimate.upper ?? estimate.mean }),
  tooltipLines: [
    ...labels,
    `${formatNumber(estimate.mean)} ${formatInterval(estimate)}`,
    formatCount(estimate.n, unit),
  ],
});
