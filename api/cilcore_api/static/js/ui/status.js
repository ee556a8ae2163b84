// Status badge, progress bar and one-line design summary of an experiment.

import { h } from "../dom.js";
import {
  formatCount,
  formatDuration,
  formatInteger,
  formatPercent,
  formatTitle,
  getOrderUnit,
  replaceUnderscores,
} from "../format.js";
import { isActive } from "../polling.js";

export const renderStatusBadge = (status) => h("span.badge.status", { "data-status": status }, formatTitle(status));

export const getArmNames = ({ arms }) => [...new Set(arms.map(({ name }) => name))];

/** Return the factors whose product is the number of arms in all conditions. */
function formatArmFactors(arms, conditions) {
  const armCount = getArmNames({ arms }).length;
  if (!conditions.length) return [formatCount(armCount, "arm")];
  const factors = [formatCount(conditions.length, "condition"), formatCount(armCount, "arm")];
  return arms.length === conditions.length * armCount
    ? factors
    : [`${formatCount(arms.length, "combination")} of ${factors.join(" and ")}`];
}

export function formatStudyDesign({ arms, conditions, class_orders, seeds, stopping }) {
  const unit = replaceUnderscores(getOrderUnit({ arms }));
  const factors = [
    ...formatArmFactors(arms, conditions),
    (stopping ? "up to " : "") + formatCount(class_orders.length, unit),
    formatCount(seeds.length, "seed"),
  ];
  return `${[...new Set(arms.map((arm) => arm.dataset))].join(", ")} · ${factors.join(" × ")}`;
}

export function renderProgress(experiment) {
  const { runs, eta_seconds, eta_is_upper_bound, status } = experiment;
  const parts = [
    isActive(experiment) && formatPercent(experiment.progress),
    `${formatInteger(runs.succeeded)} of ${formatCount(runs.total, "run")}`,
    runs.failed && `${formatInteger(runs.failed)} failed`,
    runs.skipped && `${formatInteger(runs.skipped)} skipped`,
    runs.cancelled && `${formatInteger(runs.cancelled)} cancelled`,
    eta_seconds !== null && `${eta_is_upper_bound ? "at most " : ""}${formatDuration(Math.ceil(eta_seconds))} left`,
  ];
  const value = isActive(experiment) ? experiment.progress : runs.succeeded / (runs.total - runs.skipped || 1);
  return h(
    ".progress",
    h("progress", { max: 1, value, "aria-label": "Progress", "data-status": status }),
    h("p.muted.small", parts.filter(Boolean).join(" · ")),
  );
}
