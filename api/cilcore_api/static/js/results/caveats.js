// Caveats of a statistics response, and the panel that always shows them.

import { h } from "../dom.js";
import { buildRunsHref, loadStatistics } from "../experiment/query.js";
import { formatInteger, getOrderUnit, replaceUnderscores } from "../format.js";
import { renderDisclosure } from "../ui/controls.js";
import { renderPanel } from "../ui/panel.js";
import { renderInlineCode, renderNotice } from "../ui/states.js";

const REPORT_SECTIONS = ["summary", "paired", "tukey"];
const DESIGN_KINDS = ["tuning", "tuned_values", "tuning_warning", "stopping", "open_pairs", "saved_runs"];

/** The claim of anytime validity is true only of the paired differences, so their table shows it instead. */
export const isAnytimeValidNote = ({ kind }) => kind === "anytime_valid";

const renderNotes = (notes) => notes.map(({ text }) => [h("p", renderInlineCode(text)), " "]);

/** Render one line per note. The notes on tuning and stopping are collapsed, unless `isExpanded`. */
export function renderCaveats(view, experiment, { notes, left_out }, isExpanded = false) {
  const { visible = [], collapsed } = Object.groupBy(
    notes.filter((note) => !isAnytimeValidNote(note)),
    ({ kind }) => (isExpanded || !DESIGN_KINDS.includes(kind) ? "visible" : "collapsed"),
  );
  if (!visible.length && !collapsed) return null;
  const orderName = replaceUnderscores(getOrderUnit(experiment.spec));
  const renderExcludedRun = ({ arm, condition, class_order, seed, why: reason }) => {
    const href = buildRunsHref(view, experiment, { arm, in: condition, class_order, seed });
    const label = [arm, condition, `${orderName} ${class_order}`, `seed ${seed}`].filter(Boolean).join(", ");
    return h("li", h("a", { href }, label), `: ${reason}`);
  };
  const unlistedCount = left_out.total - left_out.runs.length;
  const list = h(
    "ul",
    left_out.runs.map(renderExcludedRun),
    unlistedCount > 0 && h("li", `and ${formatInteger(unlistedCount)} more`),
  );
  return renderNotice(
    "info",
    renderNotes(visible),
    collapsed && renderDisclosure("Tuning and stopping", renderNotes(collapsed)),
    left_out.total > 0 && renderDisclosure("Excluded runs", list),
  );
}

/**
 * Render a panel with the caveats of the result of `endpoint`, above `render(result, response)`. For an endpoint in
 * `REPORT_SECTIONS`, `response` is the entire report.
 */
export function renderStatisticsPanel(view, experiment, { endpoint, render, ...header }) {
  const isInReport = REPORT_SECTIONS.includes(endpoint);
  const load = () => loadStatistics(view, experiment, isInReport ? "report" : endpoint);
  const renderWithCaveats = (response) => {
    const result = isInReport ? response[endpoint] : response;
    return [renderCaveats(view, experiment, result), render(result, response)];
  };
  return renderPanel(view, { ...header, load, render: renderWithCaveats });
}
