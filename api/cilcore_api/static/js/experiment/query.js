// Converts the URL's parameters to a statistics query. The API filters the arms, so all panels and downloads send the
// same query.

import { getExperimentPath } from "../api.js";
import { buildHref } from "../view.js";

const STATISTICS_PARAMETERS = ["metric", "alpha", "reference", "condition", "arms", "order"];
const DISPLAY_PARAMETERS = ["axis", "a", "b", "pair-in"];
const RUNS_TAB_PARAMETERS = ["arm", "in", "class_order", "seed", "status", "runs-page"];
const LEVEL_PREFIX = "at.";
export const HIDDEN_PREFIX = "hide.";
const filterQuery = (view, predicate) => Object.entries(view.query).filter(([name]) => predicate(name));
const getPrefixedParameters = (view, prefix) =>
  filterQuery(view, (name) => name.startsWith(prefix)).map(([name, value]) => [name.slice(prefix.length), value]);

/** Return the query parameters that links within an experiment preserve. */
export const getPersistentQuery = (view) =>
  Object.fromEntries(
    filterQuery(
      view,
      (name) =>
        [LEVEL_PREFIX, HIDDEN_PREFIX].some((prefix) => name.startsWith(prefix)) ||
        [...STATISTICS_PARAMETERS, ...DISPLAY_PARAMETERS].includes(name),
    ),
  );

/** Return the query of the links between the Runs tab and a run's page, which also preserve the tab's filters. */
export const getRunsQuery = (view) => ({
  ...getPersistentQuery(view),
  ...Object.fromEntries(filterQuery(view, (name) => RUNS_TAB_PARAMETERS.includes(name))),
});

export const buildRunsHref = (view, { id }, filters) =>
  buildHref(getExperimentPath(id, "runs"), { ...getPersistentQuery(view), ...filters });

export function buildStatisticsQuery(view) {
  const { order, ...query } = Object.fromEntries(filterQuery(view, (name) => STATISTICS_PARAMETERS.includes(name)));
  const level = getPrefixedParameters(view, LEVEL_PREFIX).map((entry) => entry.join("="));
  const hide = getPrefixedParameters(view, HIDDEN_PREFIX).map(([name]) => name);
  return { ...query, level, class_order: order, hide };
}

/** Endpoints in page order. They load sequentially, because on a large study a later one would delay an earlier one. */
const ENDPOINT_ORDER = ["report", "curves", "effects"];

export async function loadStatistics(view, { id, spec }, endpoint = "report") {
  const query = { ...buildStatisticsQuery(view), hide: null }; // Hiding a series changes no statistic.
  // Unlike the other endpoints, `curves` does not default to the stopping rule's metric.
  const curvesQuery = { ...query, metric: query.metric ?? spec.stopping?.metric };
  const loadEndpoint = (route) =>
    view.loadCached(getExperimentPath(id, route), route === "curves" ? curvesQuery : query);
  for (const earlierEndpoint of ENDPOINT_ORDER.slice(0, ENDPOINT_ORDER.indexOf(endpoint)))
    await loadEndpoint(earlierEndpoint).catch(() => {});
  return loadEndpoint(endpoint);
}
