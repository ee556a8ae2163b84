// Chart marks. A mark has a `render` function, and `points`, which determine the axis ranges and the tooltips. A point
// has `x` and `y`, and optionally an interval (`lower`, `upper`) and `tooltipLines`.

import { svg } from "../dom.js";
import { getDashPattern, getSeriesColor, getSymbolPath } from "./series.js";

const MIN_MARKER_SPACING_PIXELS = 14;
const OPACITY_LEVELS = 40;
const renderPath = (className, d, attributes) => svg("path", { class: className, d, ...attributes });
const buildPolylinePath = (pairs) => (pairs.length ? `M${pairs.join("L")}` : "");
const buildRectanglePath = (left, top, right, bottom) => `M${left},${top}H${right}V${bottom}H${left}Z`;
const renderGroup = (color, ...children) => svg("g", { style: { color: `var(--${color})` } }, children);

/** `series` has a legend `name` and a `colour` index. `intervalStyle` is "band" or "whiskers". */
export function createLineMark(series, points, { intervalStyle, isConnected = true } = {}) {
  function render({ scaleX, scaleY }) {
    const pointsWithInterval = points.filter(({ lower }) => lower != null);
    const getBandEdge = (side) => pointsWithInterval.map((point) => [scaleX(point.x), scaleY(point[side])]);
    const buildWhiskerPath = ({ x, lower, upper }) =>
      `M${scaleX(x) - 3},${scaleY(lower)}h6m-3,0V${scaleY(upper)}m-3,0h6`;
    const pixels = points.map(({ x, y }) => [scaleX(x), scaleY(y)]);
    const hasMarkerSpace =
      !isConnected || (pixels.at(-1)[0] - pixels[0][0]) / (pixels.length - 1 || NaN) >= MIN_MARKER_SPACING_PIXELS;
    return renderGroup(
      getSeriesColor(series.colour),
      intervalStyle === "band" &&
        renderPath("band", buildPolylinePath([...getBandEdge("upper"), ...getBandEdge("lower").reverse()])),
      intervalStyle === "whiskers" && renderPath("whiskers", pointsWithInterval.map(buildWhiskerPath).join("")),
      isConnected &&
        renderPath("line", buildPolylinePath(pixels), { "stroke-dasharray": getDashPattern(series.colour) }),
      (hasMarkerSpace || pixels.length === 1) &&
        renderPath("markers", pixels.map((pixel) => `M${pixel}${getSymbolPath(series.colour)}`).join("")),
    );
  }
  return { name: series.name, points, render };
}

export function createBarMark(series, points) {
  function render({ scaleX, scaleY }) {
    const halfWidth = Math.min(18, 0.35 * (scaleX(1000) - scaleX(0)) * 1e-3);
    const buildBarPath = ({ x, y }) =>
      buildRectanglePath(scaleX(x) - halfWidth, scaleY(0), scaleX(x) + halfWidth, scaleY(y));
    return renderGroup(getSeriesColor(series.colour), renderPath("bars", points.map(buildBarPath).join("")));
  }
  return { name: series.name, points: points.map((point) => ({ ...point, lower: 0, isBar: true })), render };
}

/** Return a horizontal line at `y`. `className` is a class in plots.css. */
export const createRuleMark = (y, className) => ({
  points: [{ y }],
  render: ({ scaleX, scaleY }) => renderPath(className, `M${scaleX.startPixel},${scaleY(y)}H${scaleX.endPixel}`),
});

/** Return a shaded band between two values of `x`, or two values of `y`. */
export function createBandMark({ x, y }) {
  function render({ scaleX, scaleY }) {
    const [left, right] = x?.map(scaleX) ?? [scaleX.startPixel, scaleX.endPixel];
    const [top, bottom] = y?.map(scaleY) ?? [scaleY.startPixel, scaleY.endPixel];
    return renderPath("shade", buildRectanglePath(left, top, right, bottom));
  }
  return { points: y?.map((value) => ({ y: value })) ?? [], render };
}

/**
 * Return a heatmap of `matrix`, whose values are in [0, 1] or null. Cells of equal opacity form one path, so that large
 * matrices render quickly.
 */
export function createHeatmapMark(matrix, describeCell) {
  function render({ scaleX, scaleY }) {
    const cells = matrix
      .flatMap((row, y) => row.map((value, x) => ({ x, y, value })))
      .filter(({ value }) => value !== null);
    const size = Math.min(scaleX(1) - scaleX(0), 2 * (scaleY(1) - scaleY(0)));
    const halfWidth = size > 16 ? 0.48 : 0.5;
    const buildCellPath = ({ x, y }) =>
      buildRectanglePath(scaleX(x - halfWidth), scaleY(y - halfWidth), scaleX(x + halfWidth), scaleY(y + halfWidth));
    const renderLevel = ([level, members]) =>
      renderPath("cells", members.map(buildCellPath).join(""), {
        "fill-opacity": 0.05 + (0.95 * level) / OPACITY_LEVELS,
      });
    const renderValue = ({ x, y, value }) =>
      svg(
        "text",
        { x: scaleX(x), y: scaleY(y), class: value > 0.6 ? "cell inverse" : "cell" },
        value && value.toFixed(2),
      );
    return svg(
      "g",
      {},
      [...Map.groupBy(cells, ({ value }) => Math.ceil(value * OPACITY_LEVELS))].map(renderLevel),
      size >= 32 && cells.map(renderValue),
    );
  }
  return { points: [], render, getTooltipLines: (x, y) => matrix[y]?.[x] != null && describeCell(y, x) };
}
