// Responsive SVG charts with a legend and tooltips.

import { addListener, h, replaceContent, svg } from "../dom.js";
import { HIDDEN_PREFIX } from "../experiment/query.js";
import { renderAxes, resolveAxis } from "./axes.js";
import { renderSwatch } from "./series.js";

const TOOLTIP_RADIUS_PIXELS = 40;
const filterDefined = (values) => values.filter((value) => value != null);

/** Return the tooltip lines of the point nearest to a pixel, or of the heatmap cell that contains it. */
function findTooltipLines(marks, { scaleX, scaleY }, left, top) {
  const getDistance = ({ x, y, isBar }) => Math.hypot(scaleX(x) - left, isBar ? 0 : scaleY(y) - top);
  const nearbyPoints = marks
    .flatMap(({ points }) => points)
    .filter((point) => point.tooltipLines && getDistance(point) < TOOLTIP_RADIUS_PIXELS);
  const cell = [scaleX.invert(left), scaleY.invert(top)].map(Math.round);
  return (
    nearbyPoints.sort((a, b) => getDistance(a) - getDistance(b))[0]?.tooltipLines ??
    marks[0]?.getTooltipLines?.(...cell)
  );
}

function renderFigure(canvas, { x, y, marks }, allPoints) {
  const { clientWidth: width, clientHeight: height } = canvas;
  const xs = filterDefined(marks.flatMap(({ points }) => points.map((point) => point.x)));
  const ys = filterDefined(allPoints.flatMap((point) => [point.y, point.lower, point.upper]));
  const axes = renderAxes(resolveAxis(x, xs, 0.04), resolveAxis(y, ys, 0.05), width, height);
  const tooltip = h(".tooltip", { role: "tooltip", hidden: true });
  canvas.onpointerdown = canvas.onpointermove = ({ clientX, clientY }) => {
    const bounds = canvas.getBoundingClientRect();
    const left = clientX - bounds.left;
    const top = clientY - bounds.top;
    const lines = findTooltipLines(marks, axes, left, top) || [];
    replaceContent(
      tooltip,
      lines.map((text) => text && h("p", text)),
    ).hidden = !lines.length;
    tooltip.style.left = `${Math.max(0, Math.min(left + 12, width - tooltip.offsetWidth))}px`;
    tooltip.style.top = `${top > height / 2 ? top - tooltip.offsetHeight - 12 : top + 16}px`;
  };
  canvas.onpointerleave = ({ pointerType }) => pointerType === "mouse" && (tooltip.hidden = true);
  replaceContent(
    canvas,
    svg(
      "svg",
      { width, height },
      axes.element,
      marks.map((mark) => mark.render(axes)),
    ),
    tooltip,
  );
}

/**
 * Return `renderChart(figures, series)`, which returns the same element on every call.
 * A figure has axes `x` and `y`, `marks` and an optional `title`. Several figures share one y range.
 * `series` lists the legend's `{ name, colour }` items; clicking one toggles the marks with that name in every
 * chart of the view, and is recorded in its URL.
 */
export function createChart(view, label) {
  const panels = h(".panels");
  const legend = h(".legend");
  const node = h("figure.chart", panels, legend);
  let figures = [];
  let seriesByName = new Map();
  const isHidden = (name) => seriesByName.has(name) && HIDDEN_PREFIX + name in view.query;

  function renderFigures() {
    if (!panels.clientWidth) return;
    const visibleFigures = figures.map((item) => ({
      ...item,
      marks: item.marks.filter((mark) => mark && !isHidden(mark.name)),
    }));
    const allPoints = visibleFigures.flatMap(({ marks }) => marks.flatMap(({ points }) => points));
    const canvases = visibleFigures.map(({ title }) =>
      h(".canvas", { role: "img", ariaLabel: title ? `${label}: ${title}` : label }),
    );
    replaceContent(
      panels,
      visibleFigures.map(({ title }, index) => h("div", title && h("h3", title), canvases[index])),
    );
    visibleFigures.forEach((figure, index) => renderFigure(canvases[index], figure, allPoints));
  }

  function renderLegendItem({ name, colour }) {
    const onclick = () => view.updateQuery({ [HIDDEN_PREFIX + name]: isHidden(name) ? null : 1 });
    const properties = { onclick, "aria-pressed": !isHidden(name), "data-key": `${label} ${name}` };
    return h("button.quiet", properties, renderSwatch(colour), name);
  }

  // Observe the legend: it has the width of the panels, and rendering does not change its height.
  const observer = new ResizeObserver(renderFigures);
  observer.observe(legend);
  addListener(view.signal, "abort", undefined, () => observer.disconnect());

  return (newFigures, series = []) => {
    figures = [newFigures].flat();
    seriesByName = new Map(series.map((item) => [item.name, item]));
    // Defer until the caller has attached the element, so that it has a width and can retain focus.
    queueMicrotask(() => {
      replaceContent(legend, [...seriesByName.values()].map(renderLegendItem));
      renderFigures();
    });
    return node;
  };
}
