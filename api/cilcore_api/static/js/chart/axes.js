// Chart axes: scales, ticks and label layout.

import { svg } from "../dom.js";
import { formatMinusSign, truncateDistinctly } from "../format.js";

const FONT_SIZE = 11;
const MIN_FONT_SIZE = 8;
const measureContext = new OffscreenCanvas(1, 1).getContext("2d");
const measureMaxLabelWidth = (ticks) => Math.max(0, ...ticks.map(([, text]) => measureContext.measureText(text).width));
measureContext.font = `${FONT_SIZE}px ${getComputedStyle(document.body).fontFamily}`;

export function computeTicks([low, high], maxIntervals = 4.5) {
  const power = 10 ** Math.floor(Math.log10((high - low) / maxIntervals));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((size) => (high - low) / size <= maxIntervals);
  const first = Math.ceil(low / step);
  const last = Math.floor(high / step);
  return Array.from({ length: last - first + 1 }, (_, index) => Number(((first + index) * step).toPrecision(10)));
}

export function computeExtent(values, padding = 0.08) {
  const low = values.reduce((a, b) => Math.min(a, b), values[0] ?? 0);
  const high = values.reduce((a, b) => Math.max(a, b), low);
  const margin = (high - low) * padding || Math.abs(low) * padding || padding;
  return [low - margin, high + margin];
}

/** Return a categorical axis, on which position `i` is `names[i]`. */
export const createCategoryAxis = (title, names) => ({
  title,
  ticks: truncateDistinctly(names, 14).map((text, index) => [index, text, String(names[index])]),
  range: [-0.5, names.length - 0.5],
});

/** Return a numeric axis with a tick at each of `values`. */
export const createNumericAxis = (title, values, log = false) => ({
  title,
  log,
  ticks: [...new Set(values)].sort((a, b) => a - b).map((value) => [value, String(value)]),
});

const MIN_LOG_SCALE_RATIO = 20;
export const needsLogScale = (values) =>
  Math.min(...values) > 0 && Math.max(...values) >= MIN_LOG_SCALE_RATIO * Math.min(...values);

/** Return an axis for non-negative `values`: from zero, or in whole powers of ten. `format` labels a tick. */
export function createQuantityAxis(title, values, format) {
  const log = needsLogScale(values);
  const exponents = values.map(Math.log10);
  const range = log
    ? [Math.floor(Math.min(...exponents)), Math.ceil(Math.max(...exponents))]
    : [0, 1.1 * Math.max(...values, 1)];
  const ticks = log
    ? computeTicks(range, 9)
        .filter(Number.isInteger)
        .map((power) => 10 ** power)
    : computeTicks(range);
  return { title: log ? `${title} (log scale)` : title, log, range, ticks: ticks.map((tick) => [tick, format(tick)]) };
}

/** Fill in the range and ticks of `axis` from `values`. An axis without explicit ticks also gets grid lines. */
export function resolveAxis(axis, values, padding) {
  const transform = axis.log ? Math.log10 : Number;
  const [low, high] =
    axis.range ?? computeExtent([...values, ...(axis.ticks ?? []).map(([value]) => value)].map(transform), padding);
  const range = [axis.fromZero ? 0 : low, high];
  const ticks = axis.ticks ?? computeTicks(range, 6).map((value) => [value, formatMinusSign(String(value))]);
  return { ...axis, transform, range, ticks, hasGridLines: !axis.ticks };
}

function createScale({ transform, range: [low, high] }, startPixel, endPixel) {
  const toPixel = (value) =>
    Math.round(10 * (startPixel + ((transform(value) - low) / (high - low)) * (endPixel - startPixel))) / 10;
  return Object.assign(toPixel, {
    startPixel,
    endPixel,
    invert: (pixel) => low + ((pixel - startPixel) / (endPixel - startPixel)) * (high - low),
  });
}

/** Return the ticks that are at least `minSpacing` pixels from the previous retained tick. */
function filterOverlappingTicks(ticks, toPixel, minSpacing) {
  let previousPixel = -Infinity;
  return ticks.filter(
    ([value]) => Math.abs(toPixel(value) - previousPixel) >= minSpacing - 0.2 && (previousPixel = toPixel(value)),
  );
}

/** Return the font size of stacked labels: reduced, down to `MIN_FONT_SIZE`, if that makes all of them fit. */
function computeFontSize({ ticks }, { startPixel, endPixel }) {
  const spacing = Math.abs(endPixel - startPixel) / ticks.length;
  return spacing >= MIN_FONT_SIZE ? Math.min(FONT_SIZE, spacing) : FONT_SIZE;
}

/** Render resolved axes, and return their scales. Category labels that do not fit horizontally are rotated. */
export function renderAxes(x, y, width, height) {
  const left = measureMaxLabelWidth(y.ticks) + 26;
  const right = width - 10;
  const top = 8;
  const xLabelWidth = measureMaxLabelWidth(x.ticks);
  const isCategorical = x.ticks[0]?.length > 2;
  const isRotated = isCategorical && (xLabelWidth + 8) * x.ticks.length > right - left;
  const bottom = height - 26 - (isRotated ? xLabelWidth : FONT_SIZE);
  const scaleX = createScale(x, left, right);
  const scaleY = y.isInverted ? createScale(y, top, bottom) : createScale(y, bottom, top);
  const xFontSize = computeFontSize(x, scaleX);
  const yFontSize = computeFontSize(y, scaleY);
  const renderLabel = ([, text, fullText], attributes) =>
    svg("text", attributes, text, fullText && svg("title", {}, fullText));
  const renderXTick = (tick) => {
    const transform = `translate(${scaleX(tick[0])} ${bottom + (isRotated ? 5 : 12)}) rotate(${isRotated ? -90 : 0})`;
    return renderLabel(tick, {
      transform,
      class: isRotated ? "x end" : "x",
      "font-size": isRotated ? xFontSize : FONT_SIZE,
    });
  };
  const renderYTick = (tick) => [
    y.hasGridLines && svg("line", { x1: left, x2: right, y1: scaleY(tick[0]), y2: scaleY(tick[0]) }),
    renderLabel(tick, { x: left - 6, y: scaleY(tick[0]), class: "y end", "font-size": yFontSize }),
  ];
  const element = svg(
    "g",
    { class: "axes" },
    filterOverlappingTicks(x.ticks, scaleX, isRotated ? xFontSize : xLabelWidth + 8).map(renderXTick),
    filterOverlappingTicks(y.ticks, scaleY, yFontSize).map(renderYTick),
    svg("text", { x: (left + right) / 2, y: height - 8 }, x.title),
    svg("text", { transform: `translate(7 ${(top + bottom) / 2}) rotate(-90)` }, y.title),
  );
  return { scaleX, scaleY, element };
}
