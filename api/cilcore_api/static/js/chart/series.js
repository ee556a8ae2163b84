// Series styles: the Okabe-Ito palette, paired with symbols so that color is never the only cue.

import { h, svg } from "../dom.js";

const COLOR_COUNT = 8;
/** Circle, square, diamond and two triangles, as paths relative to their center. */
const SYMBOL_PATHS = [
  "m-4,0a4,4 0 1 0 8,0a4,4 0 1 0-8,0",
  "m-3.6-3.6h7.2v7.2h-7.2z",
  "m0-5l5,5l-5,5l-5-5z",
  "m0-5l4.8,8.4h-9.6z",
  "m0,5l4.8-8.4h-9.6z",
];
const DASH_PATTERNS = ["none", "9 6", "2 4", "9 3 2 3"];

export const getSeriesColor = (index) => `series-${index % COLOR_COUNT}`;
export const getSymbolPath = (index) => SYMBOL_PATHS[index % SYMBOL_PATHS.length];
export const getDashPattern = (index) => DASH_PATTERNS[Math.floor(index / COLOR_COUNT) % DASH_PATTERNS.length];

export function renderSwatch(index) {
  const style = { fill: `var(--${getSeriesColor(index)})` };
  const attributes = { class: "swatch", viewBox: "-5 -5 10 10", "aria-hidden": true, style };
  return svg("svg", attributes, svg("path", { d: `M0,0${getSymbolPath(index)}` }));
}

/** Render a series name with its swatch, which is the same on every page. */
export function renderSeriesLabel({ name, colour }) {
  const nameParts = name.split(/(?<=\+)/).map((part) => [part, h("wbr")]);
  return h("span.arm", renderSwatch(colour), h("span", nameParts));
}
