// Cards, and panels: cards that load their data and reload it when the view changes.

import { h, replaceContent } from "../dom.js";
import { POLL_INTERVAL_MS } from "../polling.js";
import { renderErrorState, renderSkeleton } from "./states.js";

export function renderCard({ title, hint, controls }, ...body) {
  const heading = h("div", h("h2", title), hint && h("p.muted.small", hint));
  const header = title && h("header", heading, controls && h(".controls", controls));
  return h("section.card", { "aria-label": title }, header, body);
}

/**
 * Render a card whose body is `render(await load())`. With `skipUnchanged`, identical data is not rendered again. The
 * returned element's `poll()` loads again, and keeps the current body on an error. If the service is unavailable, the
 * panel retries automatically.
 */
export function renderPanel(view, { load, render, skipUnchanged = false, ...header }) {
  const body = h(".body", renderSkeleton());
  let lastRequestId = 0;
  let lastResponseId = 0;
  let renderedJson;
  let retryTimer;

  function applyIfLatest(requestId, updateBody) {
    if (requestId < lastResponseId || view.signal.aborted) return;
    lastResponseId = requestId;
    body.ariaBusy = requestId < lastRequestId && body.ariaBusy === "true";
    updateBody();
  }

  async function poll(requestId = ++lastRequestId) {
    const data = await load();
    const json = skipUnchanged ? JSON.stringify(data) : undefined;
    applyIfLatest(requestId, () => {
      if (!skipUnchanged || json !== renderedJson) replaceContent(body, render(data));
      renderedJson = json;
    });
  }

  function reloadPanel() {
    const requestId = ++lastRequestId;
    clearTimeout(retryTimer);
    body.ariaBusy = true;
    renderedJson = undefined;
    poll(requestId).catch((error) => applyIfLatest(requestId, () => showError(error)));
  }

  function showError(error) {
    replaceContent(body, renderErrorState(error, reloadPanel));
    if (error.isUnavailable) retryTimer = setTimeout(reloadPanel, POLL_INTERVAL_MS);
  }

  view.subscribe(reloadPanel);
  return Object.assign(renderCard(header, body), { poll });
}
