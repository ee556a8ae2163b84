// Formatting of numbers, times and names. Numbers have the same precision as in the verdict and the exports.

export const MISSING_TEXT = "n/a";
const allowMissing = (format) => (value) => (value === null || value === undefined ? MISSING_TEXT : format(value));
export const formatMinusSign = (text) => text.replace(/^-/, "−");

export const formatNumber = allowMissing((x) =>
  formatMinusSign(x && Math.abs(x) < 5e-5 ? x.toExponential(1) : x.toFixed(4)),
);
export const formatSigned = allowMissing((x) => (x > 0 ? "+" : "") + formatNumber(x));
export const formatTwoDecimals = allowMissing((x) => formatMinusSign(x.toFixed(2)));
export const formatPValue = allowMissing((p) =>
  p < 1e-300 ? "<1e-300" : p < 1e-3 ? p.toExponential(1) : p.toFixed(4),
);
export const formatPercent = (fraction) => `${Math.floor(fraction * 100)}%`;
export const formatConfidenceLevel = (alpha) => `${Number((100 * (1 - alpha)).toPrecision(10))}%`;
export const formatInterval = ({ lower, upper }, format = formatNumber) =>
  lower === null ? MISSING_TEXT : `[${format(lower)}, ${format(upper)}]`;

// Reuse one formatter: `toLocaleString` creates a new one per call.
export const formatInteger = new Intl.NumberFormat("en").format;
export const formatCompact = allowMissing(
  new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format,
);
export const replaceUnderscores = (name) => name.replaceAll("_", " ");
export const capitalizeText = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const formatTitle = (name) =>
  capitalizeText(replaceUnderscores(name).replace("top5", "top-5").replace("task aware", "task-aware"));
export const formatCount = (count, noun, plural = `${noun}s`) =>
  `${formatInteger(count)} ${replaceUnderscores(count === 1 ? noun : plural)}`;
export const formatList = (names) => new Intl.ListFormat("en-GB").format(names);
export const truncateText = (text, maxLength) =>
  [...text].length > maxLength ? `${[...text].slice(0, maxLength - 1).join("")}…` : text;
export const formatDateTime = (isoTimestamp) =>
  new Date(isoTimestamp).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

/**
 * Truncate `names` to `maxLength` and keep them distinct. Colliding labels start near their first differing character;
 * labels that still collide get a numeric suffix.
 */
export function truncateDistinctly(names, maxLength) {
  const characters = names.map((name) => [...String(name)]);
  const labels = characters.map((name) => truncateText(name.join(""), maxLength));
  const findDuplicateGroups = (texts) =>
    [...Map.groupBy(texts.keys(), (index) => texts[index]).values()].filter((group) => group.length > 1);
  for (const group of findDuplicateGroups(labels)) {
    const firstDifference = characters[group[0]].findIndex((character, position) =>
      group.some((index) => characters[index][position] !== character),
    );
    const start = Math.min(
      firstDifference - 2,
      Math.max(...group.map((index) => characters[index].length)) - maxLength + 1,
    );
    if (start > 0)
      group.forEach(
        (index) => (labels[index] = truncateText(`…${characters[index].slice(start).join("")}`, maxLength)),
      );
  }
  const ambiguousGroups = findDuplicateGroups(labels).filter((group) =>
    group.some((index) => String(names[index]) !== String(names[group[0]])),
  );
  ambiguousGroups.flat().forEach((index) => (labels[index] += ` (${index + 1})`));
  return labels;
}

/** Return what the `class_orders` of `spec` permute, as the `unit` of a statistics response names it. */
export const getOrderUnit = ({ arms }) =>
  arms.every(({ scenario }) => scenario.kind === "domain") ? "domain_order" : "class_order";

/** Return `[value, label]` per class order. The value is its number, or its classes joined by commas. */
export const getClassOrderChoices = (orders) =>
  truncateDistinctly(orders, 24).map((label, index) => [String(orders[index]), label]);

/** Return `[dotted path, text]` for each non-null leaf of `section`. A component counts as one leaf. */
export function flattenFields(section, prefix = "") {
  return Object.entries(section).flatMap(([name, value]) => {
    if (value?.constructor === Object && !value.kind) return flattenFields(value, `${prefix}${name}.`);
    return value === null ? [] : [[prefix + name, formatValue(value).replaceAll(/,(?! )/g, ", ")]];
  });
}

/** Format a spec value on one line: `herding`, `0.5`, `{per_class:5}`. */
export const formatValue = (value) => (typeof value === "string" ? value : JSON.stringify(value).replaceAll('"', ""));

function formatWithUnit(value, units) {
  const [unit, size] = units.findLast(([, size]) => value >= size) ?? units[0];
  return `${Number((value / size).toPrecision(value / size < 10 ? 2 : 3))} ${unit}`;
}

export const formatDuration = allowMissing((seconds) =>
  formatWithUnit(seconds, [
    ["ms", 1e-3],
    ["s", 1],
    ["min", 60],
    ["h", 3600],
    ["d", 86400],
  ]),
);
const createSiFormatter = (symbol) => {
  const units = ["", "k", "M", "G", "T"].map((prefix, power) => [prefix + symbol, 1000 ** power]);
  return allowMissing((value) => formatWithUnit(value, units));
};
export const formatBytes = createSiFormatter("B");
export const formatFlops = createSiFormatter("FLOPs");
