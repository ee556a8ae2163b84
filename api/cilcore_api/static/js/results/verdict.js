// The verdict text from the API, and the ranking in each condition.

import { createIntervalColumn } from "../chart/intervals.js";
import { getSeriesColor, renderSeriesLabel, renderSwatch } from "../chart/series.js";
import { h } from "../dom.js";
import { buildRunsHref, loadStatistics } from "../experiment/query.js";
import {
  formatConfidenceLevel,
  formatInteger,
  formatInterval,
  formatNumber,
  formatTwoDecimals,
  replaceUnderscores,
} from "../format.js";
import { isActive } from "../polling.js";
import { renderDisclosure } from "../ui/controls.js";
import { renderPanel } from "../ui/panel.js";
import { formatSentence, renderEmptyState } from "../ui/states.js";
import { renderTable } from "../ui/table.js";
import { renderCaveats } from "./caveats.js";
import { createCostColumns, describeMeanIntervals, groupByCondition, renderFootnote } from "./shared.js";

const MAX_EXPANDED_RANKINGS = 4;

export function renderVerdictPanel(view, experiment) {
  const render = ({ paired }) =>
    experiment.runs.succeeded
      ? renderVerdict(view, experiment, paired)
      : [renderNoResults(experiment), renderCaveats(view, experiment, paired, true)];
  const card = renderPanel(view, { load: () => loadStatistics(view, experiment), render });
  return Object.assign(card, { ariaLabel: "Verdict", className: "card verdict" });
}

const renderNoResults = (experiment) =>
  isActive(experiment)
    ? renderEmptyState("No results yet", "The verdict is updated as runs finish.")
    : renderEmptyState("No results", "No run succeeded. Retry queues them again.");

function renderVerdict(view, experiment, paired) {
  const headlines = new Map(paired.conditions.map(({ condition, headline }) => [condition, headline]));
  const renderCondition = ([condition, rows]) => {
    const headline = headlines.get(condition) ?? "bounds only";
    const rankingTable = renderRankingTable(view, experiment, paired, condition, rows);
    if (headlines.size > MAX_EXPANDED_RANKINGS) return renderDisclosure(`${condition} · ${headline}`, rankingTable);
    return [condition && h("h3", condition, h("span.muted", ` · ${headline}`)), rankingTable];
  };
  const intervalsNote = describeMeanIntervals("Bars", paired.ranking, paired);
  return [
    h("p.eyebrow", "Verdict", paired.provisional && h("span.badge", { "data-status": "provisional" }, "Provisional")),
    h("h2.headline", paired.headline),
    h(
      ".lead",
      paired.lines.map((line) => h("p", line)),
    ),
    renderCaveats(view, experiment, paired, true),
    groupByCondition([...paired.ranking, ...paired.bounds], paired).map(renderCondition),
    paired.conditions.length > 1 && paired.mean_ranks.length > 1 && renderMeanRanks(paired),
    renderFootnote(
      intervalsNote,
      intervalsNote && "The tests are paired, so arms can differ significantly although their bars overlap.",
      `The column n counts ${replaceUnderscores(paired.unit)}s.`,
      `Test: ${formatSentence(paired.test_name)}`,
    ),
  ];
}

function renderRankStatus({ bound, among_best, rank }) {
  if (bound || among_best === null) return h("span.muted", bound ? "Bound, not ranked" : "Not tested");
  if (!among_best) return h("span.badge", "Significantly worse");
  return h("span.badge", { "data-status": "best" }, rank === 1 ? "First" : "Not significantly worse");
}

function renderRankingTable(view, experiment, { alpha, across }, condition, rows) {
  const getStyle = ({ colour }) => ({ color: getSeriesColor(colour), marker: renderSwatch(colour) });
  const renderArmLink = (arm) => {
    const href = buildRunsHref(view, experiment, { arm: across && !arm.bound ? across : arm.name, in: arm.condition });
    return h("a.plain", { href, "data-key": `rank ${arm.condition} ${arm.name}` }, renderSeriesLabel(arm));
  };
  const columns = [
    { title: "#", cell: (arm) => arm.rank, className: "rank wide" },
    {
      title: "Arm",
      cell: (arm) => [renderArmLink(arm), h(".small.narrow", renderRankStatus(arm))],
      className: "name",
    },
    { title: "Mean", cell: (arm) => h("strong", formatNumber(arm.mean)), className: "number" },
    createIntervalColumn(rows, { centerField: "mean", getStyle }),
    {
      title: `${formatConfidenceLevel(alpha)} interval`,
      cell: (arm) => h("span", { title: arm.reason }, formatInterval(arm)),
      className: "number wide",
    },
    { title: "SD", cell: (arm) => formatNumber(arm.sd), className: "number wide" },
    { title: "n", cell: (arm) => formatInteger(arm.n), className: "number" },
    ...createCostColumns(rows, ["memory_bytes"], "number wide"),
    { title: "Against the first", cell: renderRankStatus, className: "tight wide" },
  ];
  const getRowProperties = (arm) => ({ className: arm.bound ? "bound" : arm.among_best ? "best" : null });
  return renderTable(condition ? `Ranking in ${condition}` : "Ranking", rows, columns, getRowProperties);
}

const renderMeanRanks = ({ mean_ranks }) =>
  renderDisclosure(
    "Mean ranks across conditions",
    renderTable("Mean ranks", mean_ranks, [
      { title: "Arm", cell: ({ row, colour }) => renderSeriesLabel({ name: row, colour }), className: "name" },
      { title: "Mean rank", cell: ({ mean_rank }) => formatTwoDecimals(mean_rank), className: "number" },
    ]),
  );
