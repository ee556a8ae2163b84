// Paired tests, and the selected pair's difference on each class order.

import { createCategoryAxis } from "../chart/axes.js";
import { createChart } from "../chart/chart.js";
import { createBandMark, createBarMark, createRuleMark } from "../chart/marks.js";
import { h } from "../dom.js";
import {
  formatConfidenceLevel,
  formatCount,
  formatInteger,
  formatInterval,
  formatSigned,
  formatTitle,
  replaceUnderscores,
} from "../format.js";
import { formatSentence, renderEmptyState } from "../ui/states.js";
import { isAnytimeValidNote, renderStatisticsPanel } from "./caveats.js";
import { formatPairName, renderPairsTable } from "./pairs.js";
import { renderFootnote } from "./shared.js";

const getPairQuery = (pair) => ({ a: pair.group1, b: pair.group2, "pair-in": pair.condition ?? undefined });
const isPairSelected = (pair, query) =>
  Object.entries(getPairQuery(pair)).every(([name, value]) => query[name] === value);

/** Sort pairs by the ranks of their arms. The top arm's pairs come first, because they decide the verdict. */
function sortPairsByRank({ pairs, ranking, across }) {
  const getKey = (condition, name) => `${across ?? condition}\n${name}`;
  const rankByKey = new Map(ranking.map((arm, index) => [getKey(arm.condition, arm.name), index]));
  const getSortKey = ({ condition, group1, group2 }) => {
    const ranks = [group1, group2].map((name) => rankByKey.get(getKey(condition, name)));
    return Math.min(...ranks) * ranking.length + Math.max(...ranks);
  };
  return pairs.toSorted((first, second) => !first.n - !second.n || getSortKey(first) - getSortKey(second));
}

function createDifferencesFigure(pair, { labels, unit }) {
  const points = pair.differences
    .map((y, x) => ({
      x,
      y,
      tooltipLines: [`${formatTitle(unit)} ${labels[x]}`, formatPairName(pair), formatSigned(y)],
    }))
    .filter(({ y }) => y !== null);
  const marks = [
    pair.lower !== null && createBandMark({ y: [pair.lower, pair.upper] }),
    createRuleMark(0, "zero"),
    [0, 1].map((colour) =>
      createBarMark(
        { colour },
        points.filter(({ y }) => Number(y < 0) === colour),
      ),
    ),
    createRuleMark(pair.meandiff, "mean"),
  ];
  return { marks: marks.flat(), x: createCategoryAxis(formatTitle(unit), labels), y: { title: "Difference" } };
}

function describePair(pair, { unit, alpha }) {
  const higherCount = pair.differences.filter((difference) => difference > 0).length;
  const intervalText = pair.reason
    ? ` ${formatSentence(pair.reason)}`
    : ` The band is its ${formatConfidenceLevel(alpha)} interval, ${formatInterval(pair, formatSigned)}.`;
  const comparison = `${pair.group2} is higher on ${formatInteger(higherCount)} of ${formatCount(pair.n, unit)}.`;
  return `${comparison} The dashed line is the mean, ${formatSigned(pair.meandiff)}.${intervalText}`;
}

export function renderPairedPanel(view, experiment) {
  const renderChart = createChart(view, "The selected pair's difference in each repeat");

  function render(paired) {
    if (!paired.n || !paired.pairs.length)
      return renderEmptyState("Nothing to compare", formatSentence(paired.reason ?? paired.verdict));
    const pairs = sortPairsByRank(paired);
    const selectedPair = pairs.find((pair) => isPairSelected(pair, view.query)) ?? pairs[0];
    const renderName = (pair) => {
      const onclick = () => view.updateQuery(getPairQuery(pair));
      return h(
        "button.link",
        { onclick, "aria-pressed": pair === selectedPair, "data-key": `${pair.condition} ${formatPairName(pair)}` },
        formatPairName(pair),
      );
    };
    const neededTitle = h(
      "span",
      { title: `Additional ${replaceUnderscores(paired.unit)}s for 80% power at the observed effect size` },
      "For 80% power",
    );
    const extraColumn = {
      title: neededTitle,
      cell: (pair) => pair.more_needed && `${formatInteger(pair.more_needed)} more`,
      className: "number",
    };
    const getRowProperties = (pair) => ({ className: pair === selectedPair ? "selected" : null });
    return [
      renderPairsTable(
        view,
        { ...paired, pairs },
        { label: "Paired tests", pageParameter: "paired-page", renderName, extraColumn, getRowProperties },
      ),
      renderFootnote(paired.notes.find(isAnytimeValidNote)?.text),
      h(
        "h3",
        formatPairName(selectedPair),
        h(
          "span.muted",
          selectedPair.condition && ` in ${selectedPair.condition}`,
          ` by ${replaceUnderscores(paired.unit)}`,
        ),
      ),
      selectedPair.n && selectedPair.differences
        ? [
            h(".low", renderChart(createDifferencesFigure(selectedPair, paired))),
            renderFootnote(describePair(selectedPair, paired)),
          ]
        : renderEmptyState(
            "Nothing to plot",
            selectedPair.n ? "Choose a reference or a level, for fewer pairs." : formatSentence(selectedPair.reason),
          ),
    ];
  }

  const hint = "The tests behind the verdict. Choose a pair to plot it below. Effects are in SDs of the differences.";
  return renderStatisticsPanel(view, experiment, { title: "Paired differences", hint, endpoint: "paired", render });
}
